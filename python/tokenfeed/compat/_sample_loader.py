"""Batches of Megatron's samples."""

import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tokenfeed import _core
from tokenfeed._errors import ConfigError
from tokenfeed._feed import Batch, Delivery, Feed
from tokenfeed._fields import Contents
from tokenfeed.compat._feeding import Cursor, ahead
from tokenfeed.compat._megatron_order import Samples


@dataclass(frozen=True)
class Batching:
    contents: Contents
    batch_size: int
    rank: int
    world_size: int
    delivery: Delivery


@dataclass(frozen=True)
class _Plan:
    samples: Samples
    batching: Batching
    first: int

    def row_of(self, batch: int) -> int:
        """The place in the order of that global batch's first sample."""
        return self.first + batch * self.batching.batch_size * self.batching.world_size

    def feed_from(self, batch: int) -> Feed:
        how = self.batching
        has_targets = "targets" in how.contents.sides[0].values()
        rows = self.samples.rows_from(self.row_of(batch), end_with_target=has_targets)
        slicing = _core.Slicing(how.batch_size, how.rank, how.world_size, True, _core.UNLIMITED)
        return Feed(rows, slicing, how.contents, how.batch_size, how.delivery)


class SampleLoader:
    """An iterator that a new loop continues, or starts again once it has ended.

    `finish(batch, place of its first sample)` changes each batch; if `slowly`, on another thread.
    """

    def __init__(
        self,
        samples: Samples,
        batching: Batching,
        consumed_samples: int = 0,
        finish: Callable[[Batch, int], None] | None = None,
        *,
        slowly: bool = False,
    ) -> None:
        if consumed_samples and consumed_samples >= samples.size:
            raise ConfigError(
                f"consumed_samples is {consumed_samples:,}, but the order has only "
                f"{samples.size:,} samples. Check it, and the length of the run."
            )
        self._plan = _Plan(samples, batching, consumed_samples)
        self._finish, self._slowly = finish, slowly
        self._taken = 0
        self._batches: Iterator[Batch] | None = None
        self._process = os.getpid()
        self._locks: dict[int, threading.RLock] = {}  # By process: a fork may find one held.

    def __len__(self) -> int:
        plan = self._plan
        return (plan.samples.size - plan.first) // (plan.row_of(1) - plan.first)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        if self._taken == len(self):
            self._taken, self._batches = 0, None
        return iter(self.__next__, None)

    def __next__(self) -> Batch:
        process = os.getpid()
        with self._locks.setdefault(process, threading.RLock()):
            batches, self._batches = self._batches, None  # After an error, it starts again here.
            if batches is None or self._process != process:
                batches, self._process = self._from(self._taken), process
            batch = next(batches)
            self._batches = batches
            self._taken += 1
            return batch

    def _from(self, taken: int) -> Iterator[Batch]:
        plan, finish = self._plan, self._finish
        batches: Iterator[Any] = iter(Cursor(plan.feed_from, taken).next, None)
        if finish is None:
            return batches

        def finished(numbered: tuple[int, Batch]) -> Batch:
            number, batch = numbered
            finish(batch, plan.row_of(number) + plan.batching.rank * plan.batching.batch_size)
            return batch

        return (ahead if self._slowly else map)(finished, enumerate(batches, taken))
