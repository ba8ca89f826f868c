"""One run of `tokenfeed prepare`."""

import collections
import functools
import hashlib
import itertools
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tokenfeed._base import ShardError, check
from tokenfeed._formats.finding import find_files
from tokenfeed._formats.manifest import OWN_FILE, Manifest
from tokenfeed._storage import disk
from tokenfeed._storage.paths import absolute, as_path
from tokenfeed._tools import tokenizers
from tokenfeed._tools.prepare.encoder import Encoded, Encoder, kind_and_values
from tokenfeed._tools.prepare.inputs import Input, Reading
from tokenfeed._tools.prepare.journal import Journal, Progress
from tokenfeed._tools.prepare.pool import Pool
from tokenfeed._tools.prepare.records import BadRecordError, Record
from tokenfeed._tools.prepare.tasks import Task, default_workers
from tokenfeed._write import series

_BUNDLE_CHARACTERS = 1 << 18
_BUNDLE_RECORDS = 2048
_RECORDS_SAMPLED = 1000


class _Bundle(NamedTuple):
    """Consecutive records of one file, which a worker encodes in one call."""

    records: list[Record]
    source: Input
    file: int  # The file's index among the inputs.
    first: int  # The index, in that file, of the bundle's first record.
    bytes_done: int


class Job:
    """Checks the options and loads the tokenizer. `run` then does the work."""

    def __init__(
        self,
        inputs: list[str],
        out: str,
        tokenizer_name: str,
        reading: Reading,
        format: str,
        shard_tokens: int,
        skip_bad: bool,
        workers: int | None,
    ) -> None:
        # Check the options before anything slow. The real dtype is checked below.
        series.checked_shard_tokens(shard_tokens, format, "uint16")
        self.task = Task.from_environment()
        self._out = absolute(as_path("--out", out))
        self._inputs = _inputs_outside(self._out, inputs)
        self._reading, self._skip_bad = reading, skip_bad
        self._workers = check.optional_integer("--workers", workers, 1, 4096) or default_workers()
        self._sizes = [disk.size_of(path) for path in self._inputs]
        self._own = self.task.share(self._sizes)
        self.total_bytes = sum(self._sizes[i] for i in self._own)
        self.reused_shards = 0
        self.new_tokens = 0
        self.formats: collections.Counter[str] = collections.Counter()
        pairs = self._holds_pairs()

        # There is a worker process for each core, so the tokenizer needs no threads of its own.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        tokenizer = tokenizers.load(tokenizer_name)
        dtype = series.narrowest_dtype(tokenizer.vocab_size)
        self._shard_tokens = series.checked_shard_tokens(shard_tokens, format, dtype)
        eos_id = tokenizer.tail[-1] if tokenizer.tail else None
        self._template = Manifest(
            format, dtype, eos_id, tokenizer.vocab_size, tokenizer=tokenizer.describe()
        )
        self._encoder = Encoder(tokenizer, reading.keys, dtype, pairs=pairs)
        files = [
            _identity(path, size) for path, size in zip(self._inputs, self._sizes, strict=True)
        ]
        # A killed run is continued only if none of this has changed. The keys are worded for the
        # error, which lists those that have.
        recipe = {
            "the input files": files,
            "the tokenizer": (tokenizer.fingerprint, tokenizer.settings),
            "the keys": tuple(vars(reading.keys).values()),
            "--from or --text-unit": (reading.format, reading.text_unit),
            "--format or --shard-tokens": (format, self._shard_tokens),
        }
        hashes = {k: hashlib.sha256(ascii(v).encode()).hexdigest()[:16] for k, v in recipe.items()}
        self._journal = Journal(self._out, self.task, hashes)

    def workers(self) -> Pool:
        return Pool(self._encoder, self._workers)

    def run(
        self,
        pool: Pool,
        on_progress: Callable[[int], None],
        on_skip: Callable[[str], None],
    ) -> Manifest | None:
        """Returns the dataset, or None while other tasks are still at work."""
        if manifest := self._journal.published():
            self.reused_shards = len(manifest.shards)
            return manifest
        with self._journal.resumed() as progress:
            self.reused_shards = len(progress.shards)
            if not progress.done:
                self._write(progress, pool, on_progress, on_skip)
        on_progress(self.total_bytes)
        return self._journal.publish(self._template)

    def _holds_pairs(self) -> bool:
        """Whether the first usable record is a preference pair.

        If there is none, this raises, before the user has had to wait for the tokenizer to load.
        """
        sources = (Input(path, self._reading) for path in self._inputs)
        records = ((source, record) for source in sources for record in source)
        failure = None
        for source, record in itertools.islice(records, _RECORDS_SAMPLED):
            try:
                return kind_and_values(record, self._reading.keys)[0] == "pair"
            except BadRecordError as error:
                failure = failure or f"{source.place(record.line)}: {error}."
                if not self._skip_bad:
                    break
        if failure and not self._skip_bad:
            raise ShardError(f"{failure} To leave such records out, pass --skip-bad.")
        raise ShardError(failure or f"{self._inputs[0]}: the inputs hold no records.")

    def _write(
        self,
        progress: Progress,
        pool: Pool,
        on_progress: Callable[[int], None],
        on_skip: Callable[[str], None],
    ) -> None:
        shards = series.Series(
            self._out, self._template, self._shard_tokens, self.task.number, progress.shards
        )

        def save(bundle: _Bundle, encoded: Encoded, document: int) -> None:
            record = encoded.origins[document]
            progress.shards = list(shards.finished)
            self._journal.save(
                replace(
                    progress,
                    file=bundle.file,
                    record=bundle.first + record,
                    skipped=progress.skipped + sum(i < record for i in encoded.bad),
                    empty=progress.empty + sum(i < record for i in encoded.empty),
                )
            )

        try:
            bundles = self._bundles(progress.file, progress.record)
            for bundle, encoded in pool.results(bundles, lambda bundle: bundle.records):
                for i, cause in encoded.bad.items():
                    fault = f"{bundle.source.place(bundle.records[i].line)}: {cause}."
                    if not self._skip_bad:
                        raise ShardError(f"{fault} To leave such records out, pass --skip-bad.")
                    on_skip(fault)
                shards.add(encoded.documents, functools.partial(save, bundle, encoded))
                progress.skipped += len(encoded.bad)
                progress.empty += len(encoded.empty)
                self.new_tokens += len(encoded.documents.tokens)
                on_progress(bundle.bytes_done)
            progress.shards, progress.done = shards.finish(), True
            self._journal.save(progress)
        finally:
            shards.discard()

    def _bundles(self, first_file: int, first_record: int) -> Iterator[_Bundle]:
        bytes_done = 0
        for file in self._own:
            if file >= first_file:
                source = Input(self._inputs[file], self._reading)
                number = first_record if file == first_file else 0
                for records in _gathered(itertools.islice(source, number, None)):
                    yield _Bundle(records, source, file, number, bytes_done + source.bytes_read)
                    number += len(records)
                    if _is_bad(records[-1]) and not self._skip_bad:
                        # This bad record will end the job, so read no further: if it is huge, its
                        # end may be far off.
                        return
                self.formats[source.format] += 1
            bytes_done += self._sizes[file]


def _inputs_outside(folder: str, inputs: list[str]) -> list[str]:
    """The input files, without the files of the dataset in `folder`.

    That folder may lie among the inputs, and a repeated command must not read its own output.
    """
    real = os.path.realpath(folder)
    paths = [
        path
        for path in find_files("INPUTS", inputs)
        if not OWN_FILE.fullmatch(os.path.basename(path))
        or os.path.realpath(os.path.dirname(path)) != real
    ]
    if not paths:
        raise ShardError(f"{inputs[0]}: this is the dataset itself. Name the raw data.")
    return paths


def _identity(path: str, size: int) -> tuple[str, int, int, int]:
    """What tells whether an input is still the same file, even if it has been moved."""
    return os.path.basename(path), size, os.stat(path).st_mtime_ns, zlib.crc32(disk.head_of(path))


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
