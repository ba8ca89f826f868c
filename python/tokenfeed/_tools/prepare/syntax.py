"""Cuts decoded text into records, holding no more than about one at a time."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from tokenfeed._tools.prepare.records import MAX_CHARACTERS, BadRecordError, Keys, Record, too_long

SEPARATORS = ",\t;|"
SEPARATOR_HINT = re.compile(r'"?sep=."?\n?')  # Excel's first line, such as "sep=;".
_STEP = 1 << 18
_NOT_A_RESIDUE = re.compile(r"[^A-Z*.-]")
_SPACE = re.compile(r"[\s\ufeff]*")


class LostTrackError(Exception):
    """A fault after which the next record can't be found. Its arguments are a line and a cause."""


def _lines(text: TextIO) -> Iterator[tuple[int, str | None]]:
    """Yields each line's number and its text, newline included. The text is None if too long."""
    for number in itertools.count(1):
        line = text.readline(MAX_CHARACTERS + 1)
        if not line:
            return
        if len(line) <= MAX_CHARACTERS or line.endswith("\n"):
            # Concatenated files can have a byte order mark at the start of any line.
            yield number, line.removeprefix("\ufeff")
            continue
        yield number, None
        while line and not line.endswith("\n"):
            line = text.readline(_STEP)


def lines(text: TextIO, *, is_json: bool = False) -> Iterator[Record]:
    for number, line in _lines(text):
        if line is None:
            yield Record(number, 0, too_long())
        elif line and not line.isspace():
            yield Record(number, len(line), line.removesuffix("\n"), is_json)


def _joined(first: int, parts: Iterable[str | None]) -> Iterator[Record]:
    """Yields one record of all the parts, or an error as soon as they prove too long."""
    kept, size = [], 0
    for part in parts:
        if part is None or (size := size + len(part)) > MAX_CHARACTERS:
            yield Record(first, 0, too_long())
            return
        kept.append(part)
    yield Record(first, size, "".join(kept).strip("\n"))


def paragraphs(text: TextIO) -> Iterator[Record]:
    def is_blank(numbered: tuple[int, str | None]) -> bool:
        return numbered[1] is not None and not numbered[1].strip()

    for blank, group in itertools.groupby(_lines(text), is_blank):
        if not blank:
            first, line = next(group)
            yield from _joined(first, itertools.chain([line], (line for _, line in group)))


def whole(text: TextIO) -> Iterator[Record]:
    return _joined(1, iter(lambda: text.read(_STEP), ""))


def fasta(text: TextIO) -> Iterator[Record]:
    header = 0

    def latest_header(numbered: tuple[int, str | None]) -> int:
        nonlocal header
        if numbered[1] is not None and numbered[1].lstrip().startswith(">"):
            header = numbered[0]
        return header

    for first, group in itertools.groupby(_lines(text), latest_header):
        parts = (
            line and "".join(line.split())
            for number, line in group
            if number != first and not (line or "").startswith(";")
        )
        for record in _joined(first or 1, parts):
            if not isinstance(record.value, str):
                yield record
            elif not first:
                if record.value:
                    yield record._replace(value=BadRecordError("no '>' line comes before it"))
            elif stray := _NOT_A_RESIDUE.search(sequence := record.value.upper().rstrip("*")):
                cause = f"this entry's sequence holds {stray[0]!r}, which is not a residue"
                yield record._replace(value=BadRecordError(cause))
            else:
                yield record._replace(value=sequence)


def header_of(line: str, keys: Keys) -> tuple[str, list[str]]:
    """The separator that best fits a CSV file's first line, and the names that it gives."""

    def names(separator: str) -> list[str]:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        except csv.Error:
            return []
        cells = [cell.strip() for cell in cells]
        wanted = {name.lower(): name for name in keys.names if name not in cells}
        return [wanted.get(cell.lower(), cell) for cell in cells]

    def merit(separator: str) -> tuple[bool, int]:
        return keys.kind_for(names(separator)) is not None, len(names(separator))

    best = max(SEPARATORS, key=merit)
    return best, names(best)


def table(text: TextIO, keys: Keys, *, quoted: bool) -> Iterator[Record]:
    numbered = _lines(text)
    for number, line in numbered:
        if line is None:
            raise LostTrackError(number, too_long())
        if line.strip(SEPARATORS + " \n") and not SEPARATOR_HINT.fullmatch(line):
            break
    else:
        return
    separator, names = header_of(line, keys)
    if keys.kind_for(names) is None:
        raise LostTrackError(number, keys.misfit(names))
    if twice := [name for name in keys.names if names.count(name) > 1]:
        raise LostTrackError(number, f"two columns are named {twice[0]!r}; rename one")
    header, size = number, 0

    def bounded_lines() -> Iterator[str]:
        nonlocal size
        for _, line in numbered:
            if line is None or (size := size + len(line)) > MAX_CHARACTERS:
                raise LostTrackError(first, f"{too_long()}, or close its quotation mark")
            yield line

    csv.field_size_limit(MAX_CHARACTERS)
    reader = csv.reader(
        bounded_lines(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        # If the header has a space after every separator, expect the same in the rows.
        skipinitialspace=0 < line.count(separator) == line.count(separator + " "),
        strict=True,
    )
    while True:
        first, size = header + reader.line_num + 1, 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"the row's quotation marks don't follow CSV's rules ({error})"
            if separator == "\t":
                cause += "; if they are only text, pass --from tsv"
            if header + reader.line_num > first:
                raise LostTrackError(first, cause) from None
            yield Record(first, 0, BadRecordError(cause))
            continue
        stripped = [cell.strip() for cell in cells]
        is_blank = not any(stripped) or stripped == names
        if is_blank and (len(names) > 1 or cells not in ([""], names)):
            continue  # A blank row, or the header of a file that was appended.
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            cause = f"the row has {len(cells)} cells, but the header has {len(names)}"
            yield Record(first, 0, BadRecordError(f"{cause}; quote cells that hold {separator!r}"))
        else:
            values = cells if keys.text else map(_messages_in, cells)
            yield Record(first, size, dict(zip(names, values, strict=False)))


def _messages_in(cell: str) -> Any:
    """The list of messages that a cell holds as JSON, if it does; otherwise the cell's text."""
    if re.match(r'\s*\[\s*\{\s*"(role|content)"', cell):
        with contextlib.suppress(RecursionError, ValueError):
            return json.loads(cell)
    return cell


def json_values(text: TextIO) -> Iterator[Record]:
    """The elements of arrays, and any values outside them, however they are spread over lines."""
    stream = _JsonStream(text)
    while mark := stream.peek():
        if mark != "[":
            yield stream.value()
            continue
        stream.step()
        while stream.peek() != "]":
            yield stream.value()
            if (mark := stream.peek()) == ",":
                stream.step()
            elif mark != "]":
                found = repr(mark) if mark else "the end of the file"
                raise LostTrackError(stream.line, f"',' or ']' should come here, not {found}")
        stream.step()


class _JsonStream:
    def __init__(self, text: TextIO) -> None:
        self.line = 1
        self._text, self._held, self._at = text, "", 0
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            space = _SPACE.match(self._held, self._at)
            assert space
            self.step(space.end() - self._at)
            if self._at < len(self._held) or not self._read():
                return self._held[self._at : self._at + 1]

    def step(self, count: int = 1) -> None:
        self.line += self._held.count("\n", self._at, self._at + count)
        self._at += count

    def value(self) -> Record:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._held, self._at)
            except json.JSONDecodeError as error:
                is_open = error.pos > len(self._held) - 16 or error.msg.startswith("Unterminated")
                if is_open and len(self._held) - self._at > MAX_CHARACTERS:
                    raise LostTrackError(self.line, too_long()) from None
                if is_open and self._read():
                    continue
                line = self.line + self._held.count("\n", self._at, error.pos)
                raise LostTrackError(line, f"this is not valid JSON ({error.msg})") from None
            except (RecursionError, ValueError) as error:
                raise LostTrackError(self.line, f"this JSON can't be read ({error})") from None
            size = end - self._at
            record = Record(self.line, size, too_long() if size > MAX_CHARACTERS else value)
            self.step(size)
            return record

    def _read(self) -> bool:
        """Reads more text, and returns whether there was any.

        A value is parsed again after each read. Doubling the text held keeps that to a few times.
        """
        held = len(self._held) - self._at
        if more := self._text.read(max(_STEP, min(held, MAX_CHARACTERS - held))):
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)
