"""Warns, once each, of things in a loader's batches that are allowed but seldom meant."""

import numpy as np

from tokenfeed import _core
from tokenfeed._base import warn
from tokenfeed._corpus import scan
from tokenfeed._position.stream import Stream
from tokenfeed._run.contents import Contents
from tokenfeed._settings import Settings
from tokenfeed._storage.paths import is_url

# The overflows that lose tokens, and what each does to a document.
_LOSSY: dict[str | None, str] = {"truncate": "truncated", "drop": "dropped"}
# A warning for each of the hazards in csrc/fill/builder.h.
_WARNINGS = {
    "negative id": "a batch has a negative id among its tokens, as a file of labels has. Check "
    "that the corpus has only files of tokens, and its dtype; with vocab_size, the error names the "
    "file.",
    "cut before loss": "a row is full before any of its tokens has loss, as with a prompt that is "
    "longer than seq_len. A batch of such rows has a loss of NaN, and an answer in a later row "
    "lacks its prompt. Raise seq_len, or use packing='best_fit' with overflow='drop'.",
}


class Hazards:
    def __init__(self, stream: Stream, contents: Contents) -> None:
        self._stream, self._has_pairs = stream, contents.has_pairs
        # Whether documents may be truncated or dropped, and that has not been said yet.
        self.may_lose = stream.settings.overflow in _LOSSY
        self.unsaid = (1 << len(_core.HAZARDS)) - 1  # A bit for each that has had no warning.
        self._downloads_all = _why_all_is_downloaded(stream, contents)

    def warn_of_downloads(self, world_size: int) -> None:
        if world_size > 1 and (text := self._downloads_all):
            self._downloads_all = None
            warn(text)

    def warn(self, hazards: int = 0) -> None:
        """Warns of a batch's `hazards`, and of the first document that the plan has lost."""
        if self.may_lose and (loss := self._stream.native.first_loss()) is not None:
            self.may_lose = False
            warn(self._of_loss(loss))
        for bit, name in enumerate(_core.HAZARDS):
            if hazards & self.unsaid & 1 << bit:
                self.unsaid ^= 1 << bit
                warn(_WARNINGS[name])

    def _of_loss(self, loss: str) -> str:
        settings = self._stream.settings
        fate, cure, more = _LOSSY[settings.overflow], "overflow='split'", ""
        if self._has_pairs or settings.source_with("has_weights"):
            cure = "a larger seq_len"
        if self._has_pairs and settings.overflow == "truncate":
            fate = "truncated, or dropped if it can't be"
            corpora = (source.corpus._native for source in self._stream.sources if source.weight)
            if alike := sum(_count_alike(corpus, settings) for corpus in corpora):
                more = (
                    f" Truncating leaves {alike:,} pair(s) with two sides that are the same, which "
                    "teach nothing; overflow='drop' leaves them out."
                )
        advice = f"loader.audit() counts all such tokens; {cure} keeps them."
        return f"{loss}, and is {fate}. {advice}{more}"


def _why_all_is_downloaded(stream: Stream, contents: Contents) -> str | None:
    """The text of a warning, if each of several ranks would fetch all of a corpus behind URLs."""
    settings = stream.settings
    # Such a count is over the global batch, and may need the ids of the other ranks' rows.
    has_count = settings.has_field("num_targets", "num_labels")
    scans = contents.segmentation == "documents" or settings.packing == "dense"
    corpora = (s.corpus for s in stream.sources if s.weight and s.corpus._native.is_remote)
    for files in (files for corpus in corpora for files in corpus._files if is_url(files.path)):
        is_indexed = files.stores_boundaries or files.delimiters
        if settings.packing == "dense" and not settings.shuffle:
            cause, other_way = "packing='dense' and no shuffle", ""
        elif settings.has_windows and not is_indexed:
            cause, other_way = f"packing={settings.packing!r}", " Or run `tokenfeed index`."
        elif has_count and (contents.has_losses_by_id or (scans and not files.stores_boundaries)):
            return (
                f"{files.path}: with num_targets or num_labels, every rank downloads the whole "
                "corpus. Count this rank's own, and add up the counts with all_reduce. Use "
                "shuffle='blocks' too, with which a rank reads only its own blocks."
            )
        else:
            continue
        return (
            f"{files.path}: with {cause}, every rank downloads the whole corpus. Use "
            "shuffle='blocks', with packing='dense' or 'concat', so that a rank reads only its own "
            f"blocks.{other_way}"
        )
    return None


def _count_alike(corpus: _core.Corpus, settings: Settings) -> int:
    """How many of the pairs that are truncated, and not dropped, differ only after the cut."""
    count = 0
    # Two long sides that share a row get half of it each.
    seq_len = settings.seq_len if settings.packing == "single" else settings.seq_len // 2
    if settings.packing != "single" and settings.seq_len % (2 * settings.pad_segments_to):
        return 0  # The halves are unequal.
    for start, stop in () if corpus.has_logps else scan.spans(corpus):
        pairs = corpus.pairs(start, stop)
        lengths = pairs["lengths"]
        is_cut = (lengths.min(1) >= seq_len) & (lengths.max(1) > seq_len)
        for pair in pairs[is_cut & (pairs["prompt_length"] < seq_len)]:
            chosen = int(pair["start"])
            starts = chosen, chosen + int(pair["lengths"][0])
            one, other = (corpus.tokens(at, at + seq_len) for at in starts)
            count += np.array_equal(one, other)
    return count
