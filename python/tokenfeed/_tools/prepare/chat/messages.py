"""Turns messages, however a dataset spells them, into one form."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from tokenfeed._tools.prepare.records import BadRecordError, from_json, to_json

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    "system": "system",
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "train", "training", "loss")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "audio", "video")


@dataclass(frozen=True)
class Call:
    """The assistant's call of a tool."""

    name: str
    arguments: dict[str, Any]
    extras: dict[str, Any] = field(default_factory=dict)  # Such as "id", for the template.


@dataclass(frozen=True)
class Message:
    role: str
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    weight: float = 1.0
    extras: dict[str, Any] = field(default_factory=dict)  # Such as "name", for the template.
    is_data: bool = False  # Whether `text` is the JSON of a tool's result, such as {"sum": 3}.

    def says_the_same(self, other: "Message") -> bool:
        mine, theirs = ((m.role, m.text, m.reasoning, m.calls) for m in (self, other))
        return mine == theirs


def messages_in(key: str, value: Any) -> list[Message]:
    """The messages of the column `key`, which may also hold a single one."""
    if not isinstance(value, list | dict):
        raise BadRecordError(f"{key!r} is a {type(value).__name__}, not a list of messages")
    messages = []
    for number, given in enumerate([value] if isinstance(value, dict) else value, 1):
        try:
            messages += _with_results_apart(_message(given))
        except BadRecordError as error:
            raise BadRecordError(f"message {number} of {key!r} {error}") from None
    return messages


def _with_results_apart(turn: Message) -> list[Message]:
    """Gemma 4's form has the calls, their results and the answer all in one message."""
    rest = dict(turn.extras)
    if not isinstance(results := rest.pop("tool_responses", None), list) or not results:
        return [turn]
    if not all(isinstance(result, dict) and "response" in result for result in results):
        raise BadRecordError("has one of its 'tool_responses' without a 'response'")
    tools = [
        _message({"role": "tool", "name": r.get("name"), "content": r["response"]}) for r in results
    ]
    answer = [Message(turn.role, turn.text, weight=turn.weight)] * bool(turn.text)
    return [replace(turn, text="", extras=rest), *tools, *answer]


def _message(given: Any) -> Message:
    rest = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    is_sharegpt = "role" not in rest
    name = rest.pop("from" if is_sharegpt else "role", None)
    if not isinstance(name, str):
        raise BadRecordError(f"has no 'role' or 'from': {repr(given)[:60]}")
    # Some templates have roles of their own, such as "developer", so `role` may be anything.
    role = _ROLES.get(name.strip().lower(), None if is_sharegpt else name)
    if role is None:
        raise BadRecordError(f"is from {name!r}; rename that to system, human, gpt or tool")

    content = rest.pop("content" if "content" in rest else "value", None)
    calls = _calls(rest.pop("tool_calls", None) or rest.pop("function_call", None) or [])
    if role == "call" and content:
        role, calls, content = "assistant", calls + _calls(content), ""
    reasonings = {_string(key, rest.pop(key)) for key in REASONING_KEYS if key in rest} - {""}
    if len(reasonings) > 1:
        raise BadRecordError(f"has different reasoning under two of {REASONING_KEYS}; keep one")
    if content is None and not calls and "function_calls" not in rest:  # OLMo's calls, as text.
        raise BadRecordError("has no text as its 'content' or 'value'")
    is_data = (
        role in ("tool", "function") and not isinstance(content, str) and not _are_parts(content)
    )
    text, reasoning = (
        (to_json(content), "") if is_data else _content("" if content is None else content)
    )
    reasoning = "".join(reasonings) + reasoning
    if role != "assistant" and (calls or reasoning):
        raise BadRecordError(f"has tool calls or reasoning, but its role is {name!r}")
    weight = math.prod(_weight(key, rest.pop(key)) for key in _WEIGHT_KEYS if key in rest)
    return Message(role, text, reasoning, calls, weight, rest, is_data)


def _are_parts(content: Any) -> bool:
    parts = content if isinstance(content, list) else [content]
    kinds = (part.get("type") for part in parts if isinstance(part, dict))
    return any(kind in _TEXT_PARTS or kind in _MEDIA_PARTS for kind in kinds)


def _content(content: Any) -> tuple[str, str]:
    """The text and the reasoning in a string, or in a list of parts."""
    if isinstance(content, str):
        return content, ""
    parts = content if isinstance(content, list) else [content]
    text = reasoning = ""
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if isinstance(part, str):
            text += part
        elif kind in _TEXT_PARTS:
            text += _string("text", part.get("text", part.get("value")))
        elif kind in REASONING_KEYS:
            reasoning += _string(kind, part.get(kind, part.get("text", part.get("value"))))
        else:
            raise BadRecordError(f"has a part that is not text: {repr(part)[:60]}")
    return text, reasoning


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
    if not key and (others := function.keys() - {"id", "type", "index"}):
        raise BadRecordError(f"calls {name!r} with {min(others)!r}, but without 'arguments'")
    arguments = _decoded(f"arguments for {name!r}", function.pop(key, None) or {})
    if not isinstance(arguments, dict):
        raise BadRecordError(f"calls {name!r} with {repr(arguments)[:40]}, which is not an object")
    return Call(name, arguments, rest)


def _decoded(what: str, value: Any) -> Any:
    try:
        return from_json(value) if isinstance(value, str) else value
    except BadRecordError as error:
        raise BadRecordError(f"has {what} as a string, and {error}") from None


def _string(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise BadRecordError(f"has {repr(value)[:40]} as its {key!r}, which is not text")
    return value


def _weight(key: str, value: Any) -> float:
    if not (isinstance(value, int | float) and 0 <= value < 1e9):
        raise BadRecordError(
            f"has {repr(value)[:40]} as its {key!r}, which is not true, false or a weight from 0 up"
        )
    return float(value)
