"""Reading from a cold page cache, beside plain parallel reads that widen the same tokens."""

import itertools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from compare import limits
from compare.data import ROWS, SEQ_LEN, Data
from compare.measure import Figures
from tokenfeed import Corpus, Loader


def _evict(data: Data) -> None:
    with data.text.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _loader(data: Data, shuffle: bool, io: str = "auto") -> Loader:
    corpus = Corpus(data.text, dtype="uint16", io=io)
    # Shuffled, only a tenth: in a whole epoch, most rows would find their pages read already.
    steps = data.size // (ROWS * SEQ_LEN) // (10 if shuffle else 1)
    return Loader(corpus, seq_len=SEQ_LEN, batch_size=ROWS, shuffle=shuffle, num_batches=steps)


def _ours(data: Data, shuffle: bool, io: str, _: int) -> Figures:
    _evict(data)
    started = time.perf_counter()
    loader = _loader(data, shuffle, io)
    for _batch in loader:
        pass
    return {"tokens_per_second": loader.stats()["tokens"] / (time.perf_counter() - started)}


def _plain(data: Data, starts: list[int], rows_each: int, threads: int, _: int) -> Figures:
    def read(part: Any) -> None:
        with data.text.open("rb", buffering=0) as file:
            reads = np.column_stack([np.full(len(part), file.fileno()), 2 * part])
            limits.read_rows(data, reads, rows_each, limits.Batch())

    _evict(data)
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, np.array_split(starts, threads)))
    tokens = len(starts) * rows_each * SEQ_LEN
    return {"tokens_per_second": tokens / (time.perf_counter() - started)}


def trials(data: Data, *, shuffle: bool) -> dict[str, Callable[[int], Figures]]:
    assert data.limit
    rows_each = 1 if shuffle else 256  # In order, a MiB at a time.
    with _loader(data, shuffle) as loader:
        if shuffle:
            rows = itertools.chain.from_iterable(map(loader.explain, range(len(loader))))
            starts = [row[0].offset for row in rows]
        else:
            starts = list(range(0, len(loader) * ROWS * SEQ_LEN, rows_each * SEQ_LEN))[:-1]
    plain = partial(_plain, data, starts, rows_each)
    return {
        "tokenfeed": partial(_ours, data, shuffle, "mmap"),
        "tokenfeed, pread": partial(_ours, data, shuffle, "pread"),
        **{f"plain reads, {n} thread(s)": partial(plain, n) for n in (1, 4, 16)},
    }
