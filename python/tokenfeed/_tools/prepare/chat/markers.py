"""Finds where a template puts each part of a chat, by rendering a copy that has markers in it.

Writing « and » for the markers, "<think>Hm.</think> Yes." becomes "<think>«Hm.»</think> «Yes.»".
White space and the tags that a template looks for stay outside them, so that it treats the copy
as it treats the chat.
"""

import re
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from tokenfeed._tools.prepare.chat.messages import Call, Message

# Markers are plain letters and digits, as templates may escape anything else. Part n lies between
# markers 2n and 2n + 1.
_MARKER = re.compile(r"zQ7x(\d+)x7Qz")

Kind = Literal["text", "reasoning", "call"]


class Part(NamedTuple):
    """A string of a chat: some text, some reasoning, or a call's name or argument."""

    message: int
    kind: Kind
    text: str


class Found(NamedTuple):
    """Part `number` is at start:stop in a rendered text."""

    start: int
    stop: int
    number: int


def marked(number: int, text: str = "") -> str:
    return f"zQ7x{2 * number}x7Qz{text}zQ7x{2 * number + 1}x7Qz"


def before_first_marker(text: str) -> str:
    return text.partition("zQ7x")[0]


def after_last_marker(text: str) -> str:
    return text.rpartition("x7Qz")[2]


def unmarked(text: str) -> tuple[str, list[Found]]:
    """The rendered text without its markers, and each place where a part stands whole in it."""
    pieces = _MARKER.split(text)
    found, at, previous = [], 0, -1
    for piece, marker in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
        if marker % 2 and marker == previous + 1:
            found.append(Found(at, at + len(piece), marker // 2))
        at, previous = at + len(piece), marker
    return "".join(pieces[::2]), found


class Marked:
    """The copy of `messages`, and a list of its parts. `tags` must have one group."""

    def __init__(self, messages: list[Message], tags: re.Pattern[str]) -> None:
        self.parts: list[Part] = []
        self._tags = tags
        self.messages = [self._message(i, message) for i, message in enumerate(messages)]

    def _message(self, i: int, message: Message) -> Message:
        first = len(self.parts)
        thought, answer = message.thought_and_answer
        reasoning = self._text(i, "reasoning", message.reasoning)
        text = self._text(i, "reasoning", thought) + self._text(i, "text", answer)
        calls = tuple(self._call(i, call) for call in message.calls)
        if len(self.parts) == first and message.role != "system":
            text += self._part(i, "text", "")  # Even an empty turn has to be found.
        return replace(message, text=text, reasoning=reasoning, calls=calls)

    def _call(self, i: int, call: Call) -> Call:
        def inside(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: inside(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(inside, value))
            return self._text(i, "call", value) if isinstance(value, str) else value

        return replace(call, name=inside(call.name), arguments=inside(call.arguments))

    def _text(self, i: int, kind: Kind, text: str) -> str:
        pieces = self._tags.split(text) if text else []
        for at in range(0, len(pieces), 2):
            if core := pieces[at].strip():
                pieces[at] = pieces[at].replace(core, self._part(i, kind, core), 1)
        return "".join(pieces)

    def _part(self, i: int, kind: Kind, text: str) -> str:
        self.parts.append(Part(i, kind, text))
        return marked(len(self.parts) - 1, text)
