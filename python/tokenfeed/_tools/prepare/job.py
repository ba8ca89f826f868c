"""One run of `tokenfeed prepare`."""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from tokenfeed._base import ShardError, warn
from tokenfeed._corpus import Corpus
from tokenfeed._formats.manifest import Manifest
from tokenfeed._storage.paths import absolute, as_path
from tokenfeed._tools import inspect, tokenizers
from tokenfeed._tools.prepare.encoder import Encoded, Encoder
from tokenfeed._tools.prepare.inputs import MEMORY_ADVICE, OutOfMemoryError, Source
from tokenfeed._tools.prepare.journal import Journal, Progress
from tokenfeed._tools.prepare.keeping import Keeper
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.pool import Pool, without_tokenizer_threads
from tokenfeed._tools.prepare.recipe import Recipe
from tokenfeed._tools.prepare.records import BadRecordError, Record
from tokenfeed._tools.prepare.summary import Tally
from tokenfeed._tools.prepare.survey import SKIP_ADVICE, Survey
from tokenfeed._tools.prepare.tasks import Task, default_workers
from tokenfeed._write import series

_BUNDLE_CHARACTERS = 1 << 18
_BUNDLE_RECORDS = 2048
_ENOUGH_TOKENS = 1 << 16  # To judge the share of unknown ones by.


class _Bundle(NamedTuple):
    """Consecutive records of one file, which a worker encodes in one call."""

    records: list[Record]
    file: int  # The file's index among the sources.
    first: int  # The index, in that file, of the bundle's first record.
    bytes_done: int


class Job:
    """`started` loads the tokenizer and starts the workers. Within it, `run` does the work.

    Without a `task` it does all of the work, and waits if another process is already at it.
    """

    def __init__(self, sources: list[Source], options: Options, task: Task | None) -> None:
        self._sources, self._options = sources, options
        self._keeper = Keeper(sources, options)
        self._out = absolute(as_path("--out", options.out))
        self._task, self._waits = task or Task(0, 1), task is None
        self._own = self._task.share([source.size for source in sources])
        if options.limit:  # Only a task that reads from the start can count the first records.
            self._own = [] if self._task.number else list(range(len(sources)))
        self.total_bytes = sum(sources[i].size for i in self._own)
        self.new_tokens = 0
        self.manifest: Manifest | None = None  # Stays None while other tasks are still at work.
        self._reused_shards = 0
        self._splits: dict[int, set[str]] = {}  # For each file, what its column "split" has said.
        self._formats: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        workers = self._options.workers or default_workers(self._task)
        with without_tokenizer_threads(), Pool(self._set_up(), workers) as self._pool:
            yield

    def run(self, on_progress: Callable[[int], None], on_skip: Callable[[str], None]) -> None:
        if self.manifest:
            self._reused_shards = len(self.manifest.shards)
        else:
            with self._journal.resumed(wait=self._waits) as progress:
                self._reused_shards = len(self._journal.shards)
                if not progress.done:
                    self._write(progress, on_progress, on_skip)
                on_progress(self.total_bytes)
                self.manifest = self._journal.publish(self._template)
        if slow := self.manifest and Tally.of(self.manifest).changed("slow"):
            warn(
                f"{slow:,} record(s) are not plain text, for which alone --fast works, so the "
                "tokenizer's usual engine was used."
            )

    def facts(self) -> dict[str, str]:
        """What happened, by the labels of the summary."""
        facts = {}
        if self.manifest:
            facts = Tally.of(self.manifest).facts()
            if lists := self._journal.lists_of_skipped():
                facts["skipped"] += f"; the bad ones are listed in {lists}"
            shard = Corpus(os.path.join(self._out, self.manifest.shards[0].name + ".bin"))
            facts["first"] = inspect.first_document(shard, self._tokenizer.decode)
        if self._formats:
            facts["read"] = ", ".join(f"{n:,} file(s) as {f}" for f, n in self._formats.items())
        if self._reused_shards:
            facts["reused"] = f"{self._reused_shards:,} shards, from an earlier run"
        return facts

    def _set_up(self) -> Encoder:
        options = self._options
        template = options.template_source()
        survey = Survey(self._sources, options)
        self._tokenizer = tokenizer = tokenizers.load(
            options.tokenizer, options.storage, chat_template=template
        )
        tokenizer.mark_documents(options.bos_token, options.eos_token)
        dtype = series.narrowest_dtype(tokenizer.vocab_size)
        eos_id = tokenizer.tail[-1] if tokenizer.tail else None
        self._template = Manifest(
            options.format,
            dtype,
            eos_id,
            tokenizer.vocab_size,
            tokenizer=tokenizer.describe(),
            bos_id=tokenizer.bos_id,
        )
        self._keys = survey.keys_for(tokenizer)
        encoder = Encoder(tokenizer, options, self._keys, dtype, survey.storage)
        is_plain = survey.is_all_text and encoder.coverage.has_all_of_ascii and eos_id is not None
        recipe = Recipe(self._sources, tokenizer, options, is_plain=is_plain)
        self._journal = Journal(self._out, self._task, recipe)
        self.manifest = self._journal.published()
        if self.manifest is None:
            survey.check_with(encoder)
        return encoder

    def _write(
        self, progress: Progress, on_progress: Callable[[int], None], on_skip: Callable[[str], None]
    ) -> None:
        size, task = self._options.shard_tokens, self._task.number
        shards = series.Series(self._out, self._template, size, task, self._journal.shards)
        tally, counted = progress.tally, (0, 0)

        def count_up_to(bundle: _Bundle, encoded: Encoded, record: int, document: int) -> None:
            """Counts the bundle's records and documents from those `counted` up to these."""
            nonlocal counted
            source = self._sources[bundle.file]
            tally.add_records(encoded.notes[counted[0] : record])
            documents = encoded.documents.part(counted[1], document)
            tally.add_documents(documents, self._tokenizer.unknown_id)
            for i in filter(encoded.bad.__contains__, range(counted[0], record)):
                self._journal.skip(source.name, source.unit, bundle.records[i].line, encoded.bad[i])
                on_skip(f"{source.place(bundle.records[i].line)}: {encoded.bad[i]}.")
            counted = (record, document)

        def save(bundle: _Bundle, encoded: Encoded, first: int, cut: int) -> None:
            count_up_to(bundle, encoded, record := encoded.origins[first + cut], first + cut)
            progress.file, progress.record = bundle.file, bundle.first + record
            self._journal.save(progress, shards.finished)

        bundles = self._bundles(progress.file, progress.record, tally.records)
        try:
            for bundle, encoded in self._pool.results(bundles, lambda bundle: bundle.records):
                self._refuse_bad(bundle, encoded, has_others=bool(tally.tokens or encoded.origins))
                self._refuse_mixed_splits(bundle, encoded)
                counted = (0, 0)
                source = self._sources[bundle.file]
                parts = self._keeper.parts(source, bundle.records, encoded, progress.kinds)
                for first, documents, kinds in parts:
                    progress.kinds = kinds
                    shards.add(documents, functools.partial(save, bundle, encoded, first))
                count_up_to(bundle, encoded, len(bundle.records), len(encoded.documents))
                self.new_tokens += len(encoded.documents.tokens)
                on_progress(bundle.bytes_done if self.total_bytes else tally.records)
                if tally.tokens >= _ENOUGH_TOKENS:
                    self._refuse_unknown(tally)
            self._refuse_unknown(tally)
            progress.done = True
            self._journal.save(progress, shards.finish())
        except OutOfMemoryError:
            raise
        except (BrokenProcessPool, MemoryError):
            raise self._out_of_memory() from None
        finally:
            shards.discard()

    def _out_of_memory(self) -> OutOfMemoryError:
        """Names the likeliest record."""
        sizes = ((r.size, -b.file, -r.line) for b in self._pool.under_way for r in b.records)
        size, file, line = max(sizes, default=(0, 0, -1))
        return OutOfMemoryError(
            f"{self._sources[-file].place(-line)}: memory ran out, or a worker was killed. "
            f"This was the longest record in hand, with {size:,} characters. {MEMORY_ADVICE}"
        )

    def _refuse_bad(self, bundle: _Bundle, encoded: Encoded, *, has_others: bool) -> None:
        if not encoded.bad or (self._options.skip_bad and not encoded.is_fatal):
            return
        i = max(encoded.bad) if self._options.skip_bad else min(encoded.bad)
        is_fatal = encoded.is_fatal and i == max(encoded.bad)
        # Skipping is no way out if it would leave nothing.
        helps = not is_fatal and (has_others or _is_bad(bundle.records[i]))
        place = self._sources[bundle.file].place(bundle.records[i].line)
        raise ShardError(f"{place}: {encoded.bad[i]}." + SKIP_ADVICE * helps)

    def _refuse_mixed_splits(self, bundle: _Bundle, encoded: Encoded) -> None:
        splits = self._splits.setdefault(bundle.file, set())
        splits |= {name for notes in set(encoded.notes) for kind, name in notes if kind == "split"}
        if len(splits) > 1:
            raise ShardError(
                f"{self._sources[bundle.file].name}: by the column 'split', this has records of "
                f"{' and '.join(sorted(splits))}, so a held-out set would be trained on. Keep only "
                "one split's records; or to take them all, pass --ignore split."
            )

    def _refuse_unknown(self, tally: Tally) -> None:
        if not (tally.is_mostly_known or "unknown" in self._keys.allowed):
            raise ShardError(
                f"{self._sources[self._own[0]].name}: {tally.unknown_tokens / tally.tokens:.0%} of "
                f"the tokens are the one for unknown text, so the tokenizer "
                f"{self._tokenizer.name!r} is not made for this data. Use another, or pass "
                "--allow unknown."
            )

    def _bundles(self, first_file: int, first_record: int, records_done: int) -> Iterator[_Bundle]:
        bytes_done = 0
        left = self._options.limit - records_done if self._options.limit else None
        for file in self._own:
            source = self._sources[file]
            if file >= first_file and left != 0:
                number = first_record if file == first_file else 0
                stop = None if left is None else number + left
                for records in _gathered(itertools.islice(source, number, stop)):
                    yield _Bundle(records, file, number, bytes_done + source.bytes_read)
                    number += len(records)
                    if _is_bad(records[-1]) and not self._options.skip_bad:
                        # This bad record will end the job, so read no further: if it is huge, its
                        # end may be far off.
                        return
                left = None if stop is None else stop - number
                self._formats[source.format] += 1
            bytes_done += source.size


def _is_bad(record: Record) -> bool:
    return isinstance(record.value, BadRecordError)


def _gathered(records: Iterator[Record]) -> Iterator[list[Record]]:
    bundle, size = [], 0
    for record in records:
        bundle.append(record)
        size += record.size
        if size >= _BUNDLE_CHARACTERS or len(bundle) == _BUNDLE_RECORDS or _is_bad(record):
            yield bundle
            bundle, size = [], 0
    if bundle:
        yield bundle
