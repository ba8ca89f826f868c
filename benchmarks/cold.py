"""Reading from a cold page cache, beside plain parallel reads that widen the same tokens."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from benchmarks import limits
from benchmarks.harness.data import BATCH, SEQ_LEN, Data, loader_of
from benchmarks.harness.race import ROUNDS
from benchmarks.harness.result import RATE, Figures, Result
from benchmarks.harness.timing import Stopwatch, in_turn
from tokenfeed import Corpus, Loader


def _evict(data: Data) -> None:
    with data.text.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _loader(data: Data, shuffle: bool, io: str = "auto") -> Loader:
    # Shuffled, only a tenth: in a whole epoch, most rows would find their pages read already.
    steps = data.size // BATCH // (10 if shuffle else 1)
    return loader_of(Corpus(data.text, dtype="uint16", io=io), shuffle=shuffle, num_batches=steps)


def _ours(data: Data, shuffle: bool, io: str, *, is_cold: bool = True) -> Figures:
    _evict(data) if is_cold else data.warm()
    watch = Stopwatch()
    for _batch in (loader := _loader(data, shuffle, io)):
        pass
    return {RATE: watch.rate(loader.stats()["tokens"])}


def _plain(data: Data, starts: list[int], rows_each: int, threads: int) -> Figures:
    def read(part: Any) -> None:
        with data.text.open("rb", buffering=0) as file:
            reads = np.column_stack([np.full(len(part), file.fileno()), 2 * part])
            limits.read_rows(data, reads, rows_each, limits.Batch())

    _evict(data)
    watch = Stopwatch()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, np.array_split(starts, threads)))
    return {RATE: watch.rate(len(starts) * rows_each * SEQ_LEN)}


def _compare(data: Data, *, shuffle: bool) -> Result:
    assert data.limit
    rows_each = 1 if shuffle else 256  # In order, a MiB at a time.
    with _loader(data, shuffle) as loader:
        if shuffle:
            rows = itertools.chain.from_iterable(map(loader.explain, range(len(loader))))
            starts = [row[0].offset for row in rows]
        else:
            starts = list(range(0, len(loader) * BATCH, rows_each * SEQ_LEN))[:-1]
    plain = partial(_plain, data, starts, rows_each)
    trials = {
        "tokenfeed": partial(_ours, data, shuffle, "mmap"),
        "tokenfeed, pread": partial(_ours, data, shuffle, "pread"),
        "tokenfeed, from a warm cache": partial(_ours, data, shuffle, "mmap", is_cold=False),
        **{f"plain reads ({n} threads)": partial(plain, n) for n in (1, 4, 16)},
    }
    title = f"Cold page cache, {'shuffled' if shuffle else 'in order'}"
    result = Result(title, in_turn(trials, ROUNDS, fork=True))
    # In order there is no target: plain reads can be as quick as tokenfeed is from a warm cache.
    if shuffle:
        result.expect_ratio("tokenfeed", "plain reads", "at least", 0.8)
    return result


shuffled, in_order = partial(_compare, shuffle=True), partial(_compare, shuffle=False)
