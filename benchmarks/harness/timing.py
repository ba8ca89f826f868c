"""Clocks, and the medians of trials that take turns."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from benchmarks.harness.process import isolated
from benchmarks.harness.result import RANGE, RATE, TIME, Figures
from benchmarks.harness.sizes import scaled

Trials: TypeAlias = Mapping[str, Callable[[], Figures]]


class Stopwatch:
    """It starts when it is made."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._started = clock, clock()

    def ms(self) -> float:
        return 1e3 * (self._clock() - self._started)

    def rate(self, tokens: float) -> float:
        """In M tokens/s."""
        return tokens / self.ms() / 1e3


def milliseconds(call: Callable[[], object]) -> float:
    watch = Stopwatch()
    call()
    return watch.ms()


def time_to_drain(batches: Iterable[Any]) -> Figures:
    return {TIME: milliseconds(lambda: sum(1 for _ in batches))}


def waits_ms(batches: Iterator[Any], steps: int, step_seconds: float) -> list[float]:
    """In next(), when a training step that releases the GIL comes between the calls."""
    found = []
    for _ in range(scaled(steps)):
        time.sleep(step_seconds)
        watch = Stopwatch()
        batch = next(batches)
        found.append(watch.ms())
        del batch
    return found


def in_turn(
    trials: Trials, rounds: int, *, fork: bool = False, later: Trials | None = None
) -> dict[str, Figures]:
    """The medians of each trial's figures, and the range of its rate.

    With `fork`, each run has a process of its own. `later` replaces `trials` after the first round.
    """
    os.sync()  # Now, so that writing the data slows no trial.
    runs: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in trials}
    for number in range(scaled(rounds, 1)):
        for name, trial in (later if later and number else trials).items():
            for column, figure in (isolated(trial) if fork else trial()).items():
                runs[name][column].append(figure)
    summary = {}
    for name, columns in runs.items():
        summary[name] = {column: statistics.median(each) for column, each in columns.items()}
        if rates := columns.get(RATE):
            summary[name].update(zip(RANGE, (min(rates), max(rates)), strict=True))
    return summary


def medians(trial: Callable[[], Figures], rounds: int) -> Figures:
    """Of one trial that runs again and again."""
    return in_turn({"": trial}, rounds)[""]
