"""Reading from a cold page cache, beside plain parallel reads of the same ranges."""

import itertools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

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


def _plain(data: Data, ranges: list[tuple[int, int]], threads: int, _: int) -> Figures:
    def read(part: list[tuple[int, int]]) -> None:
        buffer = bytearray(max(size for _, size in ranges))
        with data.text.open("rb", buffering=0) as file:
            for start, size in part:
                os.preadv(file.fileno(), [memoryview(buffer)[:size]], start)

    _evict(data)
    share = -(-len(ranges) // threads)
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, [ranges[at : at + share] for at in range(0, len(ranges), share)]))
    return {"tokens_per_second": sum(n for _, n in ranges) / 2 / (time.perf_counter() - started)}


def trials(data: Data, *, shuffle: bool) -> dict[str, Callable[[int], Figures]]:
    with _loader(data, shuffle) as loader:
        if shuffle:
            rows = itertools.chain.from_iterable(map(loader.explain, range(len(loader))))
            ranges = [(2 * piece.offset, 2 * piece.length + 2) for row in rows for piece in row]
        else:  # One range, read a MiB at a time.
            ranges = [
                (at, 1 << 20) for at in range(0, 2 * len(loader) * ROWS * SEQ_LEN - 2**20, 2**20)
            ]
    return {
        "tokenfeed": partial(_ours, data, shuffle, "mmap"),
        "tokenfeed, pread": partial(_ours, data, shuffle, "pread"),
        **{f"plain reads, {n} thread(s)": partial(_plain, data, ranges, n) for n in (1, 4, 16)},
    }
