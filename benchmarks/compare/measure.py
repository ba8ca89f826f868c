"""Times a stream of batches, each time in a process of its own."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from memory_use import family, megabytes

_Result = TypeVar("_Result")

SECONDS = 1.0
STEP_SECONDS = 0.002
STEPS = 500


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[], Iterator[Any]]  # Batches without end, from unopened files.
    tokens_per_batch: float  # That are not padding, on average.
    is_loader: bool = True  # Or else there is no waiting for a batch to speak of.
    passes: int = 0  # Timed batches at least, for those that do their work in bursts.


Figures: TypeAlias = dict[str, float]


def isolated(function: Callable[[], _Result]) -> _Result:
    """Runs it in a forked child, and ends whatever that started."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def work() -> None:
        os.setpgid(0, 0)
        writer.send(function())
        os.killpg(0, signal.SIGKILL)

    child = context.Process(target=work)
    child.start()
    writer.close()
    try:
        result: _Result = reader.recv()
        return result
    finally:
        child.join()


def cpu_seconds() -> float:
    """Of this process's threads, and of its workers."""
    total = time.process_time()
    for pid in family(os.getpid())[1:]:
        with contextlib.suppress(OSError):
            ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
            total += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return total


def _taken_in(batches: Iterator[Any], seconds: float, at_least: int = 0) -> tuple[int, float]:
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or count < at_least:
        next(batches)
        count += 1
    return count, elapsed


def measure(contender: Contender, *, with_waits: bool) -> Figures:
    def own_megabytes() -> float:
        return megabytes(family(os.getpid()), "Private_Dirty") - before

    before = megabytes([os.getpid()], "Private_Dirty")
    started = time.perf_counter()
    batches = contender.start()
    next(batches)
    figures = {"first_batch_ms": 1e3 * (time.perf_counter() - started)}
    peak = own_megabytes()
    _taken_in(batches, 0 if contender.passes else SECONDS / 2)
    cpu = cpu_seconds()
    count, elapsed = _taken_in(batches, SECONDS, contender.passes)
    tokens = count * contender.tokens_per_batch
    figures["cpu_ns_per_token"] = 1e9 * (cpu_seconds() - cpu) / tokens
    figures["tokens_per_second"] = tokens / elapsed
    figures["private_mb"] = max(peak, own_megabytes())
    if with_waits and contender.is_loader:
        figures |= waits(batches)
    return figures


def waits(batches: Iterator[Any], steps: int = STEPS) -> Figures:
    """In next(), when a training step that releases the GIL comes between the calls."""
    found = []
    for _ in range(steps):
        time.sleep(STEP_SECONDS)
        started = time.perf_counter()
        batch = next(batches)
        found.append(1e6 * (time.perf_counter() - started))
        del batch
    return {
        "median_wait_us": statistics.median(found),
        "p99_wait_us": float(np.quantile(found, 0.99)),
    }


def fastest(variants: list[Contender]) -> Contender:
    """Of one loader at several worker counts."""
    if len(variants) == 1:
        return variants[0]
    return max(
        variants, key=lambda c: isolated(lambda: measure(c, with_waits=False))["tokens_per_second"]
    )


def in_turn(trials: Mapping[str, Callable[[int], Figures]], rounds: int) -> dict[str, Figures]:
    """The medians of each trial's figures, and the range of its rate. A trial is told its round."""
    runs: dict[str, list[Figures]] = {name: [] for name in trials}
    for number in range(rounds):
        for name, trial in trials.items():
            runs[name].append(isolated(lambda: trial(number)))  # noqa: B023
    summary = {}
    for name, found in runs.items():
        values = {key: [run[key] for run in found if key in run] for key in found[0]}
        summary[name] = {key: statistics.median(each) for key, each in values.items()}
        if rates := values.get("tokens_per_second"):
            summary[name] |= {"slowest": min(rates), "fastest": max(rates)}
    return summary
