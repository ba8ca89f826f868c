"""Encodes a prompt with its reply, a chat or a preference pair. Only the replies get loss."""

import functools
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tokenfeed._base import ConfigError
from tokenfeed._formats.documents import Tokens, Weights, pair_entry
from tokenfeed._tools.prepare.chat.messages import Message
from tokenfeed._tools.prepare.chat.serving import Server
from tokenfeed._tools.prepare.chat.template import Setting, Template
from tokenfeed._tools.prepare.encoded import Example
from tokenfeed._tools.prepare.records import (
    BadRecordError,
    EmptyRecordError,
    as_bad_record,
    checked_text,
)
from tokenfeed._tools.prepare.sample import Sample
from tokenfeed._tools.prepare.specials import Specials
from tokenfeed._tools.prepare.summary import RENDERED, Note
from tokenfeed._tools.prepare.values import Content
from tokenfeed._tools.tokenizers import Coverage, Span, Tokenizer


class Replies:
    """`allowed` is from --allow."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        specials: Specials,
        coverage: Coverage,
        dtype: str,
        allowed: Collection[str],
        whole_chats: bool,
    ) -> None:
        self._tokenizer, self._specials, self._coverage = tokenizer, specials, coverage
        self._dtype, self._allowed, self._whole_chats = dtype, allowed, whole_chats
        self._head, self._tail = np.array(tokenizer.head, dtype), np.array(tokenizer.tail, dtype)
        self._server = functools.cache(self._new_server)
        self._notes: list[Note] = []  # Of the sample in hand.

    def encode(self, sample: Sample) -> tuple[list[Example], list[Note]]:
        """The documents of a sample that has replies, and what else the summary counts it as."""
        self._notes = []
        if len(sample.replies) == 1:
            return self._reply(sample.prompt, sample.replies[0], sample.setting), self._notes
        return [self._pair(sample)], self._notes

    def _reply(
        self, prompt: Content, reply: Content, setting: Setting, *, may_be_blank: bool = False
    ) -> list[Example]:
        """The prompt followed by the reply, with loss on that. Only a chat may give several."""
        if isinstance(prompt, list) and isinstance(reply, list):
            examples = self._chat(prompt, reply, setting, may_be_blank)
        else:
            assert isinstance(prompt, str)
            assert isinstance(reply, str)
            text, start = self._specials.plain(prompt, reply)
            if not (text[start:].strip() or may_be_blank):
                raise EmptyRecordError("empty")
            ids, weights = self._encode(text, [Span(start, len(text), 1)])
            self._tokenizer.require_edges(is_answer=True)
            head, tail = self._head, self._tail
            tokens = np.concatenate((head, ids, tail), dtype=self._dtype, casting="unsafe")
            around = np.zeros(len(head)), weights, np.ones(len(tail))
            examples = [Example(tokens, np.concatenate(around, dtype=np.float32))]
        if not examples or not all(e.weights is None or e.weights.any() for e in examples):
            raise BadRecordError("none of its tokens would have loss")
        return examples

    def _chat(
        self, prompt: list[Message], reply: list[Message], setting: Setting, may_be_blank: bool
    ) -> list[Example]:
        if (source := self._tokenizer.chat_template(setting.tools != "null")) is None:
            raise ConfigError(
                f"the records hold messages, but the tokenizer {self._tokenizer.name!r} has no "
                "chat template. Use one that has, or give a Hugging Face tokenizer --chat-template."
            )
        if self._tokenizer.bos_id is not None:
            raise ConfigError(
                "the records hold messages, and the chat template says how those start. Leave out "
                "--bos-token, which is for plain text."
            )
        if not any(message.role == "assistant" for message in reply):
            roles = ", ".join(sorted({repr(message.role) for message in reply}))
            raise BadRecordError(f"no message has the role 'assistant', only {roles or 'none'}")
        trained = [m for m in reply if m.role == "assistant" and m.weight]
        if not may_be_blank and (blanks := sum(message.is_blank for message in trained)):
            if blanks == len(trained):
                raise EmptyRecordError("empty")
            self._notes.append(("changed", "blank"))
            reply = [replace(m, weight=0) if m.is_blank else m for m in reply]
        context = [replace(m, weight=0) if m.role == "assistant" else m for m in prompt]
        messages, setting = self._specials.chat(context + reply, setting)
        server = self._server(source)
        documents = server.documents(messages, setting, whole=self._whole_chats)
        extras = (key for message in messages for key in message.extras)
        self._notes.append(RENDERED)
        self._notes += [("unused", f"{k} of a message") for k in extras if server.ignores(k)]
        unread = server.unread_variables(setting)
        self._notes += [("unused", f"{name} of chat_template_kwargs") for name in unread]
        encoded = (self._encode(*document) for document in documents)
        return [Example(ids.astype(self._dtype), weights) for ids, weights in encoded]

    def _encode(self, text: str, loss: list[Span]) -> tuple[Tokens, Weights]:
        with as_bad_record():
            self._coverage.check(self._tokenizer.unquoted(checked_text("", text)))
            return self._tokenizer.encode_weighing(text, loss)

    def _new_server(self, source: str) -> Server:
        template = Template(source, self._tokenizer.variables)
        return Server(template, self._tokenizer.marks, self._allowed)

    def _pair(self, sample: Sample) -> Example:
        # Silence may well be the worse answer.
        chosen = self._reply(sample.prompt, sample.replies[0], sample.setting)
        rejected = self._reply(sample.prompt, sample.replies[1], sample.setting, may_be_blank=True)
        if len(chosen + rejected) > 2:
            raise BadRecordError(
                "a reply has several turns, and the chat template rewrites the earlier ones. A "
                "pair is never divided; to train on it as it is written, pass --whole-chats"
            )
        if np.array_equal(chosen[0].tokens, rejected[0].tokens):
            raise EmptyRecordError("equal")
        sides = [
            (side.tokens, side.weights) for side in chosen + rejected if side.weights is not None
        ]
        return _joined(sides, sample)


def _joined(sides: list[tuple[Tokens, Weights]], sample: Sample) -> Example:
    (chosen, _), (rejected, _) = sides
    firsts = [int((weights > 0).argmax()) for _, weights in sides]
    prompt_length = min(firsts)
    # The prompt's last tokens may merge with the start of one reply, and not of the other. Then
    # both sides are scored from where their ids part. Chats may also part much earlier, in turns
    # that must have no loss, so there this reaches back by only one token.
    differs = chosen[:prompt_length] != rejected[:prompt_length]
    parting = int(differs.argmax()) if differs.any() else prompt_length
    is_merged = [isinstance(sample.prompt, str) or first - parting <= 1 for first in firsts]
    prompt_length = parting if any(is_merged) else prompt_length
    # `prompt_length` already keeps loss off the prompt, so it needs no weights of zero.
    for first, merged, (_, weights) in zip(firsts, is_merged, sides, strict=True):
        weights[: first if merged else prompt_length] = 1
    entry = pair_entry(len(chosen), len(rejected), prompt_length, *filter(None, [sample.logps]))
    ids, weights = (np.concatenate(both) for both in zip(*sides, strict=True))
    return Example(ids, None if (weights == 1).all() else weights, entry)
