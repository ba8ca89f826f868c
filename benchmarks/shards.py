"""A corpus of many shards: reading it, with two cores and with one, and opening it.

Unlike the limit, tokenfeed confirms that each file that it has read is unchanged. Raise
`ulimit -n` well above 1,000: without descriptors to spare it checks by path, which is slower.
"""

import gc
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import limits
from benchmarks.harness.data import EOS, HEADER_BYTES, Data
from benchmarks.harness.race import ROUNDS, ours, race
from benchmarks.harness.result import TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch, in_turn
from tokenfeed import Corpus

MANY = scaled(20_000)


def speed(data: Data) -> Result:
    def on_one_core() -> Iterator[Any]:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Later threads inherit this.
        return mapped.start()

    shards = data.llmc("shards", np.array_split(data.mapped(), 1000))
    corpus = partial(Corpus, shards[0].parent, eos_id=EOS)
    packed: dict[str, Any] = {"packing": "best_fit", "fields": "transformers"}
    contenders = [
        limits.contender("limit, mapped", data, shards, "mmap"),
        mapped := ours("mapped", corpus),
        replace(mapped, name="mapped, one core", start=on_one_core),
        limits.contender("limit, pread", data, shards, "pread"),
        ours("pread", partial(corpus, io="pread")),
        ours("best_fit", corpus, **packed),
        ours("best_fit, one file", data.corpus, **packed),
    ]
    result = race(data, "tokenfeed on 1,000 shards: shuffled concat unless noted", contenders)
    result.expect_ratio("mapped", "limit, mapped", "at least", 1)
    result.expect_ratio("mapped, one core", "limit, mapped", "at least", 0.6)
    result.expect_ratio("pread", "limit, pread", "at least", 1)
    result.expect_ratio("best_fit", "best_fit, one file", "at least", 0.9)
    return result


def opening(data: Data) -> Result:
    """The Python loop is given the paths, and only reads each file's header."""

    def timed(count_tokens: Callable[[], int]) -> Figures:
        gc.collect()
        watch = Stopwatch()
        assert count_tokens() == 100 * MANY
        return {TIME: watch.ms()}

    def by_glob() -> int:
        kept.append(Corpus(f"{paths[0].parent}/train_*.bin", eos_id=EOS))  # Closing is not timed.
        return kept[-1].num_tokens

    def by_loop() -> int:
        tokens = 0
        for path in names:
            with open(path, "rb") as file:
                tokens += struct.unpack_from("<3i", file.read(HEADER_BYTES))[2]
        return tokens

    kept: list[Corpus] = []
    paths = data.llmc("many", [data.mapped()[:100]] * MANY)
    names = list(map(str, paths))
    trials = {"Python loop": partial(timed, by_loop), "tokenfeed": partial(timed, by_glob)}
    result = Result(f"Opening {MANY:,} shards by a glob", in_turn(trials, ROUNDS, fork=True))
    result.expect_ratio("tokenfeed", "Python loop", "at most", 2.5, TIME)
    return result
