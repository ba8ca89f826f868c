"""Reads a record of over MAX_CHARACTERS in small steps, and takes its long text out of it.

As one str, such a text would take four bytes a character as soon as it had one emoji.
"""

import ctypes
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tokenfeed._base.ahead import wait_until_needed
from tokenfeed._tools.prepare.records import (
    MAX_CHARACTERS,
    MAX_PLAIN_CHARACTERS,
    BadRecordError,
    LongText,
    Record,
    checked_text,
    from_json,
    too_long,
)

STEP = 1 << 18
_MARK = re.compile(r'["{}[\]]')
# Of a JSON string, as much as can be decoded alone. The first half of a character that may go on
# in the next step is left for that.
_WHOLE = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB]..(?:\\(?:u[0-9a-fA-F]{0,3})?)?\Z)[0-9a-fA-F]{4})*'
)
_LONGEST_ESCAPE = 12


def steps_of(text: str) -> Iterator[str]:
    return (text[at : at + STEP] for at in range(0, len(text), STEP))


def used_up(text: LongText) -> Iterator[str]:
    """Its steps. Their memory is given back as it goes, to make room for the tokens."""
    text.parts.reverse()
    while text.parts:
        yield text.parts.pop().decode()
        if len(text.parts) % 64 == 0:
            ctypes.CDLL(None).malloc_trim(0)


def text_of(steps: Iterable[str]) -> str | LongText:
    """The steps, joined. Raises as soon as they prove too long."""
    held, is_whole = _start_of(steps := iter(steps), MAX_CHARACTERS)
    return "".join(held) if is_whole else _long(itertools.chain(held, steps))


def text_record(line: int, steps: Iterable[str]) -> Record:
    try:
        if isinstance(text := text_of(steps), str):
            return Record(line, len(text), text)
    except BadRecordError as error:
        return Record(line, 0, error)
    return Record(line, text.size, text.stand_in, long=text)


def json_line(line: int, steps: Iterable[str]) -> Record:
    held, is_whole = _start_of(steps := iter(steps), MAX_CHARACTERS)
    if is_whole:
        return Record(line, sum(map(len, held)), "".join(held), "json")
    scanner = JsonScanner(itertools.chain(held, steps))
    try:
        record = scanner.record(line)
    except BadRecordError as error:
        return Record(line, 0, error)
    if any(map(str.strip, itertools.chain([scanner.rest], scanner.steps))):
        return Record(line, 0, BadRecordError("this is not valid JSON (more follows the record)"))
    return record


def taken_out(values: dict[str, Any]) -> tuple[dict[str, Any], LongText | None]:
    """The values, with a stand-in for the one that is a LongText; and that text."""
    found = {key: value for key, value in values.items() if isinstance(value, LongText)}
    if len(found) > 1:
        raise too_long()
    stand_ins = {key: text.stand_in for key, text in found.items()}
    return values | stand_ins, next(iter(found.values()), None)


class JsonScanner:
    """Finds the end of the JSON value with which `steps` start. `rest` is what it read beyond."""

    def __init__(self, steps: Iterator[str]) -> None:
        self.steps, self._held, self._at = steps, "", 0
        self._long: LongText | None = None
        self._is_mended = False

    @property
    def rest(self) -> str:
        return self._held[self._at :]

    def record(self, line: int) -> Record:
        parts, size = [], 0
        for part in self._parts():
            if (size := size + len(part)) > MAX_CHARACTERS:
                raise too_long()
            parts.append(part)
        size += self._long.size if self._long else 0
        return Record(line, size, "".join(parts), "json", long=self._long)

    def _parts(self) -> Iterator[str]:
        depth = 0
        while True:
            while not (mark := _MARK.search(self._held, self._at)):
                yield self.rest
                self._at = len(self._held)
                self._read()
            start, self._at = self._at, mark.end()
            yield self._held[start : self._at]
            if mark[0] == '"':
                yield self._string() + '"'
            depth += (mark[0] in "{[") - (mark[0] in "}]")
            if depth <= 0:
                return

    def _string(self) -> str:
        """What stands between the quotation marks; for a long string, its stand-in."""
        held, is_whole = _start_of(steps := self._steps_of_string(), MAX_CHARACTERS // 2)
        if is_whole:
            return "".join(held)
        if self._long:
            raise too_long()
        self._long = _long(map(self._decoded, itertools.chain(held, steps)))
        self._long.is_mended = self._is_mended
        return json.dumps(self._long.stand_in)[1:-1]

    def _steps_of_string(self) -> Iterator[str]:
        while whole := _WHOLE.match(self._held, self._at):
            self._at = whole.end()
            yield whole[0]
            if self._held.startswith('"', self._at):
                self._at += 1
                return
            if len(self._held) - self._at > _LONGEST_ESCAPE:
                raise BadRecordError("this is not valid JSON (Invalid \\uXXXX escape)")
            self._read()

    def _decoded(self, step: str) -> str:
        text, is_mended = from_json(f'"{step}"')
        self._is_mended |= is_mended
        return str(text)

    def _read(self) -> None:
        if (step := next(self.steps, None)) is None:
            raise BadRecordError("this is not valid JSON (it is cut short)")
        self._held, self._at = self.rest + step, 0


def _start_of(steps: Iterator[str], most: int) -> tuple[list[str], bool]:
    """The first steps, until they have over `most` characters; and whether they ended before."""
    held, size = [], 0
    for step in steps:
        held.append(step)
        if (size := size + len(step)) > most:
            return held, False
    return held, True


def _long(steps: Iterable[str]) -> LongText:
    wait_until_needed()
    parts, size, held, digest = [], 0, "", hashlib.sha256()
    for step in itertools.chain.from_iterable(map(steps_of, steps)):
        if (size := size + len(step)) > MAX_PLAIN_CHARACTERS:
            raise too_long()
        if len(held := held + checked_text("text", step)) >= 2 * STEP:
            parts.append(held[:STEP].encode())
            held = held[STEP:]
    parts.append(held.encode())
    for part in parts:
        digest.update(part)
    # The survey can judge the text by its start, and no other value of the record is the same.
    return LongText(f"{parts[0].decode()[:1000]} {digest.hexdigest()}", parts, size)
