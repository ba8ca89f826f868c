"""Drop-ins for gigaGPT's data.py."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, Sampler

from tokenfeed._base import ConfigError, check
from tokenfeed._run import Contents, Feed, Filled, Run
from tokenfeed._torch import Ranks, ShardedDataLoader
from tokenfeed.compat._feeding import listed_run, open_tokens, settings_for

__all__ = ["NumpyMmapDataset", "Sharder", "get_dataloader"]

_Sample = tuple[npt.NDArray[np.int32], npt.NDArray[np.int32]]


class NumpyMmapDataset(Dataset[_Sample]):
    """Each sample is `sequence_length` tokens, and as labels the same span one token later."""

    def __init__(
        self, data_path: str | os.PathLike[str], sequence_length: int, *, dtype: Any = None
    ) -> None:
        self.sequence_length = check.integer(
            "sequence_length", sequence_length, 1, check.MAX_SEQ_LEN
        )
        self._corpus = open_tokens(data_path, dtype)

    def __len__(self) -> int:
        return max(self._corpus.num_tokens - 1, 0) // self.sequence_length

    def __getitem__(self, i: int) -> _Sample:
        if not 0 <= i < len(self):
            raise IndexError(f"there is no sample {i} among {len(self):,}.")
        start = int(i) * self.sequence_length
        tokens = self._corpus.tokens(start, start + self.sequence_length + 1).astype(np.int32)
        return tokens[:-1], tokens[1:]


class Sharder(Sampler[Any]):
    """Deals items out to the ranks in turn. A last round that doesn't reach all is left out."""

    def __init__(self, data_source: Any) -> None:
        self.data_source = data_source
        self._ranks = Ranks()

    @property
    def task_id(self) -> int:
        return self._ranks.get()[0]

    @property
    def num_tasks(self) -> int:
        return self._ranks.get()[1]

    def __iter__(self) -> Iterator[Any]:
        rounds = zip(*[iter(self.data_source)] * self.num_tasks, strict=False)
        return (items[self.task_id] for items in rounds)

    def __len__(self) -> int:
        return len(self.data_source) // self.num_tasks


class _Loader(ShardedDataLoader):
    """gigaGPT's DataLoader.

    It has the original's samplers, but doesn't iterate them: `__iter__` computes the same order for
    a whole epoch at once.
    """

    def __init__(self, dataset: NumpyMmapDataset, batch_size: int, seed: int, start: int) -> None:
        self._random = torch.Generator().manual_seed(seed)
        self._samples, self._rows, self._start = dataset, batch_size, start
        self._require_a_batch(1)
        settings_for(dataset.sequence_length, batch_size)  # It raises if a batch is too large.
        sampler = RandomSampler(dataset, generator=self._random)
        self._sharder = Sharder(BatchSampler(sampler, batch_size, drop_last=True))
        super().__init__(dataset, batch_sampler=self._sharder)

    def __iter__(self) -> Any:
        world_size = self._sharder.num_tasks
        self._require_a_batch(world_size)
        epochs, first = divmod(self._start, len(self))
        self._start = 0
        # Bring the generator to this epoch. Each earlier one drew two permutations; see `_epoch`.
        for _ in range(2 * epochs):
            self._permutation()
        order = self._permutation()[: len(self) * world_size * self._rows]
        own = order.reshape(-1, world_size, self._rows)[:, self._sharder.task_id].ravel()
        batches = self._epoch(functools.partial(self._run_from, own), first)
        return self._wrapped(batches, lambda count: first + count == len(self))

    def _require_a_batch(self, world_size: int) -> None:
        if len(self._samples) < self._rows * world_size:
            corpus = self._samples._corpus
            raise ConfigError(
                f"{corpus._paths[0]}: its {corpus.num_tokens:,} tokens make {len(self._samples):,} "
                f"samples, too few for a batch of {self._rows:,} on each of {world_size} rank(s). "
                "Lower batch_size or sequence_length."
            )

    def _permutation(self) -> npt.NDArray[np.int64]:
        return torch.randperm(len(self._samples), generator=self._random, device="cpu").numpy()

    def _run_from(self, samples: npt.NDArray[np.int64], batch: int) -> Run:
        length = self._samples.sequence_length
        starts = samples[batch * self._rows :, None] * length + (0, 1)
        sides = ({"inputs": "input_ids"}, {"labels": "input_ids"})
        contents = Contents(settings_for(length, self._rows, dtype="int32"), sides, (0, 0))
        return listed_run(self._samples._corpus._native, starts, length, contents)

    def _epoch(self, start: Callable[[int], Run], first: int) -> Iterator[list[torch.Tensor]]:
        feed, count = Feed[Filled](), len(self)
        for number in range(first, count):
            batch = feed.next(number, start)[0]
            if number + 1 == count:
                # torch's RandomSampler ends an epoch by drawing a permutation that it doesn't use.
                self._permutation()
            yield [batch["inputs"], batch["labels"]]


def get_dataloader(
    data_path: str | os.PathLike[str],
    sequence_length: int,
    batch_size: int,
    seed: int = 0,
    *,
    dtype: Any = None,
    start_step: int = 0,
) -> DataLoader[_Sample]:
    """Shuffled batches of inputs and labels, both int32.

    Args:
        dtype: The tokens' type, if the file has no header and is not uint16.
        start_step: For resuming: how many batches this rank has had, over all epochs.
    """
    return _Loader(
        NumpyMmapDataset(data_path, sequence_length, dtype=dtype),
        check.integer("batch_size", batch_size, 1, check.MAX_COUNT),
        check.integer("seed", seed, -(2**63), 2**64 - 1),
        check.integer("start_step", start_step, 0, check.MAX_COUNT),
    )
