"""`tokenfeed index`: saves the scan for document boundaries."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError
from tokenfeed._corpus import scan
from tokenfeed._formats import dolma, index
from tokenfeed._formats.opening import Describer, Options, open_native
from tokenfeed._storage import disk
from tokenfeed._storage.paths import is_url
from tokenfeed._storage.storage import Storage


class Indexing:
    """Finds the shards. `run` then indexes them."""

    def __init__(self, paths: list[str], options: Options) -> None:
        self.shards = list(dict.fromkeys(options.shards_in(paths)))
        # How many shards had each outcome, and how many boundaries were written.
        self.outcomes = dict.fromkeys(("indexed", "up to date", "store their own boundaries"), 0)
        self.entries = 0
        self._options, self._describer = options, Describer(options)
        if any(map(is_url, [options.index_dir] if options.index_dir else self.shards)):
            raise ConfigError(
                "indexes can't be written to a URL. Pass --index-dir with a folder on this "
                "machine; you can upload that afterwards."
            )
        if options.index_dir is not None:
            with disk.writing(options.index_dir):
                os.makedirs(options.index_dir, exist_ok=True)

    def run(self, on_progress: Callable[[int], None]) -> None:
        for done, path in enumerate(self.shards, 1):
            self.outcomes[self._index(path)] += 1
            on_progress(done)

    def _index(self, path: str) -> str:
        storage, files = self._options.storage, self._describer.describe(path)
        table, stamp = files.table, index.Stamp.of(storage, path, files.table)
        corpus = open_native([files], self._options)
        if files.stores_boundaries and not table:
            return "store their own boundaries"
        delimiter = None if table else self._options.delimiter
        if delimiter is None and not table:
            raise ConfigError(
                f"{path} stores no boundaries. Pass --eos-id or --bos-id to scan for."
            )
        found = self._describer.indexes.find(path, delimiter, table)
        if found and found.num_tokens == corpus.num_tokens and found.is_intact(storage):
            return "up to date"

        def positions() -> Iterator[npt.NDArray[Any]]:
            yield from expected_positions(storage, corpus, delimiter, table)
            if index.Stamp.of(storage, path, table) != stamp:
                raise ShardError(
                    f"{path}: it changed while it was read. Index it once it is finished."
                )

        target = index.path_for(path, stamp, self._options.index_dir)
        self.entries += index.write(target, stamp, delimiter, corpus.num_tokens, positions())
        return "indexed"


def expected_positions(
    storage: Storage, shard: _core.Corpus, delimiter: int | None, table: str | None
) -> Iterator[npt.NDArray[Any]]:
    """The positions that a shard's index should hold, worked out without using that index."""
    if table is not None:
        yield dolma.read_ends(storage, table)
        return
    for start, stop in scan.spans(shard):
        yield start + np.flatnonzero(shard.tokens(start, stop) == delimiter)
