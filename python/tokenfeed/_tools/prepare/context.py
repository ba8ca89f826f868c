"""Applies the columns around a prompt: its system prompt, history, tools and template variables."""

import contextlib
from typing import Any

from tokenfeed._tools.prepare import columns
from tokenfeed._tools.prepare.chat.messages import Message
from tokenfeed._tools.prepare.chat.template import Setting
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.records import BadRecordError, checked_text, to_json
from tokenfeed._tools.prepare.sample import Sample
from tokenfeed._tools.prepare.values import Values, as_messages

_RENDERERS_OWN = {"messages", "tools", "add_generation_prompt", "continue_final_message"}


def add_context(sample: Sample, values: Values, keys: Keys) -> None:
    """Puts the system prompt and the history first, and makes all parts messages if any is."""
    key = values.first_of(columns.SYSTEM)
    system = checked_text(key, values.left[key]) if key else ""
    system = system if system.strip() else ""
    history = _history(sample, values)
    sample.has_turns = bool(system or history)
    parts = (sample.prompt, *sample.replies)
    if not keys.chat and all(isinstance(part, str) for part in parts):
        sample.shape += ", joined as plain text"
        texts = (system, *(message.text for message in history))
        sample.prompt = "\n\n".join([*filter(None, texts), str(sample.prompt)])
    else:
        sample.shape += ", as a chat" * (sample.shape != "chat")
        prompt = as_messages(sample.prompt, "user")
        replies = [as_messages(reply, "assistant") for reply in sample.replies]
        if len(replies) == 1 and history:  # Its answers are trained on too.
            prompt, replies = [], [history + prompt + replies[0]]
        else:
            prompt = history + prompt
        if own := [m.text for m in (prompt + replies[0])[:1] if m.role == "system"]:
            key = key if system in ("", *own) else None  # The messages' own one holds.
        elif system:
            prompt = [Message("system", system), *prompt]
        sample.prompt, sample.replies = prompt, tuple(replies)
        sample.setting = _setting(values, keys)
    if key:
        values.take(key)


def _history(sample: Sample, values: Values) -> list[Message]:
    """The turns before a prompt that is a string: messages, or [question, answer] pairs."""
    if (key := values.first_of(columns.HISTORY)) is None or not isinstance(sample.prompt, str):
        return []
    if not isinstance(history := values.parsed_or_same(values.left[key]), list):
        return []
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    with contextlib.suppress(BadRecordError):  # Then it stays, to be refused as unapplied.
        messages = values.messages(key, history)
        values.take(key)
        return messages
    return []


def _setting(values: Values, keys: Keys) -> Setting:
    filled = (key for key in columns.TOOLS if columns.holds_a_value(values.left.get(key)))
    key = "tools" if "tools" in keys.ignored else next(filled, "tools")
    is_list = key == "tools" or isinstance(values.parsed_or_same(values.left[key]), list)
    tools = values.structure(key, list) if is_list else []
    variables: dict[str, Any] = {}
    for name in filter(values.left.__contains__, columns.VARIABLES):
        if columns.holds_a_value(value := values.take(name)):
            number = columns.number_in(value) if name == "enable_thinking" else None
            variables[name] = value if number is None else bool(number)
    given = values.structure("chat_template_kwargs", dict)
    variables |= {name: value for name, value in given.items() if value is not None}
    if reserved := _RENDERERS_OWN & variables.keys():
        raise BadRecordError(f"'chat_template_kwargs' may not set {min(reserved)!r}")
    return Setting(to_json(tools or None), to_json(variables)) if tools or variables else Setting()
