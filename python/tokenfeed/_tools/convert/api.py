"""`tokenfeed.convert`, which the command of that name calls too."""

import os
from dataclasses import replace
from typing import Any

from tokenfeed._base import ConfigError, check
from tokenfeed._corpus import Corpus
from tokenfeed._storage.paths import Paths, as_path, entries_of, is_url
from tokenfeed._tools.convert import inputs, writing
from tokenfeed._tools.convert.recut import recut_at
from tokenfeed._write.series import DEFAULT_SHARD_TOKENS


def convert(
    source: Corpus | Paths,
    out: str | os.PathLike[str],
    *,
    format: str = "megatron",
    shard_tokens: int = DEFAULT_SHARD_TOKENS,
    input_format: str | None = None,
    dtype: Any = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    vocab_size: int | None = None,
    label_masks: Paths | None = None,
    tokens_key: str | None = None,
    recut: bool = False,
    quiet: bool = False,
) -> Corpus:
    """Writes tokens to a new dataset, with their weights, pairs, ids and columns, and opens it.

    The keywords are the flags of `tokenfeed convert`; `input_format` is --from. Progress and the
    summary go to standard error, unless `quiet`.

    Args:
        source: A `Corpus`, such as a selection; or a file, folder or glob, or a list of these.
        out: The new dataset's folder.
    """
    run(is_command=False, **locals())
    return Corpus(out)


def run(
    source: Corpus | Paths,
    out: str | os.PathLike[str],
    *,
    format: str,
    shard_tokens: int,
    eos_id: int | None,
    bos_id: int | None,
    vocab_size: int | None,
    recut: bool,
    quiet: bool,
    is_command: bool,
    **reading: Any,
) -> None:
    """`reading` has the other keywords of `convert`, which say how to read paths."""
    from tokenfeed import _display as display  # Here, so that loading batches needs no rich.

    template = writing.checked_template(format, shard_tokens, eos_id, bos_id, vocab_size)
    out, is_shown, strays = as_path("--out", out), not check.flag("quiet", quiet), []
    if isinstance(source, Corpus):
        if given := [name for name, value in reading.items() if value is not None]:
            raise ConfigError(
                f"{given[0]} says how to read paths, but source is open already. Leave it out."
            )
        found = inputs.from_corpus(source)
    else:
        paths = [
            entry if isinstance(entry, str) and is_url(entry) else as_path(name, entry)
            for name, entry in entries_of("source", source)
        ]
        key, reading["format"] = reading.pop("tokens_key"), reading.pop("input_format")
        found = inputs.from_paths(paths, key, eos_id=eos_id, bos_id=bos_id, **reading)
        strays = inputs.strays_in(paths)
    if check.flag("recut", recut):
        found = replace(found, read=recut_at(found.read, eos_id, bos_id), has_documents=True)
    with display.progress("Converting", found.num_tokens, is_shown=is_shown) as advance:
        manifest = writing.write(found, out, template, shard_tokens, advance)
    if is_shown:
        facts = display.dataset_facts(out, manifest) | display.facts_of_strays(strays)
        display.print_facts(facts, stderr=not is_command)
