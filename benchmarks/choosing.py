"""What it costs to choose documents, and to read the chosen ones. The page cache is warm."""

import importlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from benchmarks.harness.data import ROWS, Data, loader_of
from benchmarks.harness.process import kept_and_peak
from benchmarks.harness.race import ROUNDS, ours, race
from benchmarks.harness.result import FIRST_BATCH, TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch, in_turn, milliseconds
from tokenfeed import Corpus

DENSE: dict[str, Any] = dict(packing="dense", shuffle="blocks")
PEAK, PER_RUN = "Peak MB", "Kept bytes a run"
Numbers = npt.NDArray[np.int64]


def selected_half(data: Data) -> Result:
    def selection(source: Callable[[], Corpus], which: Any) -> Corpus:
        return source().select(which)

    random = np.random.default_rng(0)
    draws = random.random(len(data.lengths))
    choices = {
        "a half": draws < 0.5,
        "a half in random order": random.permutation(np.flatnonzero(draws < 0.5)),
        "a tenth": draws < 0.1,
    }
    sources: dict[str, Callable[[], Corpus]] = {
        "stored": partial(Corpus, data.megatron),
        "scanned": data.corpus,
    }
    contenders = []
    for kind, source in sources.items():
        contenders.append(ours(f"{kind}, all", source, **DENSE))
        for name, which in choices.items():
            contenders.append(ours(f"{kind}, {name}", partial(selection, source, which), **DENSE))
    result = race(data, "dense over random documents, by how boundaries are found", contenders)
    for kind in sources:
        for name in choices:
            share = result.get(f"{kind}, {name}") / result.get(f"{kind}, all")
            result.figures[f"{kind}, {name}"]["Of the rate of all"] = share
        result.expect_ratio(f"{kind}, a half", f"{kind}, all", "at least", 0.7)
    return result


def _as_arrow(folder: Path) -> Path:
    """Writes the same documents as one record batch, which `datasets` opens most quickly."""
    arrow, corpus = importlib.import_module("pyarrow"), Corpus(folder)
    tokens = np.concatenate([np.fromfile(path, np.uint8) for path in sorted(folder.glob("*.bin"))])
    lists = arrow.ListArray.from_arrays(np.append(0, corpus.lengths().cumsum()), tokens)
    table, path = arrow.table({"input_ids": lists}), folder.with_suffix(".arrow")
    with arrow.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)
    return path


def _select(folder: Path, numbers: Numbers, **options: Any) -> Corpus:
    """Up to the first batch."""
    chosen = Corpus(folder, **options).select(numbers)
    with loader_of(chosen, **DENSE) as loader:
        next(loader)
    return chosen


def _select_in_datasets(path: Path, numbers: Numbers) -> Any:
    """Its first batch. A list is quicker than an array, and a fingerprint spares it the hashing."""
    dataset = importlib.import_module("datasets").Dataset.from_file(str(path))
    chosen = dataset.select(numbers.tolist(), keep_in_memory=True, new_fingerprint="chosen")
    return chosen[:ROWS]["input_ids"]


def _memory(folder: Path, numbers: Numbers) -> Figures:
    runs = 1 + int(np.count_nonzero(np.diff(numbers) != 1))
    kept, _ = kept_and_peak(partial(_select, folder, numbers))
    unmapped, peak = kept_and_peak(partial(_select, folder, numbers, io="pread"))
    per_run = {PER_RUN: 1e6 * kept / runs, "The same with pread": 1e6 * unmapped / runs}
    return {"Runs": runs, **per_run, PEAK: peak}


def selecting(data: Data) -> Result:
    def trial(select: Callable[[Path, Numbers], object], path: Path, numbers: Numbers) -> Figures:
        data.warm(*(path.iterdir() if path.is_dir() else [path]))
        watch = Stopwatch()
        _chosen = select(path, numbers)
        return {FIRST_BATCH: watch.ms()}

    result = Result("From unopened files to the first batch of a random half of the documents")
    random = np.random.default_rng(0)
    for size, count in {"1M": scaled(10**6), "10M": scaled(10**7)}.items():
        path = _as_arrow(folder := data.short_documents(count, longest=32))
        half = random.permutation(count)[: count // 2]
        for order, numbers in {"sorted": np.sort(half), "random order": half}.items():
            # This also does each side's imports, before any is timed.
            chosen = _select(folder, numbers[:ROWS])
            documents = [chosen.document(i).tolist() for i in range(ROWS)]
            assert documents == _select_in_datasets(path, numbers[:ROWS])
            mine, theirs = (f"{size}, {order}, {side}" for side in ("tokenfeed", "datasets"))
            trials = {
                mine: partial(trial, _select, folder, numbers),
                theirs: partial(trial, _select_in_datasets, path, numbers),
            }
            result.figures |= in_turn(trials, ROUNDS, fork=True)
            if size == "10M":
                result.figures[mine] |= _memory(folder, numbers)
                result.expect_ratio(theirs, mine, "over", 1, FIRST_BATCH)
                result.expect_ratio(mine, f"1M, {order}, tokenfeed", "at most", 12, FIRST_BATCH)
    result.expect_all(PER_RUN, "at most", 32)
    return result


def seeded_split(data: Data) -> Result:
    def split(folder: Path, rest: int, **options: Any) -> tuple[Corpus, ...]:
        return Corpus(folder, **options).split(rest, 1, seed=0)

    def trial(folder: Path, rest: int) -> Figures:
        data.warm(*folder.iterdir())
        return {TIME: milliseconds(partial(split, folder, rest))}

    small, large = (data.short_documents(scaled(count), longest=2) for count in (10**7, 10**8))
    cases = {
        "100,000 of 10M": (small, 99),
        "100,000 of 100M": (large, 999),
        "1M of 100M": (large, 99),
    }
    trials = {name: partial(trial, *case) for name, case in cases.items()}
    result = Result("Opening, and holding out random documents", in_turn(trials, 3, fork=True))
    for name, case in cases.items():
        kept, peak = kept_and_peak(partial(split, *case, io="pread"))
        result.figures[name] |= {"Kept MB": kept, PEAK: peak}
    result.expect_ratio("100,000 of 100M", "100,000 of 10M", "under", 1.1, PEAK)
    result.expect_ratio("1M of 100M", "100,000 of 100M", "at most", 12, PEAK)
    return result
