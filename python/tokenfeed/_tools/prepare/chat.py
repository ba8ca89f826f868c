"""Renders a chat with the tokenizer's template, and finds the assistant's turns in the text."""

import re
from typing import Any, TypeAlias

from tokenfeed._base import ConfigError
from tokenfeed._tools.prepare.records import BadRecordError
from tokenfeed._tools.tokenizers import Spans, Tokenizer

Messages: TypeAlias = list[dict[str, Any]]

# Replaces a message's content, to find where the template puts it. It is a private-use character,
# so that no real message starts or ends with it.
_STAND_IN = "\U000f0000"


def checked_messages(key: str, value: Any) -> Messages:
    if not isinstance(value, list):
        raise BadRecordError(f"{key!r} is a {type(value).__name__}, not a list of messages")
    for message in value:
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise BadRecordError(f"{key!r} holds {repr(message)[:60]}, which has no 'role'")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise BadRecordError(f"a message of {key!r} has no text as its 'content'")
    # In Parquet and Arrow, each message has the keys of all the others, set to None. Drop those.
    return [{name: part for name, part in m.items() if part is not None} for m in value]


def _shared_length(one: str, other: str) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))


class Chat:
    def __init__(self, tokenizer: Tokenizer, messages: Messages, tools: Any = None) -> None:
        if tokenizer.chat is None:
            raise ConfigError(
                f"the records hold messages, but the tokenizer {tokenizer.name!r} has no chat "
                "template. Use one that has, or save it to a folder and add a chat_template.jinja."
            )
        self._tokenizer, self._messages, self._tools = tokenizer.chat, messages, tools or None
        self.text = self._render(messages)

    def assistant_spans(self, first: int = 0) -> Spans:
        """Where the assistant's turns are in `text`, for the messages from `first` on.

        A span starts after the turn's header, and includes the mark that ends the turn.
        """
        turns = [i for i, message in enumerate(self._messages) if message["role"] == "assistant"]
        if not turns or turns[-1] < first:
            roles = ", ".join(sorted({repr(m["role"]) for m in self._messages[first:]}))
            raise BadRecordError(f"no message has the role 'assistant', only {roles or 'none'}")
        turns = [i for i in turns if i >= first and self._messages[i].get("weight") != 0]
        if (marked := self._marked_spans()) is None:
            return list(map(self._span_of, turns))
        if len(turns) == sum(message["role"] == "assistant" for message in self._messages):
            return marked
        own = list(map(self._span_of, turns))
        return [(a, b) for a, b in marked if any(a < stop and start < b for start, stop in own)]

    def _render(self, messages: Messages, *, prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=self._tools, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # A template may raise anything.
            raise BadRecordError(f"the chat template refuses it ({str(error)[:200]})") from None
        return text

    def _marked_spans(self) -> Spans | None:
        """The spans that the template itself marks with {% generation %}, or None."""
        template = self._tokenizer.get_chat_template(tools=self._tools)
        if not re.search(r"\{%-?\s*generation\s*-?%\}", template):
            return None
        from transformers.utils.chat_template_utils import render_jinja_template

        render: Any = render_jinja_template
        texts, spans = render(
            [self._messages],
            tools=self._tools,
            chat_template=template,
            return_assistant_tokens_mask=True,
            **self._tokenizer.special_tokens_map,
        )
        return list(spans[0]) if texts == [self.text] else None

    def _span_of(self, i: int) -> tuple[int, int]:
        """Where message `i` is in `text`, found by rendering the chat up to it and through it."""
        before = self._render(self._messages[:i], prompt=True) if i else None
        through = (
            self._render(self._messages[: i + 1]) if i + 1 < len(self._messages) else self.text
        )
        # Without a generation prompt, a template would leave the turn's header in the span.
        has_start = before and self.text.startswith(before)
        has_start = has_start and before != self._render(self._messages[:i])
        has_stop = self.text.startswith(through)
        start, stop = len(before or ""), len(through)
        if not (has_start and has_stop):
            content = self._content_span(i)
            start, stop = start if has_start else content[0], stop if has_stop else content[1]
        return start, stop

    def _content_span(self, i: int) -> tuple[int, int]:
        """Where message `i` is in `text`, found by swapping in _STAND_IN and seeing what differs.

        This is for templates that write a turn differently once other turns follow it.
        """
        messages = list(self._messages)
        messages[i] = {"role": "assistant", "content": _STAND_IN}
        other = self._render(messages)
        if _STAND_IN not in other:
            raise BadRecordError(f"the chat template leaves out message {i + 1}")
        start = _shared_length(self.text, other)
        stop = len(self.text) - _shared_length(self.text[start:][::-1], other[::-1])
        marks = {*self._tokenizer.all_special_tokens, *self._tokenizer.get_added_vocab()}
        rest = self.text[stop:].lstrip()
        if ending := max((mark for mark in marks if rest.startswith(mark)), key=len, default=""):
            stop = len(self.text) - len(rest) + len(ending)
        return start, stop
