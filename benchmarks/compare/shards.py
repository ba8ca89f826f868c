"""A corpus of many shards: reading it, with two cores and with one, and opening it."""

import ctypes
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compare import limits
from compare.data import EOS, ROWS, SEQ_LEN, Data
from compare.measure import Contender, Figures, in_turn
from compare.race import ROUNDS, Result, loader_entry, race, text_of
from tokenfeed import Corpus
from tokenfeed._tools import synthetic

MANY = 150_000


def _on_one_core(start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Threads that are started later inherit this."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    return start()


def speed(data: Data) -> Result:
    def limit(name: str, io: str) -> list[Contender]:
        start = partial(limits.of_rows, data, data.shards, io, 200)
        return [Contender(name, start, 200 * ROWS * SEQ_LEN, False)]

    assert data.limit
    corpus = partial(Corpus, data.shards[0].parent, eos_id=EOS)
    packed: dict[str, Any] = {"packing": "best_fit", "fields": "transformers"}
    [mapped] = loader_entry("mapped", corpus)
    entries = [
        limit("limit, mapped", "mmap"),
        [mapped],
        [replace(mapped, name="mapped, one core", start=partial(_on_one_core, mapped.start))],
        limit("limit, pread", "pread"),
        loader_entry("pread", partial(corpus, io="pread")),
        loader_entry("best_fit", corpus, **packed),
        loader_entry("best_fit, one file", text_of(data), **packed),
    ]
    result = race(data, "tokenfeed on 1,000 shards: shuffled concat unless noted", entries)
    result.versus("limit, mapped", 0.8, ours="mapped")
    result.versus("limit, mapped", 0.6, ours="mapped, one core")
    result.versus("limit, pread", 0.8, ours="pread")
    result.versus("best_fit, one file", 0.8, ours="best_fit")
    return result


def opening(data: Data) -> Result:
    def timed(count_tokens: Callable[[], int], _: int) -> Figures:
        started = time.perf_counter()
        assert count_tokens() == 100 * MANY
        return {"open_ms": 1e3 * (time.perf_counter() - started)}

    with tempfile.TemporaryDirectory(dir=data.folder) as folder:
        paths = [Path(folder, f"train_{i:06}.bin") for i in range(MANY)]
        for path in paths:
            synthetic.write_llmc(path, np.asarray(data.mapped()[:100]))
        os.sync()
        names, kept = (ctypes.c_char_p * MANY)(*map(bytes, paths)), []

        def ours() -> int:
            kept.append(Corpus(f"{folder}/train_*.bin", eos_id=EOS))  # Closing is not timed.
            return kept[-1].num_tokens

        bare = partial(data.limit.headers, names, ctypes.c_int64(MANY))
        figures = in_turn(
            {"limit": partial(timed, bare), "tokenfeed": partial(timed, ours)}, ROUNDS
        )
    result = Result(f"Opening {MANY:,} shards by a glob", figures)
    ratio = figures["limit"]["open_ms"] / figures["tokenfeed"]["open_ms"]
    result.targets.append(("the limit's time / tokenfeed's", ratio, 0.5))
    return result
