"""Turns records into documents."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tokenfeed._base import ConfigError
from tokenfeed._formats.documents import Documents, Tokens, Weights, pair_entry
from tokenfeed._tools.prepare import proteins
from tokenfeed._tools.prepare.chat.messages import Message
from tokenfeed._tools.prepare.chat.proof import Prover
from tokenfeed._tools.prepare.chat.template import Setting, Template
from tokenfeed._tools.prepare.fast import Fast
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.records import BadRecordError, Record
from tokenfeed._tools.prepare.shapes import Content, Sample, checked_text, sample_of
from tokenfeed._tools.prepare.summary import RENDERED, Note
from tokenfeed._tools.tokenizers import Span, Tokenizer


class Example(NamedTuple):
    tokens: Tokens
    weights: Weights | None = None
    pair: tuple[Any, ...] | None = None


@dataclass
class Encoded:
    """The result of encoding a list of records. Each record is known by its index in that list."""

    documents: Documents
    origins: list[int]  # For each document, the record that it came from.
    notes: list[tuple[Note, ...]]  # For each record, what the summary counts it as.
    bad: dict[int, str]


class Encoder:
    """`storage` is the Sample.storage that every record must have."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        keys: Keys,
        dtype: str,
        storage: str,
        gaps: str | None,
        fast: Fast | None,
    ) -> None:
        self._tokenizer, self._keys, self._dtype, self._storage = tokenizer, keys, dtype, storage
        self._head, self._tail = np.array(tokenizer.head, dtype), np.array(tokenizer.tail, dtype)
        self._speller, self._fast = proteins.Speller(tokenizer, gaps), fast
        self._is_special = np.zeros(tokenizer.vocab_size, bool)
        self._is_special[list(tokenizer.specials.values())] = True
        self._prover = functools.cache(self._new_prover)
        self._notes: list[Note] = []  # Of the record in hand.
        self._texts: list[str] = []  # Those of the records in hand that the fast engine encoded.

    def __call__(self, records: Sequence[Record]) -> Encoded:
        examples: dict[int, Example] = {}
        ids, notes, bad, self._texts = [], [], {}, []
        for i, record in enumerate(records):
            try:
                sample = sample_of(record, self._keys)
                self._notes = [("shape", sample.shape), *(("unused", k) for k in sample.unused)]
                if (example := self._example(sample, record.form == "fasta")) is not None:
                    examples[i] = example
                    ids.append(sample.id)
            except (BadRecordError, RecursionError) as error:
                is_deep = isinstance(error, RecursionError)
                bad[i] = "its values are nested too deeply" if is_deep else str(error)
                self._notes = [("left out", "bad")]
            notes.append(tuple(dict.fromkeys(self._notes)))
        if self._fast:
            self._fast.check(self._texts)
        tokens, weights, pairs = zip(*examples.values(), strict=True) if examples else ((), (), ())
        documents = Documents.of(tokens, weights, list(filter(None, pairs)))
        if any(id is not None for id in ids):
            documents = replace(documents, ids=ids)
        return Encoded(documents, list(examples), notes, bad)

    def _doubt(self, *keys: str) -> None:
        self._notes += [("doubt", key) for key in keys]

    def _example(self, sample: Sample, is_fasta: bool) -> Example | None:
        if sample.storage != self._storage:
            raise BadRecordError(
                f"the first record is {self._storage}, but this is {sample.storage}; a dataset "
                "holds only one of these"
            )
        if not sample.replies:
            assert isinstance(sample.prompt, str)
            return self._text(sample.prompt, sample.id, is_fasta)
        self._doubt(*sample.doubts, *["slow"] * bool(self._fast))
        sides = [self._reply(sample.prompt, reply, sample.setting) for reply in sample.replies]
        return Example(*sides[0]) if len(sides) == 1 else _pair(sides, sample)

    def _text(self, text: str, id: str | None, is_fasta: bool) -> Example | None:
        if is_fasta and proteins.ANNOTATION.fullmatch(id or ""):
            self._notes = [("left out", "annotation")]
            return None
        if is_fasta or self._speller.takes(text):
            text = proteins.residues_in(text.strip())
            text, has_gaps = self._speller.spelled(text)
            self._doubt(*["gaps"] * has_gaps)
        text = self._tokenizer.without_tail(self._tokenizer.without_head(text))
        try:
            ids = (self._fast or self._tokenizer).encode(text)
        except ValueError as error:
            raise BadRecordError(error) from None
        if self._fast:
            self._texts.append(text)
        if not len(ids):
            self._notes = [("left out", "empty")]
            return None
        return Example(self._document(ids))

    def _document(self, ids: Tokens) -> Tokens:
        # A text that starts with a special token has been put through a template on purpose.
        if (is_special := self._is_special.take(ids)).any() and not is_special[0]:
            self._doubt("special")
        return np.concatenate((self._head, ids, self._tail), dtype=self._dtype, casting="unsafe")

    def _reply(self, prompt: Content, reply: Content, setting: Setting) -> tuple[Tokens, Weights]:
        """The ids of the prompt followed by the reply, and each one's loss weight."""
        if isinstance(prompt, list) and isinstance(reply, list):
            ids, weights = self._chat(prompt + reply, len(prompt), setting)
        else:
            assert isinstance(prompt, str)
            assert isinstance(reply, str)
            prompt = self._tokenizer.without_head(prompt)
            text = prompt + self._tokenizer.without_tail(reply)
            ids, weights = self._encode(text, [Span(len(prompt), len(text), 1)], [(0, len(text))])
            around = np.zeros(len(self._head)), weights, np.ones(len(self._tail))
            ids, weights = self._document(ids), np.concatenate(around, dtype=np.float32)
        if not weights.any():
            raise BadRecordError("none of its tokens would have loss")
        return ids, weights

    def _chat(
        self, messages: list[Message], first: int, setting: Setting
    ) -> tuple[Tokens, Weights]:
        if (source := self._tokenizer.chat_template(setting.tools != "null")) is None:
            raise ConfigError(
                f"the records hold messages, but the tokenizer {self._tokenizer.name!r} has no "
                "chat template. Use one that has, or give a Hugging Face tokenizer --chat-template."
            )
        self._notes.append(RENDERED)
        prover = self._prover(source)
        rendering = prover.render(messages, first, setting)
        self._doubt(*sorted(rendering.doubts))
        extras = (key for message in messages for key in message.extras)
        self._notes += [("unused", f"{k} of a message") for k in extras if prover.ignores(k)]
        unread = prover.unread_variables(setting)
        self._notes += [("unused", f"{name} of chat_template_kwargs") for name in unread]
        text, data = checked_text("", rendering.text), rendering.data
        if not self._tokenizer.splits_special and self._tokenizer.has_special(text, data):
            self._doubt("special")
        ids, weights = self._encode(text, rendering.loss, data)
        return ids.astype(self._dtype), weights

    def _encode(
        self, text: str, loss: list[Span], data: list[tuple[int, int]]
    ) -> tuple[Tokens, Weights]:
        try:
            return self._tokenizer.encode_weighing(checked_text("", text), loss, data)
        except ValueError as error:
            raise BadRecordError(error) from None

    def _new_prover(self, source: str) -> Prover:
        return Prover(Template(source, self._tokenizer.variables), self._tokenizer.marks)


def _pair(sides: list[tuple[Tokens, Weights]], sample: Sample) -> Example:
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
