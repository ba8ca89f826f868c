"""Turns records into documents."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenfeed._formats.documents import Documents, Tokens, Weights, pair_entry
from tokenfeed._tools.prepare.chat import Chat, Messages, checked_messages
from tokenfeed._tools.prepare.records import MAX_CHARACTERS, BadRecordError, Keys, Record, too_long
from tokenfeed._tools.tokenizers import Flags, Spans, Tokenizer


class Example(NamedTuple):
    tokens: Tokens
    weights: Weights | None = None
    pair: tuple[Any, ...] | None = None


@dataclass
class Encoded:
    """The result of encoding a list of records. Each record is known by its index in that list."""

    documents: Documents
    origins: list[int]  # For each document, the record that it came from.
    empty: list[int] = field(default_factory=list)
    bad: dict[int, str] = field(default_factory=dict)


def kind_and_values(record: Record, keys: Keys) -> tuple[str, dict[str, Any]]:
    value = record.value
    if isinstance(value, BadRecordError):
        raise value
    if record.is_json:
        value = _parsed(value)
    if isinstance(value, str):
        return "text", {keys.text or "text": value}
    if not isinstance(value, dict):
        raise BadRecordError(f"a record is an object or a string, not {repr(value)[:40]}")
    present = {key: part for key, part in value.items() if part is not None}
    if (kind := keys.kind_for(present)) is None:
        if (kind := keys.kind_for(value)) is None:
            raise keys.misfit(value)
        raise BadRecordError(f"{min(set(keys.kinds[kind]) - set(present))!r} is null")
    return kind, present


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadRecordError(f"this is not valid JSON ({cause})") from None
    except (RecursionError, ValueError) as error:
        raise BadRecordError(f"this JSON can't be read ({error})") from None


def _checked_text(key: str, value: Any) -> str:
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


class Encoder:
    def __init__(self, tokenizer: Tokenizer, keys: Keys, dtype: str, *, pairs: bool) -> None:
        self._tokenizer, self._keys, self._dtype, self._pairs = tokenizer, keys, dtype, pairs
        self._head = np.array(tokenizer.head, dtype)
        self._tail = np.array(tokenizer.tail, dtype)

    def __call__(self, records: Sequence[Record]) -> Encoded:
        examples: dict[int, Example] = {}
        empty, bad = [], {}
        for i, record in enumerate(records):
            try:
                if (example := self._example(*kind_and_values(record, self._keys))) is None:
                    empty.append(i)
                else:
                    examples[i] = example
            except BadRecordError as error:
                bad[i] = str(error)
        tokens, weights, pairs = zip(*examples.values(), strict=True) if examples else ((), (), ())
        documents = Documents.of(tokens, weights, pairs if self._pairs else ())
        return Encoded(documents, list(examples), empty, bad)

    def _example(self, kind: str, values: dict[str, Any]) -> Example | None:
        if (kind == "pair") != self._pairs:
            raise BadRecordError(
                "the first record is a preference pair and this one is not, or the other way round"
            )
        if kind == "text":
            return self._text(key := self._keys.text or "text", values[key])
        if kind == "pair":
            return self._pair(values)
        if kind == "chat":
            ids, marked = self._reply([], _content(values, "messages", is_chat=True), values)
        else:
            prompt, completion = (_content(values, key) for key in self._keys.kinds[kind])
            if isinstance(completion, list) and _repeats(completion, prompt):
                last = _as_messages(prompt, "user")[-1]
                cut = completion.index(last) + 1 if last in completion else 0
                prompt, completion = completion[:cut], completion[cut:]
            ids, marked = self._reply(prompt, completion, values)
        return Example(ids, marked.astype(np.float32))

    def _text(self, key: str, value: Any) -> Example | None:
        try:
            [ids] = self._tokenizer.encode([_checked_text(key, value)])
        except ValueError as error:
            raise BadRecordError(error) from None
        if not len(ids):
            return None
        parts = (self._head, ids, self._tail)
        return Example(np.concatenate(parts, dtype=self._dtype, casting="unsafe"))

    def _pair(self, values: dict[str, Any]) -> Example:
        key = self._keys.prompt or "prompt"
        replies = [_content(values, side) for side in ("chosen", "rejected")]
        prompt = _content(values, key) if key in values else None
        # Many datasets repeat the prompt at the start of both lists.
        if shared := _shared_start(*replies):
            before = (
                [] if prompt is None or _repeats(shared, prompt) else _as_messages(prompt, "user")
            )
            prompt, replies = before + shared, [reply[len(shared) :] for reply in replies]
        if prompt is None:
            raise BadRecordError(f"the pair has no {key!r}; name its key with --prompt-key")
        sides = [self._reply(prompt, reply, values) for reply in replies]
        # A token may span the end of the prompt and the start of one reply, but not of the other.
        # Both sides must have the same prompt length, so take the shorter.
        prompt_length = min(int(marked.argmax()) for _, marked in sides)
        entry = pair_entry(len(sides[0][0]), len(sides[1][0]), prompt_length)
        # `prompt_length` already keeps loss off the prompt, so it needs no weights of zero. Only a
        # user's turn within a reply does.
        for _, marked in sides:
            marked[: marked.argmax()] = True
        ids, marked = (np.concatenate(both) for both in zip(*sides, strict=True))
        return Example(ids, None if marked.all() else marked.astype(np.float32), entry)

    def _reply(
        self, prompt: str | Messages, reply: str | Messages, values: dict[str, Any]
    ) -> tuple[Tokens, Flags]:
        """The ids of the prompt followed by the reply, and which of them have loss."""
        if isinstance(prompt, str) and isinstance(reply, str):
            text = prompt + reply
            ids, marked = self._encode(text, [(len(prompt), len(text))])
            has_tail = len(self._tail) and marked[-1:].any() and ids[-1] == self._tail[-1]
            tail = self._tail[:0] if has_tail else self._tail
            ids = np.concatenate((self._head, ids, tail))
            marked = np.concatenate(
                (np.zeros(len(self._head), bool), marked, np.ones(len(tail), bool))
            )
        else:
            before, after = _as_messages(prompt, "user"), _as_messages(reply, "assistant")
            tools = values.get("tools")
            tools = _parsed(tools) if tools and isinstance(tools, str) else tools
            chat = Chat(self._tokenizer, before + after, tools)
            ids, marked = self._encode(chat.text, chat.assistant_spans(len(before)))
        if not marked.any():
            raise BadRecordError("none of its tokens would have loss")
        return ids, marked

    def _encode(self, text: str, spans: Spans) -> tuple[Tokens, Flags]:
        try:
            ids, marked = self._tokenizer.encode_marking(_checked_text("", text), spans)
        except ValueError as error:
            raise BadRecordError(error) from None
        return ids.astype(self._dtype), marked


def _content(values: dict[str, Any], key: str, *, is_chat: bool = False) -> str | Messages:
    value = values[key]
    if is_chat and isinstance(value, str):  # A CSV file holds the messages as JSON text.
        value = _parsed(value)
    if is_chat or isinstance(value, list):
        return checked_messages(key, value)
    return _checked_text(key, value)


def _as_messages(value: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _repeats(messages: Messages, prompt: str | Messages) -> bool:
    """Whether `messages` already begin with the prompt.

    The sign of that is a system or user message at their start, where a reply alone has none.
    """
    return (
        bool(prompt and messages)
        and messages[0]["role"] in ("system", "user")
        and (isinstance(prompt, str) or prompt[-1] in messages)
    )


def _shared_start(chosen: str | Messages, rejected: str | Messages) -> Messages:
    if isinstance(chosen, str) or isinstance(rejected, str):
        return []
    count = 0
    while count + 1 < min(len(chosen), len(rejected)) and chosen[count] == rejected[count]:
        count += 1
    return chosen[:count]
