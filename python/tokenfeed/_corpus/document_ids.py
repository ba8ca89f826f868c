"""Finds the id that `prepare` kept for a document."""

import bisect
import itertools

import numpy as np
import numpy.typing as npt

from tokenfeed import _core
from tokenfeed._corpus import scan
from tokenfeed._formats import ids
from tokenfeed._formats.format import ShardFiles
from tokenfeed._storage.storage import Storage


class DocumentIds:
    """`whole` is the corpus of all the `shards`. The latest shard's ids are cached."""

    def __init__(self, whole: _core.Corpus, shards: list[ShardFiles], storage: Storage) -> None:
        self._whole, self._shards, self._storage = whole, shards, storage
        self._starts = list(itertools.accumulate((s.num_tokens for s in shards), initial=0))
        self._latest: tuple[int, npt.NDArray[np.int64], list[str | None]] | None = None

    def at(self, token: int) -> str | None:
        """The id of the document that holds that token of `whole`."""
        shard = bisect.bisect_right(self._starts, token) - 1
        if self._shards[shard].ids is None:
            return None
        if (latest := self._latest) is None or latest[0] != shard:
            latest = self._latest = (shard, *self._read(shard))
        _, ends, found = latest
        return found[int(np.searchsorted(ends, token - self._starts[shard], side="right"))]

    def _read(self, shard: int) -> tuple[npt.NDArray[np.int64], list[str | None]]:
        part = self._whole.slice(self._starts[shard], self._starts[shard + 1])
        ends = np.concatenate([edges[1:] for edges in scan.document_edges(part)])
        return ends, ids.ids_of(self._storage, self._shards[shard]) or []
