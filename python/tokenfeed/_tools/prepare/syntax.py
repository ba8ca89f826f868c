"""Cuts decoded text into records, holding no more than about one at a time."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from tokenfeed._tools.prepare.records import MAX_CHARACTERS, BadRecordError, Record, too_long

_STEP = 1 << 18
_SPACE = re.compile(r"[\s\ufeff]*")


class LostTrackError(Exception):
    """A fault after which the next record can't be found. Its arguments are a line and a cause."""


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str | None]]:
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
    for number, line in numbered_lines(text):
        if line is None:
            yield Record(number, 0, too_long())
        elif line and not line.isspace():
            yield Record(number, len(line), line.removesuffix("\n"), "json" if is_json else "plain")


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

    for blank, group in itertools.groupby(numbered_lines(text), is_blank):
        if not blank:
            first, line = next(group)
            yield from _joined(first, itertools.chain([line], (line for _, line in group)))


def whole(text: TextIO) -> Iterator[Record]:
    return _joined(1, iter(lambda: text.read(_STEP), ""))


def fasta(text: TextIO) -> Iterator[Record]:
    header = (0, "")

    def latest_header(numbered: tuple[int, str | None]) -> tuple[int, str]:
        nonlocal header
        # ColabFold puts a NUL before each alignment.
        if (line := (numbered[1] or "").lstrip("\0 \t")).startswith(">"):
            header = numbered[0], "".join(line[1:].split(maxsplit=1)[:1])
        return header

    for (first, id), group in itertools.groupby(numbered_lines(text), latest_header):
        parts = (
            line and line.strip("\0 \t\n")
            for number, line in group
            if number != first and not (line or "").startswith((";", "#"))
        )
        for record in _joined(first or 1, parts):
            if not isinstance(record.value, str):
                yield record
            elif first:
                yield record._replace(value=(id or None, record.value), form="fasta")
            elif record.value:
                yield record._replace(value=BadRecordError("no '>' line comes before it"))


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
                end = self._decode(self._held, self._at)[1]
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
            value = too_long() if size > MAX_CHARACTERS else self._held[self._at : end]
            record = Record(self.line, size, value, "json")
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
