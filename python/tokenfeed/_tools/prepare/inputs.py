"""The sources of records, and reading those that are files."""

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
from tokenfeed._storage.storage import LOCAL
from tokenfeed._tools.prepare import cells, json_values, recognise, syntax
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.records import UNREAD, Record

_HEAD_BYTES = 1 << 16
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
    format: str  # This and `unit` are known once a record has been read.
    unit: str  # What Record.line counts.

    @abstractmethod
    def __iter__(self) -> Iterator[Record]: ...

    def peek(self) -> Iterator[Record]:
        """The records, for one look at the first few. They are not used up."""
        return iter(self)

    @property
    def bytes_read(self) -> int:
        return 0

    def place(self, line: int) -> str:
        return f"{self.name}: {self.unit} {line}"


class File(Source):
    def __init__(self, path: str, options: Options) -> None:
        self.name, self.format, self.unit = path, "table", "row"
        self._options = options
        self._file: BinaryIO | None = None
        with LOCAL.open(path) as file:
            self._stamp = _stamp_of(file)
            # It has no folder, so that the file may be moved.
            self.identity = (os.path.basename(path), *self._stamp, zlib.crc32(file.read(4096)))
        self.size = self._stamp[0]

    @property
    def bytes_read(self) -> int:
        return self._file.tell() if self._file and not self._file.closed else 0

    def __iter__(self) -> Iterator[Record]:
        line = 0
        try:
            for record in self._records():
                line = record.line
                yield record
        except MemoryError:
            where = (
                f"{self.place(line)}: after this record" if line else f"{self.name}: at its start"
            )
            raise OutOfMemoryError(f"{where}, memory ran out. {MEMORY_ADVICE}") from None

    def _records(self) -> Iterator[Record]:
        with LOCAL.open(self.name) as file:
            self._file = file
            with decompressed(self.name, file) as content:
                head = content.read(_HEAD_BYTES)
            with decompressed(self.name, file) as content:
                is_table = head.startswith(tables.MAGICS) and self._options.input_format is None
                yield from self._rows(content, file) if is_table else self._text(content, head)
            if (stamp := _stamp_of(file)) != self._stamp:
                raise ShardError(
                    f"{self.name}: it changed while it was read; it had {self.size:,} bytes, and "
                    f"has {stamp[0]:,}. Once it is complete, start again in an empty folder."
                )

    def _rows(self, content: BinaryIO, file: BinaryIO) -> Iterator[Record]:
        with contextlib.ExitStack() as stack:
            if content is not file:
                content = stack.enter_context(_unpacked(content))
            keys, row = self._options.keys, 0
            names = tables.column_names(self.name, content)
            if names and keys.shape_for(names) is None:
                raise ShardError(f"{self.name}: {keys.misfit(names)}.")
            unread = dict.fromkeys(names, UNREAD)
            wanted = keys.wanted_among(names)
            kept = [name for name in keys.kept if name in names]
            for batch in tables.batches(self.name, content, wanted.union(kept)):
                restore = tables.row_restorer(batch.schema, has_json_text=True)
                try:
                    values = list(map(restore, batch.to_pylist()))
                except (RecursionError, ValueError) as error:
                    raise ShardError(f"{self.place(row + 1)} or soon after: {error}.") from None
                for value in values:
                    own = {
                        name: value[name] if name in wanted else value.pop(name) for name in kept
                    }
                    size = batch.nbytes // len(values)
                    yield Record(row := row + 1, size, unread | value, kept=own or None)

    def _text(self, content: BinaryIO, head: bytes) -> Iterator[Record]:
        # Bytes that aren't UTF-8 are kept in the text, so that the error can name their record.
        encoding = json.detect_encoding(head)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        start = head.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
        if head[257:262] == b"ustar":
            raise ShardError(f"{self.name}: this is a tar archive. Unpack it, and name its folder.")
        self.format = self._options.input_format or recognise.format_of(
            self.name, start, self._options.keys
        )
        self.unit = "line"
        text = io.TextIOWrapper(content, encoding, errors)
        try:
            yield from self._parse(self.format, text)
        except syntax.LostTrackError as error:
            line, cause = error.args
            raise ShardError(f"{self.place(line)}: {cause}.") from None
        except UnicodeDecodeError as error:
            raise ShardError(
                f"{self.name}: it starts as {encoding} text, but is not ({error.reason}). Save it "
                "as UTF-8."
            ) from None
        finally:
            text.detach()

    def _parse(self, format: str, text: TextIO) -> Iterator[Record]:
        if format == "jsonl":
            return syntax.lines(text, is_json=True)
        if format == "json":
            return json_values.records(text, self._options.keys)
        if format in ("csv", "tsv"):
            return cells.table(text, self._options.keys, quoted=format == "csv")
        if format == "fasta":
            return syntax.fasta(text)
        return syntax.TEXT_UNITS[self._options.text_unit](text)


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
