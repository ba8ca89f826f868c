"""Turns records into documents. It encodes plain texts itself, and leaves the rest to `Replies`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from tokenfeed._base import ConfigError
from tokenfeed._formats import kinds
from tokenfeed._formats.documents import Documents, Numbers, Tokens
from tokenfeed._tools.prepare import proteins
from tokenfeed._tools.prepare.encoded import Encoded, Example
from tokenfeed._tools.prepare.fast import Fast
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.long_texts import steps_of, used_up
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.plain import MOST_AT_ONCE, Picker, Plain
from tokenfeed._tools.prepare.records import (
    BadRecordError,
    EmptyRecordError,
    LongText,
    OptionError,
    Record,
    as_bad_record,
    too_long,
)
from tokenfeed._tools.prepare.replies import Replies
from tokenfeed._tools.prepare.sample import NO_PAIR, Sample
from tokenfeed._tools.prepare.shapes import sample_of
from tokenfeed._tools.prepare.specials import Specials
from tokenfeed._tools.prepare.summary import Note
from tokenfeed._tools.tokenizers import Coverage, Tokenizer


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
        self._replies = Replies(
            tokenizer, self.specials, self.coverage, dtype, keys.allowed, options.whole_chats
        )
        self._notes: list[Note] = []  # Of the record in hand.
        self._texts: list[str] = []  # Those of the records in hand that the fast engine encoded.
        is_simple = not (keys.id or keys.kept or self.speller.may_take_texts)
        self._picker = Picker(keys) if is_simple and storage == NO_PAIR else None

    def __call__(self, records: Sequence[Record]) -> Encoded:
        self._texts = []
        plain, documents = self._plain(records)
        lines = np.array([record.line for record in records], np.int64)
        if len(plain.indices) == len(records):
            encoded = Encoded(documents, np.arange(len(records)), lines, *_numbered(plain.notes))
        else:
            tokens = map(Example, np.split(documents.tokens, documents.edges[1:-1]))
            ready = dict(zip(plain.indices, zip(tokens, plain.notes, strict=False), strict=True))
            encoded = self._one_by_one(records, lines, ready)
        if self._fast:
            self._fast.check(self._texts)
        return encoded

    def _plain(self, records: Sequence[Record]) -> tuple[Plain, Documents]:
        """The records that can be encoded together, and their documents."""
        tokenizer, nothing = self._tokenizer, (Plain([], [], []), Documents.of([], []))
        plain = self._picker.plain_among(records) if self._picker else nothing[0]
        if not (plain := plain.without(tokenizer.spelling_specials(plain.texts))).texts:
            return nothing
        try:
            self.coverage.check_all(plain.texts)
            ids, lengths = (self._fast or tokenizer).encode_all(plain.texts)
            documents = self._documents(ids, lengths[lengths > 0])
        except ValueError:  # One by one, the record will be found.
            return nothing
        self._texts += plain.texts if self._fast else []
        return plain.without(np.flatnonzero(lengths == 0).tolist()), documents

    def _documents(self, ids: Tokens, lengths: Numbers) -> Documents:
        """Puts the tokenizer's head and tail around each of many texts."""
        self._tokenizer.require_edges(is_answer=False)
        head, tail, stops = self._head, self._tail, np.cumsum(lengths)
        places = np.repeat([stops - lengths, stops], [len(head), len(tail)], axis=0).T.ravel()
        marks = np.tile(np.concatenate((head, tail)), len(lengths))
        # Marks at one place keep their order, so a tail comes before the next head.
        tokens = np.insert(ids.astype(self._dtype, copy=False), places, marks)
        return Documents(tokens, lengths + len(head) + len(tail))

    def _one_by_one(
        self,
        records: Sequence[Record],
        lines: Numbers,
        ready: dict[int, tuple[Example, tuple[Note, ...]]],
    ) -> Encoded:
        examples: list[Example] = []
        origins: list[int] = []
        ids: list[str | None] = []
        kept: list[dict[str, kinds.Value]] = []
        notes, bad, fatal, stop = [], {}, None, None
        for i, record in enumerate(records):
            try:
                if i in ready:
                    made, self._notes, id = [ready[i][0]], list(ready[i][1]), None
                else:
                    sample = sample_of(record, self._keys)
                    made, id = self._examples(sample, record), sample.id
                if self._keys.kept:
                    given = sample.columns or {}
                    kept += [{k: kinds.plain(k, given.get(k)) for k in self._keys.kept}] * len(made)
                examples += made
                origins += [i] * len(made)
                ids += [id] * len(made)
            except ConfigError as error:
                lines, stop = lines[:i], error
                break
            except EmptyRecordError as error:
                self._notes = [("left out", str(error))]
            except (BadRecordError, OptionError, kinds.KindError, RecursionError) as error:
                is_deep = isinstance(error, RecursionError)
                bad[i] = "its values are nested too deeply" if is_deep else str(error)
                self._notes = [("left out", "bad")]
                if isinstance(error, OptionError | kinds.KindError):
                    fatal = i
                    break
            notes.append(tuple(dict.fromkeys(self._notes)))
        tokens, weights, pairs = zip(*examples, strict=True) if examples else ((), (), ())
        documents = Documents.of(tokens, weights, list(filter(None, pairs)))
        if any(id is not None for id in ids):
            documents = replace(documents, ids=ids)
        if len(set(origins)) < len(origins):
            documents = replace(documents, joins=np.diff(origins, prepend=-1) == 0)
        unreadable = {i for i in bad if records[i].is_bad}
        found = documents, np.array(origins, np.int64), lines
        return Encoded(*found, *_numbered(notes), kept, bad, unreadable, fatal, stop)

    def _examples(self, sample: Sample, record: Record) -> list[Example]:
        if sample.storage != self._storage:
            raise BadRecordError(
                f"the first record is {self._storage}, but this is {sample.storage}; a dataset "
                "holds only one of these"
            )
        self._notes, quoted, long = list(sample.notes), self.specials.count, record.long
        if long:
            stored = (sample.id, *((sample.columns or {}).get(name) for name in self._keys.kept))
            if sample.replies or long.stand_in in stored or self.speller.is_for_residues:
                raise too_long()
            long = long if sample.prompt == long.stand_in else None  # Or its column is unused.
        if long:
            examples = [self._long_text(long)]
        elif not sample.replies:
            assert isinstance(sample.prompt, str)
            examples = [self._text(sample.prompt, sample.id, record.form == "fasta")]
        else:
            examples, notes = self._replies.encode(sample)
            self._notes += notes
        changes = {
            "mended": sample.is_mended or bool(long and long.is_mended),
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
        with as_bad_record():
            if len(text) > MOST_AT_ONCE:
                self.coverage.check_all(list(steps_of(text)))
                return self._in_steps(steps_of(ready), split=False)
            self.coverage.check(text)
            if self.specials.count > quoted:
                ids, _ = self._tokenizer.encode_weighing(ready, [])
            else:
                ids = (self._fast or self._tokenizer).encode(ready)
                self._texts += [ready] * bool(self._fast)
        if not len(ids):
            raise EmptyRecordError("empty")
        self._tokenizer.require_edges(is_answer=False)
        parts = self._head, ids, self._tail
        return Example(np.concatenate(parts, dtype=self._dtype, casting="unsafe"))

    def _long_text(self, text: LongText) -> Example:
        def steps() -> Iterator[str]:
            for step in used_up(text):
                self.coverage.check_all([step])
                yield step

        split = self.specials.long(text)
        with as_bad_record():
            return self._in_steps(steps(), split=split)

    def _in_steps(self, steps: Iterator[str], *, split: bool) -> Example:
        def encode_fast(text: str) -> Tokens:
            assert self._fast
            self._fast.check([text])
            return self._fast.encode(text)

        self._tokenizer.require_edges(is_answer=False)
        tokens = bytearray(self._head.data)  # It can grow without being copied.
        for ids in self._tokenizer.encode_pieces(
            steps, encode_fast if self._fast else None, split=split
        ):
            tokens += ids.astype(self._dtype).data
        if len(tokens) == self._head.nbytes:
            raise EmptyRecordError("empty")
        tokens += self._tail.data
        return Example(np.frombuffer(tokens, self._dtype))


def _numbered(notes: list[tuple[Note, ...]]) -> tuple[list[tuple[Note, ...]], Numbers]:
    """The distinct ones, in the order in which they first come; and for each, which of those."""
    ways: dict[tuple[Note, ...], int] = {}
    runs = [(ways.setdefault(same, len(ways)), len(list(run))) for same, run in groupby(notes)]
    return list(ways), np.repeat(*np.array(runs, np.int64).reshape(-1, 2).T)
