"""Cuts decoded text into records, holding no more than about one at a time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TextIO

from tokenfeed._tools.prepare.long_texts import STEP, text_record
from tokenfeed._tools.prepare.records import MAX_CHARACTERS, BadRecordError, Record, too_long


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
            line = text.readline(STEP)


def paragraphs(text: TextIO) -> Iterator[Record]:
    def steps() -> Iterator[tuple[int, bool, str]]:
        """Each line's number, whether it is blank, and its text. A long line has several steps."""
        number, is_start = 1, True
        while step := text.readline(MAX_CHARACTERS):
            step = step.removeprefix("\ufeff") if is_start else step
            yield number, is_start and not step.strip(), step
            number += (is_start := step.endswith("\n"))

    for is_blank, group in itertools.groupby(steps(), lambda step: step[1]):
        if not is_blank:
            first, _, start = next(group)
            yield text_record(first, _stripped(itertools.chain([start], (s[2] for s in group))))


def whole(text: TextIO) -> Iterator[Record]:
    yield text_record(1, _stripped(iter(lambda: text.read(STEP), "")))


def _stripped(steps: Iterable[str]) -> Iterator[str]:
    """Without the line breaks at the start and the end of them all."""
    breaks = None  # How many came after the last other character.
    for step in steps:
        if inner := step.rstrip("\n"):
            yield inner.lstrip("\n") if breaks is None else "\n" * breaks + inner
            breaks = 0
        if breaks is not None:
            breaks += len(step) - len(inner)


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
        if (sequence := _joined(parts)) is None:
            yield Record(first or 1, 0, too_long())
        elif first:
            yield Record(first, len(sequence), (id or None, sequence), "fasta")
        elif sequence:
            yield Record(1, len(sequence), BadRecordError("no '>' line comes before it"))


def _joined(parts: Iterable[str | None]) -> str | None:
    """None as soon as they prove too long."""
    kept, size = [], 0
    for part in parts:
        if part is None or (size := size + len(part)) > MAX_CHARACTERS:
            return None
        kept.append(part)
    return "".join(kept)
