"""Drop-ins for higgsfield's loader, sampler and datasets."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, default_collate

from tokenfeed._base import ConfigError, extras
from tokenfeed._run import Batch, Contents
from tokenfeed._settings.fields import IGNORE
from tokenfeed._torch import Ranks, ShardedDataLoader
from tokenfeed.compat._feeding import ahead, for_another_thread, in_memory, listed_run, settings_for
from tokenfeed.compat._higgsfield_datasets import (
    ChatCompletionDataset,
    CompletionDataset,
    LMDataset,
    Tokenised,
    TorchCompletionDataset,
    TorchLMDataset,
    TorchMultiTurnDataset,
    chat_to_prompt,
)

__all__ = [
    "ChatCompletionDataset",
    "CompletionDataset",
    "HiggsfieldSampler",
    "LMDataset",
    "LlamaLoader",
    "TorchCompletionDataset",
    "TorchLMDataset",
    "TorchMultiTurnDataset",
    "chat_to_prompt",
]

_DEFAULT_TOKENIZER = "meta-llama/Llama-2-7b-hf"
_DEFAULT_LENGTH = 2048
_SIDES = ({"input_ids": "input_ids", "attention_mask": "attention_mask"}, {"labels": "input_ids"})
_EXAMPLES_AT_ONCE = 64


class HiggsfieldSampler(DistributedSampler[int]):
    """torch's DistributedSampler, which moves to the next epoch by itself after a whole one."""

    _ranks: Ranks | None = None  # A sampler from an older pickle has its ranks already.

    def __init__(
        self, dataset: Any, shuffle: bool = True, seed: int = 0, drop_last: bool = False
    ) -> None:
        self._ranks = Ranks()
        rank, world_size = self._ranks.guess()
        super().__init__(dataset, world_size, rank, shuffle, seed, drop_last)
        self._guessed = (rank, world_size)
        self._finished = False

    def __len__(self) -> int:
        self._settle_ranks()
        return super().__len__()

    def _settle_ranks(self) -> None:
        """Takes the ranks of a process group that was made after this sampler."""
        if self._ranks and (ranks := self._ranks.get()) != self._guessed:
            epoch, self._guessed = self.epoch, ranks
            super().__init__(self.dataset, *ranks[::-1], self.shuffle, self.seed, self.drop_last)
            self.epoch = epoch

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._finished = epoch, False

    def __iter__(self) -> Iterator[int]:
        indices = self._begin_epoch()
        for count, index in enumerate(indices, 1):
            self._finished = count == len(indices)
            yield index

    def _begin_epoch(self) -> list[int]:
        # Move on only if the last epoch was finished. If every start did, a rank that only peeks at
        # a batch would get an epoch ahead of the others.
        self.set_epoch(self.epoch + self._finished)
        self._settle_ranks()
        return list(super().__iter__())


class LlamaLoader(ShardedDataLoader):
    """Batches of `input_ids`, `labels` and `attention_mask`, from prompts and completions.

    Without workers, a thread tokenises ahead. `max_words` and `batch_size` are the names that
    higgsfield's README and tutorial use for `max_sequence_length` and `batch_size_per_gpu`.
    """

    def __init__(
        self,
        dataset: Any,
        tokenizer: Any = None,
        max_sequence_length: int = _DEFAULT_LENGTH,
        batch_size_per_gpu: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        num_workers: int = 0,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        max_words: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        length = max_sequence_length if max_words is None else max_words
        if not isinstance(dataset, Tokenised):
            tokenizer = _default_tokenizer() if tokenizer is None else tokenizer
            dataset = TorchCompletionDataset(dataset, tokenizer, length)
        elif length not in (_DEFAULT_LENGTH, dataset.max_sequence_length):
            raise ConfigError(
                f"max_sequence_length is {length}, but the dataset has its own, "
                f"{dataset.max_sequence_length}. Leave it out."
            )
        self._tokenised: Tokenised = dataset
        self._order = HiggsfieldSampler(dataset, shuffle, seed, drop_last)
        rows = batch_size_per_gpu if batch_size is None else batch_size
        self._rows = settings_for(dataset.max_sequence_length, rows).batch_size
        super().__init__(
            dataset,
            batch_size=self._rows,
            sampler=self._order,
            num_workers=num_workers,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )

    def __iter__(self) -> Any:
        is_plain = not self._tokenised._is_customised and self.collate_fn is default_collate
        batches = self._from_core() if is_plain and not self.num_workers else super().__iter__()
        return self._wrapped(self._counted(batches), lambda count: count == len(self))

    def _counted(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Passes batches on, and marks the epoch as finished when its last one is handed out.

        The sampler is read ahead, so by itself it would mark the epoch too early.
        """
        for number, batch in enumerate(batches, 1):
            self._order._finished = number == len(self)
            yield batch

    def _from_core(self) -> Iterator[Batch]:
        indices = self._order._begin_epoch()[: len(self) * self._rows]
        step = self._rows * -(-_EXAMPLES_AT_ONCE // self._rows)
        chunks = (indices[at : at + step] for at in range(0, len(indices), step))
        items = (list(map(self._tokenised._fetch, chunk)) for chunk in chunks)
        twin = copy.copy(self._tokenised)
        twin.tokenizer = for_another_thread(twin.tokenizer)
        pinned = self.pin_memory and torch.cuda.is_available()
        for batches in ahead(functools.partial(self._batches, twin), items):
            for batch in batches:
                # Pin here: on the tokenising thread, the current CUDA device would be GPU 0.
                yield {key: value.pin_memory() for key, value in batch.items()} if pinned else batch

    def _batches(self, dataset: Tokenised, items: list[Any]) -> list[Batch]:
        columns = [column for example in dataset._examples(items) for column in example]
        lengths = np.array([len(column) for column in columns])
        tokens = np.fromiter(itertools.chain.from_iterable(columns), np.int64, lengths.sum())
        run = listed_run(
            in_memory("the examples", tokens),
            (np.cumsum(lengths) - lengths).reshape(-1, 2),
            lengths.reshape(-1, 2),
            Contents(settings_for(dataset.max_sequence_length, self._rows), _SIDES, (0, IGNORE)),
        )
        return [
            {
                "input_ids": batch["input_ids"][:rows],
                "labels": batch["labels"][:rows],
                "attention_mask": batch["attention_mask"][:rows].float(),
            }
            for batch, rows, *_ in run
        ]


def _default_tokenizer() -> Any:
    transformers = extras.require("transformers", "the default tokenizer")
    try:
        return transformers.AutoTokenizer.from_pretrained(_DEFAULT_TOKENIZER)
    except OSError as error:
        raise ConfigError(
            f"tokenizer was left out, and the default, {_DEFAULT_TOKENIZER}, can't be loaded "
            f"({' '.join(str(error).split())[:300]}). Pass a tokenizer."
        ) from None
