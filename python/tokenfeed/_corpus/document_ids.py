"""Finds the id that `prepare` kept for a document."""

import bisect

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
        self._latest: tuple[ShardFiles, npt.NDArray[np.int64], list[str | None]] | None = None

    def at(self, token: int) -> str | None:
        """The id of the document that holds that token of `whole`."""
        files = self._shards[bisect.bisect_right(self._shards, token, key=lambda f: f.start) - 1]
        if files.ids is None:
            return None
        if (latest := self._latest) is None or latest[0] is not files:
            part = self._whole.slice(files.start, files.start + files.num_tokens)
            ends = np.concatenate([edges[1:] for edges in scan.document_edges(part)])
            latest = self._latest = files, ends, ids.ids_of(self._storage, files)
        _, ends, found = latest
        return found[int(np.searchsorted(ends, token - files.start, side="right"))]
