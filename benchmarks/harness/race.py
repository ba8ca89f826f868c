"""Races streams of batches against each other, each run in a process of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness.data import BATCH, ROWS, Data, loader_of
from benchmarks.harness.process import children, cpu_seconds, isolated, megabytes
from benchmarks.harness.result import FIRST_BATCH, RATE, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch, in_turn, waits_ms
from tokenfeed import Blend, Corpus

ROUNDS = 5
CPU, PRIVATE = "CPU ns/token", "Private MB"
_TIMED_MS = scaled(1000)


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[], Iterator[Any]]  # Batches without end, from unopened files.
    tokens_per_batch: float = BATCH  # That are not padding, on average.
    is_loader: bool = True  # Or else there is no waiting for a batch to speak of.
    passes: int = 0  # Timed batches at least, for those that do their work in bursts.


def ours(name: str, source: Callable[[], Corpus | Blend], **options: Any) -> Contender:
    tallies = loader_of(source(), repeat=True, **options).audit().values()
    per_row = sum(tally["tokens"] for tally in tallies) / sum(tally["rows"] for tally in tallies)
    tokens = per_row * options.get("batch_size", ROWS)
    return Contender(name, lambda: iter(loader_of(source(), repeat=True, **options)), tokens)


def waits(batches: Iterator[Any], steps: int = 500) -> Figures:
    median, p99 = 1e3 * np.quantile(waits_ms(batches, steps, 0.002), [0.5, 0.99])
    return {"Median wait, µs": median, "p99 wait, µs": p99}


def _take_for(batches: Iterator[Any], ms: float, at_least: int = 0) -> int:
    count, watch = 0, Stopwatch()
    while watch.ms() < ms or count < at_least:
        next(batches)
        count += 1
    return count


def measure(data: Data, contender: Contender, with_waits: bool) -> Figures:
    def private() -> float:
        return megabytes("Private_Dirty", ["self", *children()], "smaps_rollup")

    torch.set_num_threads(1)  # More only slow the peers' small copies down.
    data.warm()
    before, watch = private(), Stopwatch()
    batches = contender.start()
    next(batches)
    first_batch, peak = watch.ms(), private()
    _take_for(batches, 0 if contender.passes else _TIMED_MS / 2)
    cpu, watch = Stopwatch(cpu_seconds), Stopwatch()
    tokens = _take_for(batches, _TIMED_MS, contender.passes) * contender.tokens_per_batch
    speed = {RATE: watch.rate(tokens), FIRST_BATCH: first_batch}
    costs = {CPU: 1e6 * cpu.ms() / tokens, PRIVATE: max(peak, private()) - before}
    return speed | (waits(batches) if with_waits and contender.is_loader else {}) | costs


def fastest(data: Data, variants: list[Contender]) -> Contender:
    """Of one loader at several worker counts."""
    return max(variants, key=lambda each: isolated(partial(measure, data, each, False))[RATE])


def race(data: Data, title: str, contenders: list[Contender]) -> Result:
    """Waits are measured only in the first round."""
    first = {each.name: partial(measure, data, each, True) for each in contenders}
    later = {each.name: partial(measure, data, each, False) for each in contenders}
    return Result(title, in_turn(first, ROUNDS, fork=True, later=later))
