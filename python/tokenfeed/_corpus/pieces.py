"""Finds the pieces that `Loader.explain` gives in a corpus."""

import functools
import os
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ConfigError, check
from tokenfeed._formats.format import ShardFiles
from tokenfeed._storage.paths import as_path, is_url, real_path


def is_piece(item: Any) -> bool:
    """Whether `item` looks like a piece. One that was stored as JSON is a list."""
    is_triple = isinstance(item, tuple | list) and len(item) == 3
    return is_triple and isinstance(item[0], str | os.PathLike)


class PieceFinder:
    """For the corpus that is made of these `ranges` of all the `shards`' tokens, in that order."""

    def __init__(self, shards: list[ShardFiles], ranges: npt.NDArray[np.int64]) -> None:
        lengths = ranges[:, 1] - ranges[:, 0]
        lines = np.column_stack([ranges, np.cumsum(lengths) - lengths])
        # Each range's start, stop and position in the corpus. Ranges may overlap.
        self._lines = lines[np.argsort(ranges[:, 0], kind="stable")]
        self._starts = self._lines[:, 0].copy()
        self._furthest_stops = np.maximum.accumulate(self._lines[:, 1])
        self._real_path = functools.cache(real_path)
        # A corpus may list a file several times.
        self._by_path: dict[str, list[ShardFiles]] = {}
        for files in shards:
            self._by_path.setdefault(self._real_path(files.path), []).append(files)

    def spans_of(self, piece: Any) -> list[tuple[int, int]]:
        """The start and stop of each place at which the corpus has that piece, or a part of it.

        The first is where the corpus first has the earliest token that it has of the piece.
        """
        if not is_piece(piece):
            raise ConfigError(
                f"piece must be a path, an offset and a length, as explain gives, not {piece!r}."
            )
        is_remote = isinstance(piece[0], str) and is_url(piece[0])
        path, spans = piece[0] if is_remote else as_path("a piece's path", piece[0]), []
        for files in self._by_path.get(self._real_path(path), ()):
            first, size = files.start, files.num_tokens
            offset = check.integer(f"{path}: a piece's offset", piece[1], 0, size - 1)
            length = check.integer(f"{path}: a piece's length", piece[2], 1, size - offset)
            spans += self._overlaps(first + offset, first + offset + length)
        if not spans:
            raise ConfigError(
                f"{path}: its tokens from {piece[1]} on are not in this corpus. Use the corpus "
                "that the piece's row came from; in a blend, the field source_ids says which."
            )
        return spans

    def _overlaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        near = slice(self._furthest_stops.searchsorted(start + 1), self._starts.searchsorted(stop))
        found = []
        for first, last, position in self._lines[near].tolist():
            if (begin := max(start, first)) < (end := min(stop, last)):
                found.append((begin, position + begin - first, position + end - first))
        return [each[1:] for each in sorted(found)]
