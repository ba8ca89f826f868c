"""Looks at the first delimiters of a corpus, for signs that they don't mark its documents."""

import numpy as np

from tokenfeed import _core
from tokenfeed._base import warn
from tokenfeed._formats.format import ShardFiles
from tokenfeed._formats.opening import Options

_ENOUGH_DELIMITERS = 16
_MOST_TOKENS = 1 << 22
# Documents with a greater mean length are rarer than a wrong id. Novels have about 100,000 tokens.
_LONGEST_MEAN = 1 << 17


class DelimiterCheck:
    """Its first call warns if the delimiters look wrong. `whole` is the corpus of all `shards`."""

    def __init__(self, whole: _core.Corpus, shards: list[ShardFiles], options: Options) -> None:
        self._unchecked = [] if any(files.stores_boundaries for files in shards) else [whole]
        self._path, self._ids = shards[0].path, (options.eos_id, options.bos_id)

    def __call__(self) -> None:
        if self._unchecked and (doubt := doubt_about(self._unchecked.pop(), *self._ids)):
            warn(f"{self._path}: {doubt}")


def doubt_about(corpus: _core.Corpus, eos_id: int | None, bos_id: int | None) -> str | None:
    """The text of a warning, or None. The corpus must be one whose documents are found by an id."""
    name, id = ("bos_id", bos_id) if eos_id is None else ("eos_id", eos_id)
    count = 1 << 12
    while True:
        count = min(4 * count, corpus.num_tokens)
        places = np.flatnonzero(corpus.tokens(0, count) == id)
        if len(places) >= _ENOUGH_DELIMITERS or count >= min(corpus.num_tokens, _MOST_TOKENS):
            break
    if count > _LONGEST_MEAN * max(len(places), 1):
        return (
            f"{name}={id} occurs only {len(places)} time(s) in the first {count:,} tokens, so the "
            "documents are huge. Check that it is the id of the tokenizer that made the shards."
        )

    # The lengths of the runs of the id that lie between other tokens. Padding makes runs too, but
    # those are of all lengths.
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    inner = [len(run) for run in runs if len(run) and run[0] > 0 and run[-1] < count - 1]
    if eos_id != bos_id and len(inner) >= 4 and set(inner) == {2}:
        return (
            f"{id} always comes twice, so every second one is a document of its own. If the "
            f"documents both start and end with it, pass bos_id={id} and eos_id={id}."
        )
    return None
