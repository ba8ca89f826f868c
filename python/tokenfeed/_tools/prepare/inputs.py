"""Opens an input file, and works out how its records are written."""

import contextlib
import csv
import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, TextIO

from tokenfeed._base import ConfigError, ShardError, check
from tokenfeed._storage import disk, tables
from tokenfeed._storage.compression import decompressed
from tokenfeed._tools.prepare import syntax
from tokenfeed._tools.prepare.records import Keys, Record

FORMATS = ("jsonl", "json", "csv", "tsv", "fasta", "text")
TEXT_UNITS = {"line": syntax.lines, "paragraph": syntax.paragraphs, "file": syntax.whole}
_HEAD_BYTES = 1 << 16
_SUFFIX = re.compile(r"\.(\w+)(\.(gz|zstd?|xz|bz2))?$")
_BINARY = re.compile(r"[\0-\x08\x0e-\x1a\udc80-\udcff\ufffd]")


@dataclass(frozen=True)
class Reading:
    """The user's options for reading inputs."""

    keys: Keys
    format: str | None = None
    text_unit: str = "line"

    def __post_init__(self) -> None:
        if self.keys.text and (self.keys.prompt or self.keys.completion):
            raise ConfigError("give either --text-key, or --prompt-key and --completion-key.")
        check.choice("--text-unit", self.text_unit, TEXT_UNITS)
        if self.format is not None:
            check.choice("--from", self.format, FORMATS)


class Input:
    """The records of one file."""

    def __init__(self, path: str, reading: Reading) -> None:
        self.path = path
        self.format = "table"
        self._reading = reading
        self._file: BinaryIO | None = None

    @property
    def bytes_read(self) -> int:
        return self._file.tell() if self._file and not self._file.closed else 0

    def place(self, line: int) -> str:
        return f"{self.path}: {'row' if self.format == 'table' else 'line'} {line}"

    def __iter__(self) -> Iterator[Record]:
        with disk.reading(self.path) as self._file:
            with decompressed(self.path, self._file) as content:
                head = content.read(_HEAD_BYTES)
            with decompressed(self.path, self._file) as content:
                is_table = head.startswith(tables.MAGICS) and self._reading.format is None
                yield from self._rows(content) if is_table else self._text(content, head)

    def _rows(self, content: BinaryIO) -> Iterator[Record]:
        with contextlib.ExitStack() as stack:
            if content is not self._file:
                # Reading a table needs seeking, so a compressed one is unpacked to a file first.
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(content, copy)
                content = copy
            keys, row = self._reading.keys, 0
            for batch in tables.batches(self.path, content, ()):
                if keys.kind_for(names := batch.schema.names) is None:
                    raise ShardError(f"{self.path}: {keys.misfit(names)}.")
                break
            for batch in tables.batches(self.path, content, keys.names | {"prompt"}):
                try:
                    values = batch.to_pylist()
                except ValueError as error:
                    raise ShardError(f"{self.place(row + 1)} or soon after: {error}.") from None
                for value in values:
                    yield Record(row := row + 1, batch.nbytes // len(values), value)

    def _text(self, content: BinaryIO, head: bytes) -> Iterator[Record]:
        # Bytes that aren't UTF-8 are kept in the text, so that the error can name their record.
        encoding = json.detect_encoding(head)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        start = head.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
        if head[257:262] == b"ustar":
            raise ShardError(f"{self.path}: this is a tar archive. Unpack it, and name its folder.")
        self.format = self._reading.format or self._recognise(start)
        text = io.TextIOWrapper(content, encoding, errors)
        try:
            yield from self._parse(self.format, text)
        except syntax.LostTrackError as error:
            line, cause = error.args
            raise ShardError(f"{self.place(line)}: {cause}.") from None
        except UnicodeDecodeError as error:
            raise ShardError(
                f"{self.path}: it starts as {encoding} text, but is not ({error.reason}). Save it "
                "as UTF-8."
            ) from None
        finally:
            text.detach()

    def _parse(self, format: str, text: TextIO) -> Iterator[Record]:
        if format == "jsonl":
            return syntax.lines(text, is_json=True)
        if format == "json":
            return syntax.json_values(text)
        if format in ("csv", "tsv"):
            return syntax.table(text, self._reading.keys, quoted=format == "csv")
        return (
            syntax.fasta(text) if format == "fasta" else TEXT_UNITS[self._reading.text_unit](text)
        )

    def _recognise(self, start: str) -> str:
        """The file's format, judged from `start`, the beginning of its text.

        The file's name only settles what would otherwise pass for plain text.
        """
        if len(_BINARY.findall(start)) > max(len(start) // 8, 2):
            raise ShardError(
                f"{self.path}: this is not UTF-8 or UTF-16 text, nor Parquet. Leave it out, or "
                "save it as UTF-8. For files of tokens there is `tokenfeed convert`."
            )
        if start.startswith("version https://git-lfs"):
            raise ShardError(f"{self.path}: this is a Git LFS pointer. Run `git lfs pull`.")
        suffix = found[1] if (found := _SUFFIX.search(self.path.lower())) else ""
        start = start.lstrip("\ufeff \t\n")
        lines = [line.strip() for line in start.split("\n") if line.strip()][:20]
        if re.match(r'\[\s*(\{\s*"|\]|"([^"\\]|\\.)*"\s*[,\]])|\{\s*\n\s*"', start):
            return "json"
        objects = sum(re.match(r'\{\s*"', line) is not None for line in lines)
        if start.startswith("{") and objects and _spans_lines(start):
            return "json"
        if suffix in ("json", "jsonl", "ndjson"):
            return "json" if start.startswith("[") else "jsonl"
        if 2 * objects >= len(lines) > 0:
            return "jsonl"
        if suffix in ("fa", "faa", "fas", "fasta", "fna") or _is_fasta(lines):
            return "fasta"
        keys = self._reading.keys
        if suffix in ("csv", "tsv") or (lines and _is_csv(start, keys, suffix == "txt")):
            return "csv"
        if keys != Keys() and lines:
            # The user named columns, so try CSV: its error shows the header that it found.
            return "csv"
        return "text"


def _spans_lines(start: str) -> bool:
    try:
        return "\n" in start[: json.JSONDecoder().raw_decode(start)[1]]
    except (RecursionError, ValueError):
        return False


def _is_fasta(lines: list[str]) -> bool:
    lines = [line for line in lines if not line.startswith(";")]
    body = [line for line in lines if not line.startswith(">")]
    residues = sum(
        re.fullmatch(r"[A-Za-z*.-]+|([A-Za-z*.-]{10} )+[A-Za-z*.-]+", line) is not None
        and not line.istitle()
        for line in body
    )
    return bool(body) and lines[0].startswith(">") and 2 * residues >= len(body)


def _is_csv(start: str, keys: Keys, named_as_text: bool) -> bool:
    first = start.partition("\n")[0]
    if syntax.SEPARATOR_HINT.fullmatch(first):
        return True
    separator, names = syntax.header_of(first, keys)
    is_prose = any(len(name) > 40 or name.endswith((".", "!", "?", ":")) for name in names)
    if is_prose or (named_as_text and (" " in first or len(names) < 2)):
        return False
    if keys.kind_for(names) is not None:
        return True
    if len(names) < 2 or separator + " " in first:
        return False
    try:
        rows = list(itertools.islice(csv.reader(io.StringIO(start), delimiter=separator), 4))
    except csv.Error:
        return False
    return len(rows) > 1 and all(len(row) == len(names) for row in rows[:3])
