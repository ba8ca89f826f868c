"""A bundle is what a worker encodes in one call: some consecutive pieces of one input."""

import bisect
import itertools
import mmap
import operator
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenfeed._base import ShardError
from tokenfeed._base.ahead import chain_ahead
from tokenfeed._formats.documents import Numbers
from tokenfeed._tools.prepare.encoded import Encoded
from tokenfeed._tools.prepare.encoder import Encoder
from tokenfeed._tools.prepare.inputs import File, Source
from tokenfeed._tools.prepare.pieces import Piece
from tokenfeed._tools.prepare.pool import most_under_way

# A bundle should take this long: then passing it on costs little, and the workers end together.
_SECONDS = 0.1
_MOST_BYTES = 1 << 22
# Several files are read at once. That unpacks them side by side, and hides a server's delay. Of
# small files, as many are open as together have _BYTES_OF_FILES.
_MOST_FILES, _BYTES_OF_FILES = 16, 1 << 25
_PIECES_HELD = 4  # By a file, until its turn comes.
_MOST_HELD_FOR_A_WORKER = 128  # By all files, if one at a time can't keep the workers busy.


class Label(NamedTuple):
    file: int  # The input's index among the sources.
    format: str
    bytes_read: int  # Of that input, at the end of the bundle.


class Bundle(NamedTuple):
    number: int
    label: Label
    pieces: list[Piece]
    first: int  # Records before this place are done already.


class Result(NamedTuple):
    label: Label
    encoded: Encoded
    places: Numbers  # Of each record.


class Bundler:
    """`read` runs in one process, and `encode` in the workers. They share a few numbers."""

    def __init__(self, sources: list[Source], workers: int, *, may_stop: bool) -> None:
        """`may_stop` says that the job may well end before its inputs do."""
        self._sources = sources
        self._workers, self._may_stop = workers, may_stop
        self.reads_files = isinstance(sources[0], File)
        self._threads = 1 + workers // 4  # One thread unpacks text for about four workers.
        small = _BYTES_OF_FILES * len(sources) // (sum(source.size for source in sources) + 1)
        self._width = min(max(self._threads + 1, small), _MOST_FILES)
        shared = np.frombuffer(mmap.mmap(-1, 8 + 32 * most_under_way(workers)), np.int64)
        self._bytes_wanted = shared[:1]  # In a bundle, by the speed of the last one.
        # For each bundle in hand, its longest record's size, file, line, and whether that is a row.
        self._longest = shared[1:].reshape(-1, 4)

    def read(self, files: list[int], first: int) -> Iterator[Bundle]:
        """The bundles of these inputs. The first starts at the place `first`."""
        streams = (self._pieces(file, first * (file == files[0])) for file in files)
        if self.reads_files:
            pieces = chain_ahead(streams, self._files_at_once, _PIECES_HELD, self._wants_more)
        else:
            pieces = (piece for stream in streams for piece in stream)
        numbers, size, total, held = itertools.count(), 0, 0, list[Piece]()

        label: Label

        def bundle() -> Iterator[Bundle]:
            nonlocal size, held
            if held:
                yield Bundle(next(numbers), label, held, first * (label.file == files[0]))
            size, held = 0, []

        try:
            for label, piece in pieces:  # noqa: B007 (`bundle` uses the label.)
                if piece is None or piece.size > _MOST_BYTES:
                    yield from bundle()
                if piece is not None:
                    held.append(piece)
                    size, total = size + piece.size, total + piece.size
                    # A job that stops early should have little under way, beside what it has done.
                    is_enough = self._may_stop and 4 * len(self._longest) * size >= total
                    if size >= self._bytes_wanted[0] or is_enough or piece.is_urgent:
                        yield from bundle()
                del piece  # It may be large, and the next may take long.
        except Exception:
            yield from bundle()
            raise

    def encode(self, encoder: Encoder, bundle: Bundle) -> Result:
        started, records, places, unreadable = time.process_time(), [], [], None
        try:
            for piece in bundle.pieces:
                records += (own := piece.records())
                places += piece.places(own)
        except ShardError as error:  # It is no error if the job ends before that piece.
            unreadable = error
        done = bisect.bisect_left(places, bundle.first)
        del records[:done], places[:done]
        note, label = self._longest[bundle.number % len(self._longest)], bundle.label
        if records:
            longest = max(records, key=operator.attrgetter("size"))
            note[:] = longest.size, label.file, longest.line, label.format == "table"
        encoded = encoder(records)
        encoded.error = encoded.error or unreadable
        note[:], size = 0, sum(piece.size for piece in bundle.pieces)
        rate = size / max(time.process_time() - started, 1e-6)
        self._bytes_wanted[0] = min(rate * _SECONDS, _MOST_BYTES)
        return Result(label, encoded, np.array(places, np.int64))

    def longest_in_hand(self) -> tuple[str, int] | None:
        """The place and the size of the longest record that a worker has not finished."""
        size, file, line, is_row = self._longest[self._longest[:, 0].argmax()].tolist()
        if self.reads_files:
            self._sources[file].format = "table" if is_row else "text"
        return (self._sources[file].place(line), size) if size else None

    def _pieces(self, file: int, first: int) -> Iterator[tuple[Label, Piece | None]]:
        """None comes at the input's end."""
        source = self._sources[file]
        for piece, bytes_read in source.pieces(first, self._threads):
            if piece.stop > first:
                yield Label(file, source.format, bytes_read), piece
            del piece
        yield Label(file, source.format, source.size), None

    def _files_at_once(self, done: int) -> int:
        return min(1 + done // 4, self._width) if self._may_stop else self._width

    def _wants_more(self, held: int) -> bool:
        idle = self._workers - int(np.count_nonzero(self._longest[:, 0]))
        has_room = held * self._width < _MOST_HELD_FOR_A_WORKER * self._workers
        return idle > 2 and has_room and not self._may_stop
