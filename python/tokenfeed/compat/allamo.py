"""A drop-in for ALLaMo's data loader."""

import os
from typing import Any

import numpy as np
import torch

from tokenfeed._base import ConfigError, ShardError, check, warn
from tokenfeed._run import Batch, Feed, Filled
from tokenfeed._torch import Delivery
from tokenfeed.compat._allamo import batches, files
from tokenfeed.compat._feeding import settings_for

__all__ = ["AllamoDataLoader"]

_DEFAULTS = {
    "data_dir": "data",
    "dataset_train_file_prefix": "train.",
    "dataset_validation_file_prefix": "val.",
    "dataset_train_processed_files_count": 0,
    "block_size": 1024,
    "batch_size": 64,
    "dataset_seq_train": True,
    "batch_size_initial": 2,
    "batch_size_max_iter": 2000,
    "ignore_index": -100,
    "pad_token_id": -1,
    "training_type": "pre",
    "device": "cuda",
}


def _field(config: Any, name: str) -> Any:
    return getattr(config, name, _DEFAULTS.get(name))


def _integer(config: Any, name: str, low: int, high: int = check.MAX_COUNT) -> int:
    return check.integer(name, _field(config, name), low, high)


def _find_files(config: Any, split: str) -> list[str]:
    if listed := _field(config, f"dataset_{split}_files"):
        return sorted(listed.split(","))
    if not _field(config, "dataset"):
        return []
    folder = os.path.join(_field(config, "data_dir"), config.dataset)
    prefix = _field(config, f"dataset_{split}_file_prefix") or ""
    try:
        names = [name for name in os.listdir(folder) if not name.startswith(".")]
    except OSError as error:
        if split != "train" and _field(config, "dataset_train_files"):
            return []
        raise ShardError(
            f"{folder}: cannot be listed ({error.strerror}). Check data_dir."
        ) from None
    chosen = (n for n in names if n.startswith(prefix) and n.endswith((".bin", ".pt", ".alm")))
    return sorted(os.path.join(folder, name) for name in chosen)


class _Split:
    """The files of a split. A trainer saves and restores `processed_files`."""

    def __init__(self, paths: list[str], settings: files.Settings, *, holds_all: bool) -> None:
        self.dataset_files = paths
        self.processed_files: list[str] = []
        self._settings, self._holds_all = settings, holds_all
        self._loaded: list[files.Samples] = []

    def __len__(self) -> int:
        return sum(samples.count for samples in self._loaded)

    def has_data(self) -> bool:
        return bool(self._loaded)

    def load_next_dataset(self) -> bool:
        """Goes on to the next file that has a sample for every rank, if there is one."""
        self._loaded = []
        for path in self.dataset_files:
            if path in self.processed_files or (self._loaded and not self._holds_all):
                continue
            samples = files.load(path, self._settings)
            self.processed_files.append(path)
            if samples.count:
                self._loaded.append(samples)
            else:
                warn(f"{path}: it is skipped, as it has less than one sample for each rank.")
        return self.has_data()

    def _start_again(self) -> None:
        self.processed_files.clear()
        if not self.load_next_dataset():
            raise ShardError(
                f"{self.dataset_files[0]}: no file of this split has a sample for each of the "
                f"{self._settings.world_size} rank(s). Lower block_size, or add data."
            )

    def _drawn(self, count: int) -> Batch:
        if not self.has_data():
            self._start_again()
        indices = torch.randint(len(self), (count,), device="cpu").numpy()
        if len(self._loaded) == 1:
            return batches.gathered(self._loaded[0], indices)
        ends = np.cumsum([samples.count for samples in self._loaded])
        owners = np.searchsorted(ends, indices, side="right")
        parts = [
            batches.gathered(samples, indices[owners == i] - (ends[i] - samples.count))
            for i, samples in enumerate(self._loaded)
            if i in owners
        ]
        return batches.joined(parts, self._settings)


class AllamoDataLoader:
    """Batches for pre-training, SFT or DPO. `config` has the fields of AllamoConfiguration.

    A trainer may set `epoch`, `dataset_offset`, `batch_size` and `train_dataset.processed_files`.
    """

    def __init__(self, config: Any, rank: int | None = None, world_size: int | None = None) -> None:
        self.config = config
        self.rank, self.world_size = check.ranks(
            rank or 0, 1 if world_size is None else world_size, ("rank", "world_size")
        )
        self.epoch = 0
        self.batch_size = _integer(config, "batch_size", 1)
        if _field(config, "batch_size_schedule"):
            config.batch_size_max = self.batch_size
            self.batch_size = _integer(config, "batch_size_initial", 1)
            _integer(config, "batch_size_max_iter", 1)
        self.dataset_offset = 0
        if _field(config, "dataset_seq_train") and _field(config, "dataset_seq_train_start"):
            self.dataset_offset = _integer(config, "dataset_seq_train_start", 0)

        training_type = _field(config, "training_type")
        check.choice("training_type", training_type, ("pre", "sft", "dpo"))
        self._settings = files.Settings(
            _integer(config, "block_size", 1, check.MAX_SEQ_LEN),
            _integer(config, "ignore_index", -(2**31), 2**31 - 1),
            _integer(config, "pad_token_id", -(2**31), 2**31 - 1),
            bool(_field(config, "weighted_loss")),
            training_type,
            self.rank,
            self.world_size,
            Delivery(settings_for(device=_field(config, "device"))),
        )
        if not (paths := _find_files(config, "train")):
            prefix = _field(config, "dataset_train_file_prefix")
            raise ConfigError(
                "there is no training file. Set dataset_train_files, or data_dir and dataset to a "
                f"folder of .bin, .pt or .alm files named {prefix}*."
            )
        self.train_dataset = _Split(paths, self._settings, holds_all=False)
        self.train_dataset.processed_files = paths[
            : _integer(config, "dataset_train_processed_files_count", 0)
        ]
        paths = _find_files(config, "validation")
        self.val_dataset = _Split(paths, self._settings, holds_all=True) if paths else None
        self.splits = ["train", "val"] if paths else ["train"]
        self._feed = Feed[Filled]()

    def load_datasets(self) -> None:
        """Opens the first training file that is not yet processed, and the validation files."""
        if not self.train_dataset.load_next_dataset():
            self.train_dataset._start_again()
            self.epoch += 1
        if self.val_dataset is not None:
            self.val_dataset.processed_files.clear()
            self.val_dataset.load_next_dataset()

    def get_splits(self) -> list[str]:
        return self.splits

    def get_num_loaded_files(self) -> int:
        return len(self.train_dataset.processed_files)

    def get_batch(self, split: str = "train", random_samples: bool = False) -> Batch:
        """The next training batch.

        For validation, with `random_samples`, or if `dataset_seq_train` is off, the samples are
        drawn at random, with torch's global generator.
        """
        rows = check.integer(
            "batch_size", self.batch_size, 1, check.MAX_BATCH_TOKENS // self._settings.block_size
        )
        self.dataset_offset = check.integer(
            "dataset_offset", self.dataset_offset, 0, check.MAX_COUNT
        )
        if not self.train_dataset.has_data():
            self.load_datasets()
        dataset = (
            self.train_dataset if split == "train" or self.val_dataset is None else self.val_dataset
        )
        if split != "train" or random_samples:
            batch = dataset._drawn(rows)
        elif _field(self.config, "dataset_seq_train"):
            batch = self._next_in_order(rows)
        elif len(dataset.dataset_files) == 1:
            batch = dataset._drawn(rows)
        else:  # A file's turn ends when as many samples have been drawn as it has.
            self._leave_finished_file()
            batch = dataset._drawn(rows)
            self.dataset_offset += rows
        return batches.completed(batch, self._settings, dataset.processed_files[-1])

    def update_batch_size(self, iter_num: int) -> int:
        """Adds a row whenever `iter_num` is a multiple of a hundredth of `batch_size_max_iter`."""
        config = self.config
        if _field(config, "batch_size_schedule") and self.batch_size < config.batch_size_max:
            self.batch_size += 100 * iter_num % _field(config, "batch_size_max_iter") == 0
        return self.batch_size

    def _next_in_order(self, rows: int) -> Batch:
        parts = []
        while rows:
            self._leave_finished_file()
            [samples] = self.train_dataset._loaded
            count = min(rows, samples.count - self.dataset_offset)
            parts.append(batches.consecutive(self._feed, samples, self.dataset_offset, count))
            self.dataset_offset += count
            rows -= count
        return batches.joined(parts, self._settings)

    def _leave_finished_file(self) -> None:
        dataset = self.train_dataset
        if self.dataset_offset < len(dataset):
            return
        self.dataset_offset = 0
        if len(dataset.dataset_files) == 1:
            self.epoch += 1
        elif not dataset.load_next_dataset():
            dataset._start_again()
            self.epoch += 1
