"""One run of `tokenfeed prepare`."""

import collections
import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tokenfeed._base import ShardError, warn
from tokenfeed._corpus import Corpus
from tokenfeed._formats.manifest import Manifest
from tokenfeed._storage.paths import absolute, as_path
from tokenfeed._tools import inspect, tokenizers
from tokenfeed._tools.prepare.encoder import Encoded, Encoder
from tokenfeed._tools.prepare.fast import Fast
from tokenfeed._tools.prepare.inputs import Source
from tokenfeed._tools.prepare.journal import Journal, Progress
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.pool import Pool, without_tokenizer_threads
from tokenfeed._tools.prepare.records import BadRecordError, Record
from tokenfeed._tools.prepare.summary import Tally
from tokenfeed._tools.prepare.survey import SKIP_ADVICE, survey
from tokenfeed._tools.prepare.tasks import Task, default_workers
from tokenfeed._write import series

# The version of the rules by which records become tokens. Raise it when they change for any record.
_RULES = 2
_BUNDLE_CHARACTERS = 1 << 18
_BUNDLE_RECORDS = 2048


class _Bundle(NamedTuple):
    """Consecutive records of one file, which a worker encodes in one call."""

    records: list[Record]
    file: int  # The file's index among the sources.
    first: int  # The index, in that file, of the bundle's first record.
    bytes_done: int


class Job(contextlib.ExitStack):
    """Entering it loads the tokenizer and starts the workers. `run` then does the work.

    Without a `task` it does all of the work, and waits if another process is already at it.
    """

    def __init__(
        self, sources: list[Source], out: Any, options: Options, task: Task | None
    ) -> None:
        super().__init__()
        self._sources, self._options = sources, options
        self._out = absolute(as_path("--out", out))
        self._task, self._waits = task or Task(0, 1), task is None
        self._own = self._task.share([source.size for source in sources])
        if options.limit:  # Only a task that reads from the start can count the first records.
            self._own = [] if self._task.number else list(range(len(sources)))
        self.total_bytes = sum(sources[i].size for i in self._own)
        self.new_tokens = 0
        self.manifest: Manifest | None = None  # Stays None while other tasks are still at work.
        self._reused_shards = 0
        self._formats: collections.Counter[str] = collections.Counter()

    def __enter__(self) -> "Job":
        with contextlib.ExitStack() as stack:
            stack.enter_context(without_tokenizer_threads())
            workers = self._options.workers or default_workers(self._task)
            self._pool = stack.enter_context(Pool(self._set_up(), workers))
            self.push(stack.pop_all())
        return self

    def run(
        self,
        on_progress: Callable[[int], None] = lambda done: None,
        on_skip: Callable[[str], None] = lambda fault: None,
    ) -> None:
        if manifest := self._journal.published():
            self._reused_shards = len(manifest.shards)
        else:
            with self._journal.resumed(wait=self._waits) as progress:
                self._reused_shards = len(self._journal.shards)
                if not progress.done:
                    self._write(progress, on_progress, on_skip)
                on_progress(self.total_bytes)
                manifest = self._journal.publish(self._template)
        self.manifest = manifest
        for text in Tally.of(manifest).warnings() if manifest else ():
            warn(text)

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
        options, reading = self._options, self._options.reading()
        template = options.template_source()
        found = survey(self._sources, reading.keys, options.skip_bad)
        self._tokenizer = tokenizer = tokenizers.load(
            options.tokenizer, split_special=options.split_special, chat_template=template
        )
        if options.eos_token is not None:
            tokenizer.end_documents_with(options.eos_token)
        dtype = series.narrowest_dtype(tokenizer.vocab_size)
        self._shard_tokens = series.checked_shard_tokens(
            options.shard_tokens, options.format, dtype
        )
        eos_id = tokenizer.tail[-1] if tokenizer.tail else None
        self._template = Manifest(
            options.format, dtype, eos_id, tokenizer.vocab_size, tokenizer=tokenizer.describe()
        )
        method = {"the version of tokenfeed's rules": _RULES, "--fast": options.fast}
        self._journal = Journal(self._out, self._task, _hashes(self._recipe()), _hashes(method))
        keys = reading.keys
        if found.has_system and tokenizer.chat_template(False):
            keys = replace(keys, chat=True)  # A system prompt is a turn, so the rest is too.
        fast = Fast.of(tokenizer) if options.fast else None
        return Encoder(tokenizer, keys, dtype, found.storage, options.gaps, fast)

    def _recipe(self) -> dict[str, Any]:
        """What decides the output. The keys are worded for the error that lists those that changed.

        An option that is not used is not in it, so that adding options keeps old recipes valid.
        """
        options = self._options
        recipe = {
            "the input files": [source.identity for source in self._sources],
            "the tokenizer": (self._tokenizer.fingerprint, self._tokenizer.settings),
            "the keys": (options.text_key, options.prompt_key, options.completion_key),
            "--from or --text-unit": (options.input_format, options.text_unit),
            "--format or --shard-tokens": (options.format, self._shard_tokens),
        }
        keys = ("messages_key", "chosen_key", "rejected_key", "id_key")
        for name in (*keys, "chat", "eos_token", "split_special", "gaps", "limit"):
            if value := getattr(options, name):
                recipe["--" + name.replace("_", "-")] = value
        return recipe

    def _write(
        self, progress: Progress, on_progress: Callable[[int], None], on_skip: Callable[[str], None]
    ) -> None:
        shards = series.Series(
            self._out, self._template, self._shard_tokens, self._task.number, self._journal.shards
        )
        tally, counted = progress.tally, (0, 0)

        def count_up_to(bundle: _Bundle, encoded: Encoded, record: int, document: int) -> None:
            """Counts the bundle's records and documents from those `counted` up to these."""
            nonlocal counted
            source, records = self._sources[bundle.file], bundle.records[counted[0] : record]
            notes = encoded.notes[counted[0] : record]
            tally.add_records(notes, lambda i: os.path.basename(source.place(records[i].line)))
            documents = encoded.documents.part(counted[1], document)
            tally.add_documents(documents, self._tokenizer.unknown_id)
            for i in filter(encoded.bad.__contains__, range(counted[0], record)):
                self._journal.skip(source.name, source.unit, bundle.records[i].line, encoded.bad[i])
                on_skip(f"{source.place(bundle.records[i].line)}: {encoded.bad[i]}.")
            counted = (record, document)

        def save(bundle: _Bundle, encoded: Encoded, document: int) -> None:
            count_up_to(bundle, encoded, record := encoded.origins[document], document)
            progress.file, progress.record = bundle.file, bundle.first + record
            self._journal.save(progress, shards.finished)

        try:
            bundles = self._bundles(progress.file, progress.record, tally.records)
            for bundle, encoded in self._pool.results(bundles, lambda bundle: bundle.records):
                if encoded.bad and not self._options.skip_bad:
                    i, cause = next(iter(encoded.bad.items()))
                    # Skipping is no way out if it would leave nothing.
                    helps = tally.tokens or encoded.origins or _is_bad(bundle.records[i])
                    place = self._sources[bundle.file].place(bundle.records[i].line)
                    raise ShardError(f"{place}: {cause}." + SKIP_ADVICE * bool(helps))
                counted = (0, 0)
                shards.add(encoded.documents, functools.partial(save, bundle, encoded))
                count_up_to(bundle, encoded, len(bundle.records), len(encoded.documents))
                self.new_tokens += len(encoded.documents.tokens)
                on_progress(bundle.bytes_done)
            progress.done = True
            self._journal.save(progress, shards.finish())
        finally:
            shards.discard()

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


def _hashes(values: dict[str, Any]) -> dict[str, str]:
    return {key: hashlib.sha256(ascii(v).encode()).hexdigest()[:16] for key, v in values.items()}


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
