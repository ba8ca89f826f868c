"""Turns a record of any shape into one form: a text, or a prompt with its replies."""

import contextlib
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tokenfeed._tools.prepare import keys as names
from tokenfeed._tools.prepare.chat.messages import Message, messages_in
from tokenfeed._tools.prepare.chat.template import Setting
from tokenfeed._tools.prepare.keys import Keys, Shape
from tokenfeed._tools.prepare.records import (
    MAX_CHARACTERS,
    BadRecordError,
    Record,
    ShapeError,
    from_json,
    to_json,
    too_long,
)

Content: TypeAlias = str | list[Message]

# Anthropic's preference sets write a whole chat as one string, with these before the turns.
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_ASSISTANT = "\n\nAssistant:"
# The start of a list of messages, written as JSON or by Python.
_LISTED = re.compile(
    r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:(?=.*["'](?:role|content)["']\s*:)"""
    r"""|\s*\[\s*\{\s*["']from["']\s*:\s*["'](?:system|human|gpt)["']""",
    re.DOTALL,
)
_RENDERERS_OWN = {"messages", "tools", "add_generation_prompt", "continue_final_message"}


@dataclass
class Sample:
    """A record in its one form.

    A text has no `replies`, a pair has two, and any other record one. The prompt and the replies
    are either all strings, to be joined, or all lists of messages.
    """

    shape: str  # In the summary's words.
    prompt: Content
    replies: tuple[Content, ...] = ()
    id: str | None = None
    setting: Setting = field(default_factory=Setting)
    logps: tuple[float, float] | None = None
    has_system: bool = False
    unused: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # Keys of summary.DOUBTS.

    @property
    def storage(self) -> str:
        """How it is stored, which must be the same for all of a dataset."""
        if len(self.replies) < 2:
            return "no preference pair"
        return "a preference pair" + " with reference log-probabilities" * bool(self.logps)


def sample_of(record: Record, keys: Keys) -> Sample:
    value = record.value
    if isinstance(value, BadRecordError):
        raise value
    if record.form == "fasta":
        return Sample("FASTA entry", checked_text("sequence", value[1]), id=value[0])
    if record.form == "json":
        value = from_json(value)
    if isinstance(value, str) and not keys.id:
        return Sample("text", checked_text("text", value))
    if not isinstance(value, dict):
        wanted = "an object" if keys.id else "an object or a string"
        raise ShapeError(f"a record is {wanted}, not {repr(value)[:40]}")
    return _Reader(value, keys, has_only_strings=record.form == "cells").sample()


def checked_text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise BadRecordError(f"{key!r} is {repr(value)[:40]}, not text")
    if len(value) > MAX_CHARACTERS:
        raise too_long()
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        near = ascii(value[max(error.start - 20, 0) : error.end])
        raise BadRecordError(f"the text is not valid Unicode at {near}; save it as UTF-8") from None
    return value


class _Reader:
    """Takes the values out of one record, so that those left over are known to be unused."""

    def __init__(self, values: dict[str, Any], keys: Keys, *, has_only_strings: bool) -> None:
        self._keys, self._all, self._has_only_strings = keys, values, has_only_strings
        # pandas gives NaN, which is not equal to itself, for a missing value.
        self._left = {key: v for key, v in values.items() if v is not None and v == v}
        self._doubts: list[str] = []

    def sample(self) -> Sample:
        if (shape := self._keys.shape_for(self._left)) is None:
            if (shape := self._keys.shape_for(self._all)) is None:
                raise self._keys.misfit(self._all)
            raise BadRecordError(f"{min(set(shape.keys) - set(self._left))!r} is null")
        id = self._id()
        if shape.kind == "text":
            sample = Sample("text", checked_text(shape.keys[0], self._take(shape.keys[0])))
        else:
            self._refuse_undesirable()
            sample = self._pair(shape) if shape.kind == "pair" else self._answered(shape)
            self._settle_form(sample)
        sample.shape += f" ({', '.join(shape.keys)})"
        sample.id, sample.unused, sample.doubts = id, tuple(self._left), tuple(self._doubts)
        return sample

    def _take(self, key: str) -> Any:
        self._left.pop(key, None)
        return self._all[key]

    def _first_of(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if key in self._left), None)

    def _id(self) -> str | None:
        if (key := self._keys.id) is None:
            return None
        if key not in self._all:
            found = ", ".join(repr(name)[:40] for name in list(self._all)[:30])
            raise ShapeError(f"it has no {key!r}, which --id-key names, only {found}")
        if not isinstance(id := self._all[key], str | int | None):
            raise BadRecordError(f"{key!r} is {repr(id)[:40]}, not a string or a whole number")
        if not any(key in shape.keys for shape in self._keys.shapes):
            self._take(key)
        return None if id is None else str(id)

    def _content(self, key: str) -> Content:
        value = self._take(key)
        if isinstance(value, str) and _LISTED.match(value):
            if self._has_only_strings and value.lstrip("[{ \t\n").startswith('"'):
                value = from_json(value)
            else:
                self._doubts.append("listed")
        if isinstance(value, list) or (isinstance(value, dict) and {"role", "from"} & value.keys()):
            return messages_in(key, value)
        return checked_text(key, value)

    def _prompt(self, key: str) -> Content:
        prompt = self._content(key)
        if key == "instruction" and isinstance(prompt, str):
            texts = (checked_text(k, self._take(k)) for k in names.INPUT if k in self._left)
            return "\n\n".join([prompt, *filter(str.strip, texts)])
        return prompt

    def _joined(self, prompt: Content, start: list[Message]) -> list[Message]:
        """The prompt, and then the messages at the `start` of a reply, which may repeat it."""
        users = [message.text.strip() for message in start if message.role == "user"]
        if not prompt or not start or start[0].role not in ("system", "user"):
            return _as_messages(prompt, "user") + start if prompt or not start else start
        if isinstance(prompt, list):
            if any(map(prompt[-1].says_the_same, start)):
                prompt = [m for m in prompt if not any(map(m.says_the_same, start))]
            return prompt + start
        if not users:
            return [start[0], Message("user", prompt), *start[1:]]
        if not any(text in prompt or prompt.strip() in text for text in users):
            self._doubts.append("prompt")
        return start

    def _refuse_undesirable(self) -> None:
        for key in names.KTO_LABELS:
            if (label := str(self._left.get(key)).strip().lower()) == "false":
                raise BadRecordError(
                    f"this is KTO data, and its {key!r} is false, so its answer must not be "
                    "trained on. Keep only the records where that is true; or if the column means "
                    "something else, rename it"
                )
            if label == "true":
                self._take(key)

    def _answered(self, shape: Shape) -> Sample:
        if shape.kind == "chat":
            value = self._take(key := shape.keys[0])
            value = from_json(value) if isinstance(value, str) else value
            return Sample("chat", [], (messages_in(key, value),))
        prompt, reply = self._prompt(shape.keys[0]), self._content(shape.keys[1])
        if isinstance(reply, list):
            # Turns that repeat the prompt have no loss, though the assistant's may be among them.
            last = _as_messages(prompt, "user")[-1:]
            is_repeat = bool(last and reply) and reply[0].role in ("system", "user")
            repeats = (i + 1 for i, m in enumerate(reply) if is_repeat and m.says_the_same(last[0]))
            cut = next(repeats, 0) or next(
                (i for i, m in enumerate(reply) if m.role == "assistant"), 0
            )
            prompt, reply = self._joined(prompt, reply[:cut]), reply[cut:]
        return Sample("prompt and completion", prompt, (reply,))

    def _pair(self, shape: Shape) -> Sample:
        chosen, rejected = map(self._content, shape.keys[-2:])
        logps = self._logps()
        key = self._first_of(shape.keys[:-2] or ["prompt"])
        if key is None and not _shared_start(chosen, rejected):
            key = self._first_of(names.OTHER_PROMPTS)
        prompt = None if key is None else self._prompt(key)
        if prompt is None and self._keys.chat:
            chosen, rejected = _transcript(chosen), _transcript(rejected)

        # Many datasets repeat the prompt at the start of both sides.
        if shared := _shared_start(chosen, rejected):
            prompt = self._joined(prompt or [], shared)
            chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
        elif prompt is None:
            prompt = self._shared_text(chosen, rejected)
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        elif self._keys.chat and isinstance(prompt, str) and prompt.endswith(_ASSISTANT):
            prompt = _transcript(prompt.removesuffix(_ASSISTANT))
            chosen, rejected = (
                r.removeprefix(" ") if isinstance(r, str) else r for r in (chosen, rejected)
            )
        elif isinstance(prompt, str) and len(prompt) > 8:
            is_twice = all(isinstance(r, str) and r.startswith(prompt) for r in (chosen, rejected))
            self._doubts += ["repeated"] * is_twice
        return Sample("preference pair", prompt, (chosen, rejected), logps=logps)

    def _shared_text(self, chosen: Content, rejected: Content) -> str:
        """The prompt of two strings that each start with it."""
        if isinstance(chosen, str) and isinstance(rejected, str) and not self._keys.chat:
            shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
            if _ASSISTANT in shared:
                return "".join(shared.rpartition(_ASSISTANT)[:2])
            # Two answers may happen to start alike, while their prompt is in another column.
            texts = [key for key, value in self._left.items() if isinstance(value, str | list)]
            words = re.match(r".*\S(?=\s)", shared, re.DOTALL)
            if words and set(texts) <= set(names.SYSTEM):
                return words[0]
        others = ", ".join(repr(key)[:40] for key in list(self._left)[:30]) or "none"
        raise ShapeError(
            f"the pair has no 'prompt' (its other keys: {others}); name that with --prompt-key"
        )

    def _logps(self) -> tuple[float, float] | None:
        for both in names.LOGPS:
            if self._first_of(both):
                with contextlib.suppress(KeyError, OverflowError, TypeError, ValueError):
                    chosen, rejected = (float(self._take(key)) for key in both)
                    if math.isfinite(chosen + rejected):
                        return chosen, rejected
                raise BadRecordError(f"{both[0]!r} and {both[1]!r} must both be finite numbers")
        return None

    def _settle_form(self, sample: Sample) -> None:
        """Makes all parts messages if any is, and puts the system prompt first."""
        key = self._first_of(names.SYSTEM)
        system = checked_text(key, self._left[key]) if key else ""
        sample.has_system = bool(system.strip())
        parts = (sample.prompt, *sample.replies)
        if not self._keys.chat and all(isinstance(part, str) for part in parts):
            sample.shape += ", joined as plain text"
            if sample.has_system:
                sample.prompt = f"{system}\n\n{sample.prompt}"
        else:
            sample.shape += ", as a chat" * (sample.shape != "chat")
            prompt = _as_messages(sample.prompt, "user")
            replies = [_as_messages(reply, "assistant") for reply in sample.replies]
            if own := [m.text for m in (prompt + replies[0])[:1] if m.role == "system"]:
                key = key if system in ("", *own) else None  # The messages' own one holds.
            elif sample.has_system:
                prompt = [Message("system", system), *prompt]
            sample.prompt, sample.replies, sample.setting = prompt, tuple(replies), self._setting()
        if key:
            self._take(key)

    def _setting(self) -> Setting:
        tools = self._structure("tools", list)
        variables = self._structure("chat_template_kwargs", dict)
        variables = {name: value for name, value in variables.items() if value is not None}
        if reserved := _RENDERERS_OWN & variables.keys():
            raise BadRecordError(f"'chat_template_kwargs' may not set {min(reserved)!r}")
        return (
            Setting(to_json(tools or None), to_json(variables)) if tools or variables else Setting()
        )

    def _structure(self, key: str, kind: type) -> Any:
        """The list or dict of an optional column, which may hold it as JSON."""
        value = self._take(key) if key in self._left else None
        with contextlib.suppress(BadRecordError):
            value = from_json(value) if value and isinstance(value, str) else value
        if value and not isinstance(value, kind):
            raise BadRecordError(f"{key!r} is {repr(value)[:40]}, not a {kind.__name__}")
        return value or kind()


def _as_messages(value: Content, role: str) -> list[Message]:
    return [Message(role, value)] if isinstance(value, str) else value


def _transcript(text: Content) -> Content:
    """The messages of a string such as "\\n\\nHuman: Hi\\n\\nAssistant: Yes", if it is one."""
    if isinstance(text, list) or not _SPEAKER.match(text):
        return text
    pieces = _SPEAKER.split(text)
    turns = zip(pieces[1::2], pieces[2::2], strict=True)
    return [Message("user" if who == "Human" else "assistant", said) for who, said in turns]


def _shared_start(chosen: Content, rejected: Content) -> list[Message]:
    if isinstance(chosen, str) or isinstance(rejected, str):
        return []
    count = 0
    while count + 1 < min(len(chosen), len(rejected)) and chosen[count] == rejected[count]:
        count += 1
    return chosen[:count]
