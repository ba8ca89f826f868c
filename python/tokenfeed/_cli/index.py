"""`tokenfeed index`: saves the scan for document boundaries."""

import os
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import numpy.typing as npt
import typer

from tokenfeed import _core, _files, _scan
from tokenfeed._cli import display, options
from tokenfeed._companions import Describer, Options, dolma
from tokenfeed._companions import index as indexes
from tokenfeed._corpus import checked_options, open_native
from tokenfeed._errors import ConfigError, ShardError
from tokenfeed._paths import find_shards


def index(
    paths: options.Paths,
    eos_id: options.EosId = None,
    bos_id: options.BosId = None,
    dtype: options.Dtype = None,
    format: options.Format = None,
    index_dir: Annotated[
        str | None,
        typer.Option("--index-dir", "--out", help="Where to write. Default: beside the shards."),
    ] = None,
) -> None:
    """Store where documents end, so that no rank has to scan for them. Batches stay the same."""
    chosen = checked_options(format, dtype, "pread", eos_id, bos_id, None, None, index_dir)
    shards = list(dict.fromkeys(find_shards(paths)[0]))
    if chosen.index_dir is not None:
        with _files.writing(chosen.index_dir):
            os.makedirs(chosen.index_dir, exist_ok=True)
    describer = Describer(chosen)
    outcomes = dict.fromkeys(("indexed", "up to date", "store their own boundaries"), 0)
    entries = 0
    with display.progress_bar() as bar:
        for path in bar.track(shards, description="Indexing"):
            outcome, count = _index_shard(path, describer, chosen)
            outcomes[outcome] += 1
            entries += count
    facts = {"shards": ", ".join(f"{count:,} {what}" for what, count in outcomes.items() if count)}
    if outcomes["indexed"]:
        facts["boundaries"] = f"{entries:,} written"
        if not entries:
            display.complain("Warning", f"id {chosen.delimiter} does not occur in those shards.")
    if index_dir is not None:
        facts["to use them"] = f"Corpus(..., index_dir={index_dir!r})"
    display.print_facts(facts)


def _index_shard(path: str, describer: Describer, chosen: Options) -> tuple[str, int]:
    files = describer.describe(path)
    is_dolma = files.format == "dolma" and files.ends is not None
    table = dolma.table_of(path) if is_dolma else None
    stamp = indexes.Stamp.of(path, table)
    corpus = open_native([files], chosen)
    [(*_, stores_boundaries)] = corpus.shards()
    if stores_boundaries and not is_dolma:
        return "store their own boundaries", 0
    delimiter = None if is_dolma else chosen.delimiter
    if delimiter is None and not is_dolma:
        raise ConfigError(f"{path} stores no boundaries. Pass --eos-id or --bos-id to scan for.")
    found = describer.indexes.find(path, delimiter, table)
    if found and found.num_tokens == corpus.num_tokens and found.is_intact():
        return "up to date", 0

    def positions() -> Iterator[npt.NDArray[Any]]:
        yield from expected_positions(corpus, delimiter, table)
        if indexes.Stamp.of(path, table) != stamp:
            raise ShardError(f"{path}: it changed while it was read. Index it once it is finished.")

    target = indexes.path_for(path, stamp, chosen.index_dir)
    return "indexed", indexes.write(target, stamp, delimiter, corpus.num_tokens, positions())


def expected_positions(
    shard: _core.Corpus, delimiter: int | None, table: str | None
) -> Iterator[npt.NDArray[Any]]:
    """What a shard's index should hold, found without it."""
    if table is not None:
        yield dolma.read_ends(table)
        return
    for start, stop in _scan.blocks(shard):
        yield start + np.flatnonzero(shard.tokens(start, stop) == delimiter)
