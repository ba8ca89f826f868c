"""Cuts decoded text into records, holding no more than about one at a time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TextIO

from tokenfeed._tools.prepare.records import MAX_CHARACTERS, BadRecordError, Record, too_long

_STEP = 1 << 18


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


TEXT_UNITS = {"line": lines, "paragraph": paragraphs, "file": whole}
