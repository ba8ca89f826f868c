"""One run of `tokenfeed prepare`."""

import collections
import functools
import hashlib
import itertools
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenfeed import _files, _tokenizers
from tokenfeed._errors import ShardError
from tokenfeed._manifest import Manifest
from tokenfeed._prepare.encoder import Encoded, Encoder, kind_and_values
from tokenfeed._prepare.inputs import Input, Reading
from tokenfeed._prepare.journal import Journal, Progress
from tokenfeed._prepare.pool import Pool
from tokenfeed._prepare.records import BadRecordError, Record
from tokenfeed._prepare.tasks import Task
from tokenfeed._write import series

_CHUNK_CHARACTERS = 1 << 18
_CHUNK_RECORDS = 2048
_RECORDS_SAMPLED = 1000


@dataclass(frozen=True)
class Settings:
    inputs: list[str]
    out: str
    tokenizer: str
    reading: Reading
    format: str
    shard_tokens: int
    skip_bad: bool
    workers: int
    task: Task


class _Chunk(NamedTuple):
    """Where some consecutive records come from."""

    source: Input
    file: int
    first: int
    lines: list[int]
    bytes_done: int


class Job:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sizes = [_files.size_of(path) for path in settings.inputs]
        self._own = settings.task.share(self._sizes)
        self.total_bytes = sum(self._sizes[i] for i in self._own)
        self.reused_shards = 0
        self.new_tokens = 0
        self.formats: collections.Counter[str] = collections.Counter()
        pairs = self._holds_pairs()

        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # There is a process for each core instead.
        tokenizer = _tokenizers.load(settings.tokenizer)
        dtype = series.narrowest_dtype(tokenizer.vocab_size)
        self._shard_tokens = series.checked_shard_tokens(
            settings.shard_tokens, settings.format, dtype
        )
        eos_id = tokenizer.tail[-1] if tokenizer.tail else None
        self._template = Manifest(
            settings.format, dtype, eos_id, tokenizer.vocab_size, tokenizer=tokenizer.describe()
        )
        self._encoder = Encoder(tokenizer, settings.reading.keys, dtype, pairs=pairs)
        files = [
            (
                os.path.basename(path),
                size,
                os.stat(path).st_mtime_ns,
                zlib.crc32(_files.head_of(path)),
            )
            for path, size in zip(settings.inputs, self._sizes, strict=True)
        ]
        recipe = {
            "the input files": files,
            "the tokenizer": (tokenizer.fingerprint, tokenizer.settings),
            "the keys": tuple(vars(settings.reading.keys).values()),
            "--from or --text-unit": (settings.reading.format, settings.reading.text_unit),
            "--format or --shard-tokens": (settings.format, self._shard_tokens),
        }
        hashes = {k: hashlib.sha256(ascii(v).encode()).hexdigest()[:16] for k, v in recipe.items()}
        self._journal = Journal(settings.out, settings.task, hashes)

    def workers(self) -> Pool[list[Record], Encoded]:
        return Pool(self._encoder, self._settings.workers)

    def run(
        self,
        pool: Pool[list[Record], Encoded],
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
        """Going by the first usable record. If there is none, that is known before any wait."""
        sources = (Input(path, self._settings.reading) for path in self._settings.inputs)
        records = ((source, record) for source in sources for record in source)
        failure = None
        for source, record in itertools.islice(records, _RECORDS_SAMPLED):
            try:
                return kind_and_values(record, self._settings.reading.keys)[0] == "pair"
            except BadRecordError as error:
                failure = failure or f"{source.place(record.line)}: {error}."
                if not self._settings.skip_bad:
                    break
        if failure and not self._settings.skip_bad:
            raise ShardError(f"{failure} To leave such records out, pass --skip-bad.")
        raise ShardError(failure or f"{self._settings.inputs[0]}: the inputs hold no records.")

    def _write(
        self,
        progress: Progress,
        pool: Pool[list[Record], Encoded],
        on_progress: Callable[[int], None],
        on_skip: Callable[[str], None],
    ) -> None:
        settings = self._settings
        shards = series.Series(
            settings.out, self._template, self._shard_tokens, settings.task.number, progress.shards
        )

        def save(chunk: _Chunk, encoded: Encoded, document: int) -> None:
            record = encoded.origins[document]
            progress.shards = list(shards.finished)
            self._journal.save(
                replace(
                    progress,
                    file=chunk.file,
                    record=chunk.first + record,
                    skipped=progress.skipped + sum(i < record for i in encoded.bad),
                    empty=progress.empty + sum(i < record for i in encoded.empty),
                )
            )

        try:
            for chunk, encoded in pool.map(self._chunks(progress.file, progress.record)):
                for i, cause in encoded.bad.items():
                    fault = f"{chunk.source.place(chunk.lines[i])}: {cause}."
                    if not settings.skip_bad:
                        raise ShardError(f"{fault} To leave such records out, pass --skip-bad.")
                    on_skip(fault)
                shards.add(encoded.documents, functools.partial(save, chunk, encoded))
                progress.skipped += len(encoded.bad)
                progress.empty += len(encoded.empty)
                self.new_tokens += len(encoded.documents.tokens)
                on_progress(chunk.bytes_done)
            progress.shards, progress.done = shards.finish(), True
            self._journal.save(progress)
        finally:
            shards.discard()

    def _chunks(self, first_file: int, first_record: int) -> Iterator[tuple[_Chunk, list[Record]]]:
        bytes_done = 0
        for file in self._own:
            if file >= first_file:
                source = Input(self._settings.inputs[file], self._settings.reading)
                number = first_record if file == first_file else 0
                for records in _gathered(itertools.islice(source, number, None)):
                    lines = [record.line for record in records]
                    yield (
                        _Chunk(source, file, number, lines, bytes_done + source.bytes_read),
                        records,
                    )
                    number += len(records)
                    if _is_bad(records[-1]) and not self._settings.skip_bad:
                        return  # Finding the end of a huge record could take long.
                self.formats[source.format] += 1
            bytes_done += self._sizes[file]


def _is_bad(record: Record) -> bool:
    return isinstance(record.value, BadRecordError)


def _gathered(records: Iterator[Record]) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += record.size
        if size >= _CHUNK_CHARACTERS or len(chunk) == _CHUNK_RECORDS or _is_bad(record):
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
