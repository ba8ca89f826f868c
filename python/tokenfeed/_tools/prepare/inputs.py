"""The sources of records, and reading those that are files."""

import codecs
import contextlib
import io
import json
import os
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from tokenfeed._base import ShardError, TokenfeedError
from tokenfeed._storage import disk, tables
from tokenfeed._storage.compression import decompressed
from tokenfeed._storage.paths import is_url
from tokenfeed._tools.prepare import cells, json_values, lines, recognise, rows, syntax
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.pieces import PIECE_BYTES, Piece, gathered
from tokenfeed._tools.prepare.records import ENCODING_ADVICE, Record

_HEAD_BYTES = 1 << 16
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
MEMORY_ADVICE = (
    "Run the same command with more memory or fewer --workers; it continues from the last finished "
    "shard."
)


class OutOfMemoryError(TokenfeedError, MemoryError):
    """Names the record."""


class Source(ABC):
    name: str
    size: int  # In bytes, or 0 if that is not known.
    identity: Any  # Is the same in a later run only if the records are.
    can_be_recognised = True  # If false, its identity is never the same.
    format: str  # It is known once a piece has been read.

    @abstractmethod
    def pieces(self, first: int = 0, threads: int = 0) -> Iterator[tuple[Piece, int]]:
        """Each piece, with how many of `size` bytes have then been read.

        Those before the place `first` may be left out. Up to `threads` may read ahead.
        """

    def peek(self) -> Iterator[Record]:
        """The records, for one look at the first few. They are not used up."""
        return (record for piece, _ in self.pieces() for record in piece.records())

    @property
    def unit(self) -> str:
        """What Record.line counts."""
        return {"table": "row", "records": "record"}.get(self.format, "line")

    def place(self, line: int) -> str:
        return f"{self.name}: {self.unit} {line}"


class File(Source):
    def __init__(self, path: str, options: Options) -> None:
        self.name, self.format, self._options = path, "table", options
        self._stamp: tuple[int, int] | None = None  # The fetcher notices if a URL's file changes.
        storage = options.storage
        # The identity has no folder, so that the file may be moved.
        if is_url(path):
            self.size = storage.size_of(path)
            self.identity = (os.path.basename(path), self.size, storage.remote.version_of(path))
            return
        with storage.open(path) as file:
            self._stamp = _stamp_of(file)
            self.identity = (os.path.basename(path), *self._stamp, zlib.crc32(file.read(4096)))
        self.size = self._stamp[0]

    def pieces(self, first: int = 0, threads: int = 0) -> Iterator[tuple[Piece, int]]:
        with self._options.storage.open(self.name, ahead=threads > 0) as file:
            try:
                for piece in self._pieces(file, first, threads):
                    self._require_unchanged(file)
                    yield piece
            except MemoryError:
                raise OutOfMemoryError(
                    f"{self.name}: memory ran out while it was read. {MEMORY_ADVICE}"
                ) from None
            except ShardError:
                self._require_unchanged(file)  # A file that is being written may look damaged.
                raise
            self._require_unchanged(file)

    def _require_unchanged(self, file: BinaryIO) -> None:
        if self._stamp and (stamp := _stamp_of(file)) != self._stamp:
            raise ShardError(
                f"{self.name}: it changed while it was read; it had {self.size:,} bytes, and "
                f"has {stamp[0]:,}. Once it is complete, start again in an empty folder."
            ) from None

    def _pieces(self, file: Any, first: int, threads: int) -> Iterator[tuple[Piece, int]]:
        with decompressed(self.name, file) as content, contextlib.ExitStack() as stack:
            stream: Any = content
            if content is not file or not self._is_table(file):
                stream = io.BufferedReader(stream, _HEAD_BYTES)  # To peek further.
                stack.callback(stream.detach)
            if not self._is_table(stream):
                self.format = "text"
                yield from ((piece, file.tell()) for piece in self._text(stream))
                return
            if content is not file:
                stream = stack.enter_context(_unpacked(stream))
            table = tables.Table(self.name, stream)
            for piece in rows.pieces(self.name, table, self._options.keys, first, threads):
                done = self.size * piece.stop // table.num_rows if table.num_rows else file.tell()
                yield piece, done

    def _is_table(self, content: Any) -> bool:
        return self._options.input_format is None and content.peek(8).startswith(tables.MAGICS)

    def _text(self, content: Any) -> Iterator[Piece]:
        options, head = self._options, content.peek(_HEAD_BYTES)
        if head[257:262] == b"ustar":
            raise ShardError(f"{self.name}: this is a tar archive. Unpack it, and name its folder.")
        encoding = options.encoding or "utf-8"
        if encoding.startswith("utf-8") or head.startswith(_BYTE_ORDER_MARKS):
            encoding = json.detect_encoding(head)
        elif not encoding.startswith("utf-"):
            content = io.BufferedReader(_NotUtf8(self.name, content, encoding), _HEAD_BYTES)
        start = head.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
        self.format = options.input_format or recognise.format_of(self.name, start, options.keys)
        # Bytes that can't be decoded are kept in the text, so that the error can name their record.
        is_wide = encoding.startswith(("utf-16", "utf-32"))
        text = io.TextIOWrapper(content, encoding, "strict" if is_wide else "surrogateescape")
        try:
            if self.format == "jsonl" or (self.format, options.text_unit) == ("text", "line"):
                blocks = iter(lambda: content.read1(PIECE_BYTES), b"")
                if not encoding.startswith("utf-8"):
                    texts = iter(lambda: text.read(PIECE_BYTES // 4 + 1), "")
                    blocks = (part.encode(errors="surrogateescape") for part in texts)
                yield from lines.pieces(blocks, is_json=self.format == "jsonl")
            else:
                yield from gathered(self._parse(text))
        except syntax.LostTrackError as error:
            line, cause = error.args
            raise ShardError(f"{self.place(line)}: {cause}.") from None
        except UnicodeError as error:
            raise ShardError(
                f"{self.name}: it is not all {encoding} text "
                f"({getattr(error, 'reason', error)}); {ENCODING_ADVICE}."
            ) from None
        finally:
            text.detach()

    def _parse(self, text: TextIO) -> Iterator[Record]:
        keys = self._options.keys
        if self.format == "json":
            return json_values.records(text, keys)
        if self.format in ("csv", "tsv"):
            return cells.table(text, keys, quoted=self.format == "csv")
        if self.format == "fasta":
            return syntax.fasta(text)
        return syntax.whole(text) if self._options.text_unit == "file" else syntax.paragraphs(text)


class _NotUtf8(io.RawIOBase):
    """Passes `content` on, but raises if its first block beyond ASCII is valid UTF-8.

    Text in another encoding hardly ever is, and UTF-8 would be garbled without a word.
    """

    def __init__(self, path: str, content: io.BufferedReader, encoding: str) -> None:
        self._path, self._content, self._encoding, self._is_settled = path, content, encoding, False
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._content.read(len(buffer))
        try:
            if not (self._is_settled or self._decoder.decode(block).isascii()):
                raise ShardError(
                    f"{self._path}: this is UTF-8, which --encoding {self._encoding} would garble. "
                    "Leave out that option; or if other inputs need it, save those as UTF-8."
                )
        except UnicodeDecodeError:
            self._is_settled = True
        buffer[: len(block)] = block
        return len(block)


def _stamp_of(file: BinaryIO) -> tuple[int, int]:
    found = os.fstat(file.fileno())
    return found.st_size, found.st_mtime_ns


@contextlib.contextmanager
def _unpacked(content: BinaryIO) -> Iterator[BinaryIO]:
    """A temporary copy of a compressed table, as reading a table needs seeking."""
    where = "the temporary folder, which TMPDIR names"
    with disk.writing(where):
        copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    with copy:
        while part := content.read(1 << 20):
            with disk.writing(f"{tempfile.gettempdir()} ({where})"):
                while part:
                    part = part[copy.write(part) :]
        yield copy
