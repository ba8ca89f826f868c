"""Finds the pieces that `Loader.explain` gives in a corpus."""

import functools
import os
from typing import Any

from tokenfeed._base import ConfigError, check
from tokenfeed._formats.format import ShardFiles
from tokenfeed._storage.paths import as_path, is_url, real_path


def is_piece(item: Any) -> bool:
    """Whether `item` looks like a piece. One that was stored as JSON is a list."""
    is_triple = isinstance(item, tuple | list) and len(item) == 3
    return is_triple and isinstance(item[0], str | os.PathLike)


class PieceFinder:
    """For the corpus that has the tokens from `start` up to `stop` of all the `shards`."""

    def __init__(self, shards: list[ShardFiles], start: int, stop: int) -> None:
        self._start, self._stop = start, stop
        self._real_path = functools.cache(real_path)
        # A corpus may list a file several times.
        self._by_path: dict[str, list[ShardFiles]] = {}
        for files in shards:
            self._by_path.setdefault(self._real_path(files.path), []).append(files)

    def spans_of(self, piece: Any) -> list[tuple[int, int]]:
        """The start and stop of each place at which the corpus has that piece, or a part of it."""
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
            start, stop = max(first + offset, self._start), min(first + offset + length, self._stop)
            if start < stop:
                spans.append((start - self._start, stop - self._start))
        if not spans:
            raise ConfigError(
                f"{path}: its tokens from {piece[1]} on are not in this corpus. Use the corpus "
                "that the piece's row came from; in a blend, the field source_ids says which."
            )
        return spans
