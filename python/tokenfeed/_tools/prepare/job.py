"""One run of `tokenfeed prepare`."""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator

import numpy as np

from tokenfeed._base import ConfigError, ShardError, warn
from tokenfeed._corpus import Corpus
from tokenfeed._formats.manifest import Manifest
from tokenfeed._storage.paths import absolute, as_path
from tokenfeed._tools import inspect, tokenizers
from tokenfeed._tools.prepare.bundles import Bundle, Bundler, Result
from tokenfeed._tools.prepare.encoded import Encoded
from tokenfeed._tools.prepare.encoder import Encoder
from tokenfeed._tools.prepare.inputs import MEMORY_ADVICE, OutOfMemoryError, Source
from tokenfeed._tools.prepare.journal import Journal, Progress
from tokenfeed._tools.prepare.keeping import Keeper
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.pool import Pool, without_tokenizer_threads
from tokenfeed._tools.prepare.processes import ChecksumsApart, DiedError, Processes, starting
from tokenfeed._tools.prepare.recipe import Recipe
from tokenfeed._tools.prepare.summary import Tally
from tokenfeed._tools.prepare.survey import SKIP_ADVICE, Survey
from tokenfeed._tools.prepare.tasks import Task, default_workers
from tokenfeed._write import series

_STEPS = 1_000_000  # Of progress.
_ENOUGH_TOKENS = 1 << 16  # To judge the share of unknown ones by.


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
        if options.token_limit and self._task.total > 1:
            raise ConfigError(
                f"--max-tokens needs one task, but there are {self._task.total}, and none knows "
                "what the others have made. Start the command once, or name fewer files instead."
            )
        sizes = itertools.accumulate((sources[i].size for i in self._own), initial=0)
        *before, self._total_bytes = sizes
        self._bytes_before = dict(zip(self._own, before, strict=True))
        # What progress is counted up to. If it is 0, the end is not known, and records are counted.
        self.total = _STEPS if self._total_bytes or options.limit or options.token_limit else 0
        self.new_tokens = 0
        self.manifest: Manifest | None = None  # Stays None while other tasks are still at work.
        self._reused_shards = 0
        self._splits: dict[int, set[str]] = {}  # For each file, what its column "split" has said.
        self._formats: dict[int, str] = {}  # Of each file that has been read.

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        options, template = self._options, self._options.template_source()
        workers = options.workers or default_workers(self._task)
        may_stop = bool(options.limit or options.token_limit)
        survey = Survey(self._sources, options)
        with without_tokenizer_threads(), Processes() as processes:
            with starting():
                self._bundler = bundler = Bundler(self._sources, workers, may_stop=may_stop)
                self._pool = pool = Pool[Bundle, Result](processes, bundler.read, workers)
                self._checksums = ChecksumsApart(processes)
                if bundler.reads_files:
                    # For a URL, this starts the reader's fetcher while the tokenizer loads.
                    pool.fork_reader(lambda: options.storage.read(self._sources[0].name, 1))
            encoder = self._set_up(survey, template)
            with starting():
                pool.fork_workers(functools.partial(bundler.encode, encoder))
            yield

    def run(self, on_progress: Callable[[int], None], on_skip: Callable[[str], None]) -> None:
        if self.manifest:
            self._reused_shards = len(self.manifest.shards)
        else:
            with self._journal.resumed(wait=self._waits) as progress:
                self._reused_shards = len(self._journal.shards)
                if not progress.done:
                    self._write(progress, on_progress, on_skip)
                on_progress(self.total or progress.tally.records)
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
            made, wanted = self.manifest.counts["num_tokens"], self._options.token_limit or 0
            if made < wanted and not self._options.limit:
                facts["short"] = f"the inputs ended {wanted - made:,} tokens before --max-tokens"
        if formats := collections.Counter(self._formats.values()):
            facts["read"] = ", ".join(f"{n:,} file(s) as {f}" for f, n in formats.items())
        if self._reused_shards:
            facts["reused"] = f"{self._reused_shards:,} shards, from an earlier run"
        return facts

    def _set_up(self, survey: Survey, template: str | None) -> Encoder:
        options = self._options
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
        size, task, finished = self._options.shard_tokens, self._task.number, self._journal.shards
        shards = series.Series(self._out, self._template, size, task, finished, self._checksums)
        tally, counted = progress.tally, (0, 0)

        def count_up_to(result: Result, record: int, document: int) -> None:
            """Counts the result's records and documents from those `counted` up to these."""
            nonlocal counted
            source, encoded = self._sources[result.label.file], result.encoded
            tally.add_records(encoded.counts_of_notes(counted[0], record))
            documents = encoded.documents.part(counted[1], document)
            tally.add_documents(documents, self._tokenizer.unknown_id)
            for i, cause in encoded.bad.items():
                if counted[0] <= i < record:
                    self._journal.skip(source.name, source.unit, int(encoded.lines[i]), cause)
                    on_skip(f"{source.place(encoded.lines[i])}: {cause}.")
            counted = (record, document)

        def save(result: Result, first: int, cut: int) -> None:
            count_up_to(result, record := int(result.encoded.origins[first + cut]), first + cut)
            progress.file, progress.record = result.label.file, int(result.places[record])
            self._journal.save(progress, shards.finished)

        try:
            for result in self._results(progress):
                (file, _, bytes_read), encoded, counted = result.label, result.encoded, (0, 0)
                source = self._sources[file]
                self._refuse_bad(
                    source, encoded, has_others=bool(tally.tokens or len(encoded.origins))
                )
                self._refuse_mixed_splits(file, encoded)
                for first, documents, kinds in self._keeper.parts(source, encoded, progress.kinds):
                    progress.kinds = kinds
                    shards.add(documents, functools.partial(save, result, first))
                count_up_to(result, len(encoded), len(encoded.documents))
                self.new_tokens += len(encoded.documents.tokens)
                on_progress(self._done(self._bytes_before[file] + bytes_read, tally))
                if tally.tokens >= _ENOUGH_TOKENS:
                    self._refuse_unknown(tally)
            self._refuse_unknown(tally)
            progress.done = True
            self._journal.save(progress, shards.finish())
        except OutOfMemoryError:
            raise
        except (DiedError, MemoryError):
            raise self._out_of_memory(progress) from None
        finally:
            shards.discard()

    def _results(self, progress: Progress) -> Iterator[Result]:
        """Those after the last finished shard, up to --limit or --max-tokens."""
        options, files = self._options, [file for file in self._own if file >= progress.file]
        first = progress.record if files[:1] == [progress.file] else 0
        for result in self._pool.results(files, first):
            label, encoded, stops = result.label, result.encoded, []
            # Only the process that reads a file finds out its format.
            self._formats[label.file] = self._sources[label.file].format = label.format
            if options.limit:
                stops.append(options.limit - progress.tally.records)
            if options.token_limit:
                left = options.token_limit - progress.tally.tokens
                last = np.searchsorted(encoded.documents.edges[1:], left)
                stops += (encoded.origins[last : last + 1] + 1).tolist()
            if stops and min(stops) <= len(encoded):
                yield result._replace(encoded=encoded.up_to(min(stops)))
                return
            yield result
            if encoded.error:
                raise encoded.error

    def _done(self, bytes_read: int, tally: Tally) -> int:
        """How much of `total`, by whichever end is nearest."""
        counts = (bytes_read, tally.records, tally.tokens)
        ends = (self._total_bytes, self._options.limit, self._options.token_limit)
        shares = (count * _STEPS // end for count, end in zip(counts, ends, strict=True) if end)
        return min(max(shares), _STEPS) if self.total else tally.records

    def _out_of_memory(self, progress: Progress) -> OutOfMemoryError:
        """Names the likeliest record."""
        cause = "memory ran out, or one of the job's processes was killed."
        if found := self._bundler.longest_in_hand():
            cause += f" This was the longest record in hand, with {found[1]:,} characters."
        place = found[0] if found else self._sources[max([progress.file, *self._formats])].name
        return OutOfMemoryError(f"{place}: {cause} {MEMORY_ADVICE}")

    def _refuse_bad(self, source: Source, encoded: Encoded, *, has_others: bool) -> None:
        stopping = [i for i in encoded.bad if i == encoded.fatal or not self._options.skip_bad]
        for i in stopping[:1]:
            # Skipping is no way out if it would leave nothing.
            helps = i != encoded.fatal and (has_others or i in encoded.unreadable)
            cause = f"{encoded.bad[i]}.{SKIP_ADVICE * helps}"
            raise ShardError(f"{source.place(encoded.lines[i])}: {cause}")

    def _refuse_mixed_splits(self, file: int, encoded: Encoded) -> None:
        splits = self._splits.setdefault(file, set())
        splits |= {name for notes in encoded.notes for kind, name in notes if kind == "split"}
        if len(splits) > 1:
            raise ShardError(
                f"{self._sources[file].name}: by the column 'split', this has records of "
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
