"""Turns the entries of a chat, however a dataset spells them, into messages."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tokenfeed._tools.prepare import columns
from tokenfeed._tools.prepare.chat.messages import Call, Message
from tokenfeed._tools.prepare.columns import REASONING_KEYS
from tokenfeed._tools.prepare.records import BadRecordError, from_json, to_json

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    "system": "system",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_RESULT_PARTS = ("tool_result", "tool_response")
_MEDIA_PARTS = ("image", "image_url", "audio", "video")
_RESULT_IDS = ("tool_call_id", "tool_use_id", "call_id", "toolCallId", "tool_call_ids")
_CALL_KEYS = ("tool_calls", "function_call", "tool_call", "toolCalls")
_WEIGHT_KEYS = (*columns.FACTOR_KEYS, *columns.FLAG_KEYS, "masked")


def messages_in(key: str, value: Any, ignored: Collection[str]) -> list[list[Message]]:
    """For each entry of the column `key`, its message, and any tools' results that it holds.

    `ignored` are the keys that the user wants left out.
    """
    if not isinstance(value, list | dict):
        raise BadRecordError(f"{key!r} is a {type(value).__name__}, not a list of messages")
    entries = []
    for number, given in enumerate([value] if isinstance(value, dict) else value, 1):
        try:
            entries.append(_Entry(given, ignored).messages())
        except BadRecordError as error:
            raise BadRecordError(f"message {number} of {key!r} {error}") from None
    return entries


class _Entry:
    """Takes the keys out of one entry. Those that are left over become the message's extras."""

    def __init__(self, given: Any, ignored: Collection[str]) -> None:
        self._given, self._ignored = given, ignored
        self._rest = self._present(given)
        if isinstance(given, dict):  # A turn that is turned off stays so, whatever is ignored.
            self._rest |= {key: given[key] for key in _WEIGHT_KEYS if given.get(key) is not None}
        self._text = self._reasoning = ""
        self._reasoning_name = "think"
        self._is_preamble = False
        self._calls: tuple[Call, ...] = ()
        self._results: list[Message] = []

    def messages(self) -> list[Message]:
        rest = self._rest
        name, role = self._role()
        content = rest.pop("content" if "content" in rest else "value", None)
        self._calls = _calls(next(filter(None, [rest.pop(key, None) for key in _CALL_KEYS]), []))
        if role == "assistant" and rest.get("recipient", "all") not in ("all", "user"):
            self._add_harmony_call(content)
            content = ""
        if role == "call":
            role, self._calls, content = "assistant", self._calls + _calls(content or []), ""
        self._take_reasoning()
        if content is None and not (self._calls or self._reasoning or "function_calls" in rest):
            raise BadRecordError("has no text as its 'content' or 'value'")
        is_result = role in ("tool", "function")
        is_data = is_result and not isinstance(content, str) and not _are_parts(content)
        self._add_content(to_json(content) if is_data else "" if content is None else content)
        if is_result and (key := next(filter(rest.__contains__, _RESULT_IDS), None)):
            id = rest.pop(key)
            rest["tool_call_id"] = id[0] if isinstance(id, list) and len(id) == 1 else id
        if is_result and "tool_name" in rest:  # Ollama's.
            rest.setdefault("name", rest.pop("tool_name"))
        if role == "assistant":
            self._take_channel()
        elif self._calls or self._reasoning:
            raise BadRecordError(f"has tool calls or reasoning, but its role is {name!r}")
        weight = self._weight(role)
        columns.refuse_unapplied({key: rest[key] for key in rest if key != "tools"})
        message = Message(
            role,
            self._text,
            self._reasoning,
            self._calls,
            weight,
            rest,
            is_data,
            self._reasoning_name,
            self._is_preamble,
        )
        if "think" in self._ignored and (message.reasoning or message.thought_and_answer[0]):
            message = replace(message, text=message.thought_and_answer[1].lstrip(), reasoning="")
        if not self._results:
            return _with_results_apart(message)
        if role == "assistant":
            raise BadRecordError(
                "has a tool's result among its parts; give that a message of its own"
            )
        return self._results + [message] * bool(message.text.strip())

    def _present(self, given: Any) -> dict[str, Any]:
        items = given.items() if isinstance(given, dict) else ()
        return {k: v for k, v in items if v is not None and k not in self._ignored}

    def _role(self) -> tuple[str, str]:
        """As the entry spells it, and as we do."""
        rest = self._rest
        if isinstance(author := rest.get("author"), dict) and "role" not in rest:
            rest |= self._present(rest.pop("author")) if "role" in author else {}
        is_sharegpt = "role" not in rest
        name = rest.pop("from" if is_sharegpt else "role", None)
        if not isinstance(name, str):
            raise BadRecordError(f"has no 'role' or 'from': {repr(self._given)[:60]}")
        # Some templates have roles of their own, such as "developer", so `role` may be anything.
        role = _ROLES.get(name.strip().lower(), None if is_sharegpt else name)
        if role is None:
            raise BadRecordError(f"is from {name!r}; rename that to system, human, gpt or tool")
        return name, role

    def _take_reasoning(self) -> None:
        given = {k: _string(k, self._rest.pop(k)) for k in REASONING_KEYS if k in self._rest}
        if len(set(given.values()) - {""}) > 1:
            raise BadRecordError(f"has different reasoning under two of {REASONING_KEYS}; keep one")
        if names := [key for key, text in given.items() if text]:
            self._reasoning, self._reasoning_name = given[names[0]], " --ignore ".join(names)

    def _take_channel(self) -> None:
        """In harmony, a message is all reasoning, or all answer."""
        for key in ("channel", "type"):
            kind = self._rest.get(key)
            if kind == "analysis" or kind in REASONING_KEYS:
                self._add_reasoning(self._rest.pop(key), self._text)
                self._text = ""
            elif kind in ("final", "commentary"):
                self._is_preamble = self._rest.pop(key) == "commentary" and not self._calls

    def _add_harmony_call(self, content: Any) -> None:
        name = _string("recipient", self._rest.pop("recipient")).removeprefix("functions.")
        self._rest.pop("content_type", None)
        self._add_content(content or "")
        self._calls += (_call({"name": name, "arguments": self._text}),)
        self._text = ""

    def _add_reasoning(self, name: str, text: str) -> None:
        if name not in self._ignored and text:
            self._reasoning, self._reasoning_name = self._reasoning + text, name

    def _add_content(self, content: Any) -> None:
        if type(content) in (int, float):
            content = str(content)
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, str):
                self._text += part
                continue
            rest = self._present(part)
            kind = rest.pop("type", "text") if isinstance(part, dict) else None
            if kind in _TEXT_PARTS:
                self._text += _string("text", rest.pop("text", None) or rest.pop("value", ""))
            elif kind in REASONING_KEYS:
                text = rest.pop(kind, None) or rest.pop("text", None) or rest.pop("value", "")
                self._add_reasoning(kind, _string(kind, text))
            elif kind in _CALL_PARTS:
                self._calls += _calls(rest.get("value") or rest.get(kind) or rest)
                continue
            elif kind in _RESULT_PARTS:
                result = {"content": rest.pop("value", ""), **rest, "role": "tool"}
                self._results += _Entry(result, self._ignored).messages()
                continue
            else:
                raise BadRecordError(f"has a part that is not text: {repr(part)[:60]}")
            if kind in _TEXT_PARTS and part.get("text", part.get("value")) is None:
                raise BadRecordError(f"has a part without 'text': {repr(part)[:60]}")
            columns.refuse_unapplied(rest)

    def _weight(self, role: str) -> float:
        rest = self._rest
        given = {key: rest.pop(key) for key in _WEIGHT_KEYS if key in rest}
        if role != "assistant":
            given = {key: value for key, value in given.items() if key not in self._ignored}
        weights = {key: checked_weight(key, value) for key, value in given.items()}
        if "masked" in weights:  # torchtune's.
            weights["masked"] = float(not weights["masked"])
        for key, weight in weights.items() if role != "assistant" else ():
            if weight and not (weight == 1 and key in (*columns.FACTOR_KEYS, "masked")):
                raise BadRecordError(
                    f"asks for loss by its {key!r}, but only the assistant's turns can have any. "
                    f"To train on those alone, pass --ignore {key}"
                )
        if role == "assistant" and columns.number_in(rest.get("label")) == 0:
            raise BadRecordError(
                "has a 'label' of false or 0, which may turn its loss off. If it does, rename it "
                "to 'train'; otherwise pass --ignore label"
            )
        return math.prod(weights.values())


def _with_results_apart(turn: Message) -> list[Message]:
    """Gemma 4's form has the calls, their results and the answer all in one message."""
    rest = dict(turn.extras)
    if not isinstance(results := rest.pop("tool_responses", None), list) or not results:
        return [turn]
    if not all(isinstance(result, dict) and "response" in result for result in results):
        raise BadRecordError("has one of its 'tool_responses' without a 'response'")
    tools = [
        message
        for r in results
        for message in _Entry(
            {"role": "tool", "name": r.get("name"), "content": r["response"]}, ()
        ).messages()
    ]
    answer = [Message(turn.role, turn.text, weight=turn.weight)] * bool(turn.text)
    return [replace(turn, text="", extras=rest), *tools, *answer]


def _are_parts(content: Any) -> bool:
    parts = content if isinstance(content, list) else [content]
    kinds = (part.get("type") for part in parts if isinstance(part, dict))
    return any(kind in _TEXT_PARTS or kind in _MEDIA_PARTS for kind in kinds)


def _calls(value: Any) -> tuple[Call, ...]:
    value = _decoded("tool calls", value)
    return tuple(map(_call, value if isinstance(value, list) else [value]))


def _call(given: Any) -> Call:
    rest = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    function = dict(inner) if isinstance(inner := rest.pop("function", None), dict) else rest
    name = function.pop("name", None)
    if not (isinstance(name, str) and name.strip()):
        raise BadRecordError(f"has a tool call without a 'name': {repr(given)[:60]}")
    key = next((key for key in ("arguments", "parameters", "args", "input") if key in function), "")
    if not key and (others := function.keys() - {"id", "call_id", "type", "index"}):
        raise BadRecordError(f"calls {name!r} with {min(others)!r}, but without 'arguments'")
    arguments = _decoded(f"arguments for {name!r}", function.pop(key, None) or {})
    if not isinstance(arguments, dict):
        raise BadRecordError(f"calls {name!r} with {repr(arguments)[:40]}, which is not an object")
    if "call_id" in rest:
        rest["id"] = rest.pop("call_id")
    return Call(name, arguments, rest)


def _decoded(what: str, value: Any) -> Any:
    try:
        return from_json(value)[0] if isinstance(value, str) else value
    except BadRecordError as error:
        raise BadRecordError(f"has {what} as a string, and {error}") from None


def _string(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise BadRecordError(f"has {repr(value)[:40]} as its {key!r}, which is not text")
    return value


def checked_weight(key: str, value: Any) -> float:
    if not (isinstance(value, int | float) and 0 <= value < 1e9):
        raise BadRecordError(
            f"has {repr(value)[:40]} as its {key!r}, which is not true, false or a weight from 0 up"
        )
    return float(value)
