"""Cuts JSON into records, however it is spread over lines, holding about one at a time."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import TextIO

from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.long_texts import STEP, JsonScanner
from tokenfeed._tools.prepare.records import MAX_CHARACTERS, BadRecordError, Record
from tokenfeed._tools.prepare.syntax import LostTrackError

_SPACE = re.compile(r"[\s\ufeff]*")
_DECODE = json.JSONDecoder().raw_decode
# The keys under which a file may have all its records, as in {"data": [...]}.
_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items", "samples", "train")
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_LIST_OF = re.compile(r'\[\s*([{\["])')
_MESSAGE_KEYS = {"content", "value", "tool_calls"}


def records(text: TextIO, keys: Keys) -> Iterator[Record]:
    """The elements of arrays, and any values outside them. An array of messages is one record."""
    stream = _JsonStream(text)
    while mark := stream.peek():
        if mark == "[" and not is_chat(stream.held, keys, stream.at):
            yield from _elements(stream)
        elif mark == "{" and stream.is_first and (key := wrapper_in(stream.held, keys, stream.at)):
            yield from _wrapped(stream, key, keys)
        else:
            yield stream.value()


def is_chat(text: str, keys: Keys, at: int = 0) -> bool:
    """Whether a list of messages starts there. They are not that if they are records themselves."""
    if not (first := _LIST_OF.match(text, at)):
        return False
    names = [name for name, _ in _members(text, first.start(1))]
    is_message = ("role" in names or "from" in names) and not _MESSAGE_KEYS.isdisjoint(names)
    return is_message and keys.shape_for(names) is None


def wrapper_in(text: str, keys: Keys, at: int = 0) -> str | None:
    """If the object that starts there is no record, but has a list of them, the list's key."""
    members = dict(_members(text, at))
    for name in filter(members.__contains__, ("conversations", "chats")):
        first = _LIST_OF.match(text, members[name])
        if first and "messages" in dict(_members(text, first.start(1))):
            return name
    if keys.shape_for(members) is None:
        for name in filter(members.__contains__, _WRAPPERS):
            first = _LIST_OF.match(text, members[name])
            # Beside an id, a list of strings is more likely the turns of one chat.
            if first and (first[1] != '"' or len(members) == 1):
                return None if is_chat(text, keys, members[name]) else name
    return None


def _members(text: str, at: int) -> Iterator[tuple[str, int]]:
    """Each key of the object at `at`, and where its value starts, as far as `text` goes."""
    with contextlib.suppress(RecursionError, ValueError):
        while found := _KEY.match(text, at):
            yield json.loads(found[1]), found.end()
            at = _DECODE(text, found.end())[1]


def _elements(stream: "_JsonStream") -> Iterator[Record]:
    stream.step()
    while stream.peek() != "]":
        yield stream.value()
        stream.pass_over(",", unless="]")
    stream.step()


def _wrapped(stream: "_JsonStream", wrapper: str, keys: Keys) -> Iterator[Record]:
    stream.step()
    while stream.peek() != "}":
        name = str(stream.value().value)
        stream.pass_over(":")
        if stream.peek() == "[" and name == json.dumps(wrapper):
            yield from _elements(stream)
        elif (first := _LIST_OF.match(stream.held, stream.at)) and (
            first[1] != '"' or name.strip('"') in ("test", "validation", *keys.names)
        ):
            cause = (
                f"{name[:40]} is a second list, beside {wrapper!r}. Save each to a file of its own"
            )
            raise LostTrackError(stream.line, cause)
        else:
            stream.value()
        stream.pass_over(",", unless="}")
    stream.step()
    if stream.peek():
        cause = (
            f"more follows the object whose {wrapper!r} held the records. If each such object is "
        )
        raise LostTrackError(stream.line, cause + "a record, name its keys, as with --text-key")


class _JsonStream:
    def __init__(self, text: TextIO) -> None:
        self.line = 1
        self._text, self.held, self.at = text, "", 0
        self.is_first = True  # Whether no value has been read yet.

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            space = _SPACE.match(self.held, self.at)
            assert space
            self.step(space.end() - self.at)
            # Enough must be held to judge how the next value starts.
            if len(self.held) - self.at > STEP // 4 or not self._read():
                return self.held[self.at : self.at + 1]

    def step(self, count: int = 1) -> None:
        self.line += self.held.count("\n", self.at, self.at + count)
        self.at += count

    def pass_over(self, mark: str, unless: str | None = None) -> None:
        if (found := self.peek()) == mark:
            self.step()
        elif found != unless:
            wanted = " or ".join(map(repr, filter(None, (mark, unless))))
            shown = repr(found) if found else "the end of the file"
            raise LostTrackError(self.line, f"{wanted} should come here, not {shown}")

    def value(self) -> Record:
        self.peek()
        while True:
            try:
                end = _DECODE(self.held, self.at)[1]
            except json.JSONDecodeError as error:
                is_open = error.pos > len(self.held) - 16 or error.msg.startswith("Unterminated")
                if is_open and len(self.held) - self.at > MAX_CHARACTERS:
                    return self._long_value()
                if is_open and self._read():
                    continue
                line = self.line + self.held.count("\n", self.at, error.pos)
                raise LostTrackError(line, f"this is not valid JSON ({error.msg})") from None
            except (RecursionError, ValueError) as error:
                raise LostTrackError(self.line, f"this JSON can't be read ({error})") from None
            if (size := end - self.at) > MAX_CHARACTERS:
                return self._long_value()
            record = Record(self.line, size, self.held[self.at : end], "json")
            self.step(size)
            self.is_first = False
            return record

    def _long_value(self) -> Record:
        def steps() -> Iterator[str]:
            while self.at < len(self.held) or self._read():
                self.step(len(step := self.held[self.at : self.at + STEP]))
                yield step

        line, scanner = self.line, JsonScanner(steps())
        try:
            record = scanner.record(line)
        except BadRecordError as error:
            raise LostTrackError(line, error) from None
        self.at, self.line = self.at - len(scanner.rest), self.line - scanner.rest.count("\n")
        self.is_first = False
        return record

    def _read(self) -> bool:
        """Reads more text, and returns whether there was any.

        A value is parsed again after each read. Doubling the text held keeps that to a few times.
        """
        held = len(self.held) - self.at
        if more := self._text.read(max(STEP, min(held, MAX_CHARACTERS - held))):
            self.held, self.at = self.held[self.at :] + more, 0
        return bool(more)
