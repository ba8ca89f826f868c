"""Files that are read by ranges of their bytes."""

import functools
import io
import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from tokenfeed._base.ahead import chain_ahead

_FEWEST_BYTES, _MOST_BYTES = 1 << 12, 1 << 24  # That a small read fetches.
# With `ahead`, this many ranges are fetched at once. They grow with what has been read, so a
# reader that stops early has fetched little in vain.
_RANGES_AHEAD, _SHORTEST_AHEAD, _LONGEST_AHEAD = 8, 1 << 17, 1 << 22


class ExactFile(io.RawIOBase):
    """A file of `size` bytes. Each read is one `fetch(start, stop)`, of just what it asks for."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.size, self.fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self.size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, stop = self._position, self.size
        stop = stop if size < 0 else min(start + size, stop)
        self._position = max(start, stop)
        return self.fetch(start, stop) if start < stop else b""

    def readall(self) -> bytes:
        return self.read()


class RangeFile(ExactFile):
    """For a BufferedReader. Reading on fetches ever more: with `ahead`, on threads."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes], *, ahead: bool) -> None:
        super().__init__(size, fetch)
        self._is_ahead, self._held, self._held_from = ahead, memoryview(b""), 0
        self._coming: Iterator[bytes] | None = None  # The ranges that follow `_held`.

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.size:
            return 0
        at = self._position - self._held_from
        if not 0 <= at < len(self._held):
            fetched = self._next_range(len(buffer), follows=0 < at == len(self._held))
            self._held, self._held_from, at = memoryview(fetched), self._position, 0
        part = self._held[at : at + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        self._coming = None
        super().close()

    def _next_range(self, wanted: int, *, follows: bool) -> bytes:
        if follows and self._is_ahead:
            self._coming = self._coming or _ranges_from(self._position, self.size, self.fetch)
            return next(self._coming)
        self._coming, grown = None, min(4 * len(self._held), _MOST_BYTES) if follows else 0
        stop = self._position + max(wanted, grown, _FEWEST_BYTES)
        return self.fetch(self._position, min(stop, self.size))


def _ranges_from(first: int, size: int, fetch: Callable[[int, int], bytes]) -> Iterator[bytes]:
    def fetches(start: int) -> Iterator[Iterator[bytes]]:
        while start < size:
            length = min(max((start - first) // _RANGES_AHEAD, _SHORTEST_AHEAD), _LONGEST_AHEAD)
            yield map(fetch, [start], [min(start + length, size)])
            start += length

    return chain_ahead(fetches(first), lambda _: _RANGES_AHEAD, 1)


def exact_view(file: BinaryIO) -> ExactFile:
    """The same open file, with a position of its own and no buffer."""
    if isinstance(raw := getattr(file, "raw", None), ExactFile):
        return ExactFile(raw.size, raw.fetch)
    return ExactFile(os.fstat(file.fileno()).st_size, functools.partial(_read_range, file))


def holding(file: ExactFile, spans: list[tuple[int, int]]) -> ExactFile:
    """Fetches these ranges now, neighbours together. Reads within them then wait for nothing."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
    held = {
        start: file.fetch(start, stop) for start, stop in joined if 0 <= start < stop <= file.size
    }

    def fetch(start: int, stop: int) -> bytes:
        for first, content in held.items():
            if first <= start and stop <= first + len(content):
                return content[start - first : stop - first]
        return file.fetch(start, stop)

    return ExactFile(file.size, fetch)


def _read_range(file: BinaryIO, start: int, stop: int) -> bytes:
    found = b""
    # Linux reads at most 2 GiB at a time.
    while start < stop and (part := os.pread(file.fileno(), stop - start, start)):
        found, start = found + part, start + len(part)
    return found
