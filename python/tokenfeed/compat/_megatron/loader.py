"""Batches of Megatron's samples."""

import itertools
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from tokenfeed import _core
from tokenfeed._base import ConfigError
from tokenfeed._run import Batch, Contents, Feed, Filled
from tokenfeed._torch import Delivery
from tokenfeed.compat._feeding import ahead
from tokenfeed.compat._megatron.order import Samples


class Batching(NamedTuple):
    contents: Contents
    ranks: Callable[[], tuple[int, int]]  # The rank and the world size, from the first use on.
    delivery: Delivery

    @property
    def batch_size(self) -> int:
        return self.contents.settings.batch_size


def checked(samples: Samples, consumed_samples: int) -> Samples:
    if consumed_samples and consumed_samples >= samples.size:
        raise ConfigError(
            f"consumed_samples is {consumed_samples:,}, but the order has only {samples.size:,} "
            "samples. Check it, and the length of the run."
        )
    return samples


class SampleLoader:
    """An iterator of batches. A new loop continues it, or starts it again if it has ended.

    Args:
        samples: Gives the samples for a world size, on which dolomite's depend.
        finish: Changes each batch in place. It also gets the number of the batch's first sample.
        slowly: Whether `finish` takes so long that it should run ahead, on another thread.
    """

    def __init__(
        self,
        samples: Callable[[int], Samples],
        batching: Batching,
        consumed_samples: int = 0,
        finish: Callable[[Batch, int], None] = lambda batch, first: None,
        *,
        slowly: bool = False,
    ) -> None:
        self._samples, self._batching, self._first = samples, batching, consumed_samples
        self._finish, self._slowly = finish, slowly
        self._taken = 0
        self._feed: Feed[Batch] = Feed()

    def __len__(self) -> int:
        world_size = self._batching.ranks()[1]
        left = checked(self._samples(world_size), self._first).size - self._first
        return left // (self._batching.batch_size * world_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        if self._taken == len(self):
            self._taken = 0
        return iter(self.__next__, None)

    def __next__(self) -> Batch:
        with self._feed.lock:
            self._batching.ranks()  # It raises if torch.distributed has since given us another.
            batch = self._feed.next(self._taken, self._batches_from)
            self._taken += 1
            return batch

    def _batches_from(self, number: int) -> Generator[Batch, None, None]:
        # The generator must not refer to `self`, or the threads would outlive the loader.
        how, finish = self._batching, self._finish
        rank, world_size = how.ranks()
        first = self._first + number * how.batch_size * world_size
        has_targets = "targets" in how.contents.sides[0].values()
        rows = checked(self._samples(world_size), self._first).rows_from(
            first, end_with_target=has_targets
        )
        slicing = _core.Slicing(how.batch_size, rank, world_size, True, _core.UNLIMITED)
        firsts = itertools.count(first + rank * how.batch_size, how.batch_size * world_size)
        numbered = zip(how.delivery.start(rows, slicing, how.contents), firsts, strict=False)

        def finished(item: tuple[Filled, int]) -> Batch:
            finish(batch := item[0][0], item[1])
            return batch

        return ahead(finished, numbered) if self._slowly else (finished(item) for item in numbered)
