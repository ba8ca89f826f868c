"""Turns records into documents."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tokenfeed._base import ConfigError
from tokenfeed._formats import kinds
from tokenfeed._formats.documents import Documents, Tokens, Weights, pair_entry
from tokenfeed._formats.names import split_named
from tokenfeed._tools.prepare import proteins
from tokenfeed._tools.prepare.chat.messages import Message
from tokenfeed._tools.prepare.chat.serving import Server
from tokenfeed._tools.prepare.chat.template import Setting, Template
from tokenfeed._tools.prepare.fast import Fast
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.records import (
    BadRecordError,
    EmptyRecordError,
    OptionError,
    Record,
    checked_text,
)
from tokenfeed._tools.prepare.shapes import Sample, sample_of
from tokenfeed._tools.prepare.specials import Specials
from tokenfeed._tools.prepare.summary import RENDERED, Note
from tokenfeed._tools.prepare.values import Content
from tokenfeed._tools.tokenizers import Coverage, Span, Tokenizer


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
    kept: list[dict[str, kinds.Value]]  # With --keep, each document's values.
    bad: dict[int, str]
    # The last of the bad ones ends the job, even with --skip-bad. Later records were not tried.
    is_fatal: bool = False


class Encoder:
    """`storage` is the Sample.storage that every record must have."""

    def __init__(
        self, tokenizer: Tokenizer, options: Options, keys: Keys, dtype: str, storage: str
    ) -> None:
        self._tokenizer, self._keys, self._dtype, self._storage = tokenizer, keys, dtype, storage
        self._head, self._tail = np.array(tokenizer.head, dtype), np.array(tokenizer.tail, dtype)
        self.speller = proteins.Speller(tokenizer, options.gaps, allows_dna="dna" in keys.allowed)
        # A vocabulary of residues can't spell "<mask>" as text.
        split = False if self.speller.is_for_residues else options.split_special
        self.specials, self.coverage = Specials(tokenizer, split), Coverage(tokenizer)
        self._fast = Fast.of(tokenizer) if options.fast else None
        self._whole_chats = options.whole_chats
        self._server = functools.cache(self._new_server)
        self._notes: list[Note] = []  # Of the record in hand.
        self._texts: list[str] = []  # Those of the records in hand that the fast engine encoded.

    def __call__(self, records: Sequence[Record]) -> Encoded:
        examples: list[Example] = []
        origins: list[int] = []
        ids: list[str | None] = []
        kept: list[dict[str, kinds.Value]] = []
        notes, bad, self._texts, is_fatal = [], {}, [], False
        for i, record in enumerate(records):
            try:
                sample = sample_of(record, self._keys)
                made = self._examples(sample, record.form == "fasta")
                if self._keys.kept:
                    given = sample.columns or {}
                    kept += [{k: kinds.plain(k, given.get(k)) for k in self._keys.kept}] * len(made)
                examples += made
                origins += [i] * len(made)
                ids += [sample.id] * len(made)
            except EmptyRecordError as error:
                self._notes = [("left out", str(error))]
            except (BadRecordError, OptionError, kinds.KindError, RecursionError) as error:
                is_deep = isinstance(error, RecursionError)
                bad[i] = "its values are nested too deeply" if is_deep else str(error)
                self._notes = [("left out", "bad")]
                if is_fatal := isinstance(error, OptionError | kinds.KindError):
                    break
            notes.append(tuple(dict.fromkeys(self._notes)))
        if self._fast:
            self._fast.check(self._texts)
        tokens, weights, pairs = zip(*examples, strict=True) if examples else ((), (), ())
        documents = Documents.of(tokens, weights, list(filter(None, pairs)))
        if any(id is not None for id in ids):
            documents = replace(documents, ids=ids)
        if len(set(origins)) < len(origins):
            documents = replace(documents, joins=np.diff(origins, prepend=-1) == 0)
        return Encoded(documents, origins, notes, kept, bad, is_fatal)

    def _examples(self, sample: Sample, is_fasta: bool) -> list[Example]:
        if sample.storage != self._storage:
            raise BadRecordError(
                f"the first record is {self._storage}, but this is {sample.storage}; a dataset "
                "holds only one of these"
            )
        self._notes = [("shape", sample.shape), *(("unused", key) for key in sample.unused)]
        if split := sample.split and split_named(sample.split):
            self._notes.append(("split", split))
        quoted = self.specials.count
        if not sample.replies:
            assert isinstance(sample.prompt, str)
            examples = [self._text(sample.prompt, sample.id, is_fasta)]
        elif len(sample.replies) == 1:
            examples = self._reply(sample.prompt, sample.replies[0], sample.setting)
        else:
            examples = [self._pair(sample)]
        changes = {
            "mended": sample.is_mended,
            "quoted": self.specials.count > quoted,
            "divided": len(examples) > 1,
            "slow": bool(self._fast and sample.replies),
        }
        self._notes += [("changed", name) for name in changes if changes[name]]
        return examples

    def _text(self, text: str, id: str | None, is_fasta: bool) -> Example:
        if is_fasta and proteins.ANNOTATION.fullmatch(id or ""):
            raise EmptyRecordError("annotation")
        if is_fasta or self.speller.takes(text):
            text = self.speller.spelled(text)
        quoted = self.specials.count
        ready, _ = self.specials.plain(text)
        try:
            self.coverage.check(text)
            if self.specials.count > quoted:
                ids, _ = self._tokenizer.encode_weighing(ready, [])
            else:
                ids = (self._fast or self._tokenizer).encode(ready)
                self._texts += [ready] * bool(self._fast)
        except ValueError as error:
            raise BadRecordError(error) from None
        if not len(ids):
            raise EmptyRecordError("empty")
        return Example(self._document(ids))

    def _document(self, ids: Tokens, *, is_answer: bool = False) -> Tokens:
        self._tokenizer.require_edges(is_answer=is_answer)
        return np.concatenate((self._head, ids, self._tail), dtype=self._dtype, casting="unsafe")

    def _reply(
        self, prompt: Content, reply: Content, setting: Setting, *, may_be_blank: bool = False
    ) -> list[Example]:
        """The prompt followed by the reply, with loss on that. Only a chat may give several."""
        if isinstance(prompt, list) and isinstance(reply, list):
            examples = self._chat(prompt, reply, setting, may_be_blank)
        else:
            assert isinstance(prompt, str)
            assert isinstance(reply, str)
            text, start = self.specials.plain(prompt, reply)
            if not (text[start:].strip() or may_be_blank):
                raise EmptyRecordError("empty")
            ids, weights = self._encode(text, [Span(start, len(text), 1)])
            around = np.zeros(len(self._head)), weights, np.ones(len(self._tail))
            tokens = self._document(ids, is_answer=True)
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
        messages, setting = self.specials.chat(context + reply, setting)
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
        try:
            self.coverage.check(self._tokenizer.unquoted(checked_text("", text)))
            return self._tokenizer.encode_weighing(text, loss)
        except ValueError as error:
            raise BadRecordError(error) from None

    def _new_server(self, source: str) -> Server:
        template = Template(source, self._tokenizer.variables)
        return Server(template, self._tokenizer.marks, self._keys.allowed)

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
