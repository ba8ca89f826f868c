"""One rank's samples of one ALLaMo file."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError
from tokenfeed._formats.documents import Numbers
from tokenfeed._run import Batch, Contents, Run
from tokenfeed._torch import Delivery
from tokenfeed.compat._allamo import alm
from tokenfeed.compat._feeding import in_memory, listed_run, open_tokens, settings_for

_Columns: TypeAlias = dict[str, npt.NDArray[Any]]

PAIR_KEYS = ("chosen_input_ids", "chosen_target_ids", "rejected_input_ids", "rejected_target_ids")
LOGPS_KEYS = ("reference_chosen_logps", "reference_rejected_logps")
NO_POSITION = -1


@dataclass(frozen=True)
class Settings:
    block_size: int
    ignore_index: int
    pad_token_id: int  # Negative for no padding.
    weighted_loss: bool
    training_type: str
    rank: int
    world_size: int
    delivery: Delivery

    def pad_for(self, key: str) -> int:
        if key.endswith("input_ids"):
            return max(self.pad_token_id, 0)
        if key.endswith("target_ids"):
            return self.ignore_index
        return NO_POSITION if key == "input_pos" else 0


class Samples(ABC):
    count: int  # The samples on this rank. Zero if the file has fewer samples than there are ranks.

    @abstractmethod
    def run(self, indices: Numbers, batch_size: int) -> Run: ...

    def finish(self, batch: Batch, indices: Numbers) -> Batch:
        """Turns a batch from `run` into one with just the keys that these samples have.

        On padding, its `input_pos` is NO_POSITION.
        """
        return batch


class _Windows(Samples):
    """Flat tokens, cut into samples of block_size + 1 that don't overlap.

    Every rank gets as many samples, so the last ones wrap around to the start of the file.
    """

    def __init__(self, corpus: _core.Corpus, settings: Settings) -> None:
        self._corpus, self._settings = corpus, settings
        step = settings.world_size * (settings.block_size + 1)
        self.count = -(-corpus.num_tokens // step) if corpus.num_tokens >= step else 0

    def run(self, indices: Numbers, batch_size: int) -> Run:
        settings, total = self._settings, self._corpus.num_tokens
        size = settings.block_size + 1
        starts = (indices * settings.world_size + settings.rank) * size % total
        lengths = np.minimum(size, total - starts)
        keys = {"input_ids": "input_ids", "target_ids": "targets"}
        return listed_run(
            self._corpus,
            np.stack([starts, np.zeros_like(starts)], 1),
            np.stack([lengths, size - lengths], 1),
            Contents(settings_for(settings.block_size, batch_size), (keys,), (0,)),
            settings.delivery,
        )


class _Listed(Samples):
    """A list of samples, each with columns such as input_ids and target_ids.

    All the columns are joined into one int32 corpus in memory, and the core pads each as one side
    of a row. Float weights go through the core as the int32 with the same bits.
    """

    def __init__(self, path: str, items: list[Any], settings: Settings) -> None:
        self._settings = settings
        world_size = settings.world_size
        self.count = -(-len(items) // world_size) if len(items) >= world_size else 0
        # Every rank checks all the samples, so that a bad one fails on every rank. Otherwise the
        # others would go on, and wait for the rank that failed.
        checked = [
            _checked_columns(path, number, item, settings) for number, item in enumerate(items)
        ]
        own = range(settings.rank, self.count * world_size, world_size)
        samples = [dict(checked[number % len(items)]) for number in own]
        self._logps = np.array(
            [sample.pop("logps", (np.nan, np.nan)) for sample in samples], np.float32
        )
        self._has = {
            key: np.array([key in sample for sample in samples])
            for key in dict.fromkeys(key for sample in samples for key in sample)
        }
        columns = [_column(sample, key, settings) for sample in samples for key in self._has]
        self._lengths = np.array([len(column) for column in columns], np.int64).reshape(
            -1, len(self._has) or 1
        )
        self._starts = np.cumsum(self._lengths).reshape(self._lengths.shape) - self._lengths
        self._corpus = in_memory(path, np.concatenate([np.zeros(0, np.int32), *columns]))
        self._width = int(self._lengths.max(initial=settings.block_size))

    def run(self, indices: Numbers, batch_size: int) -> Run:
        pieces = self._starts[indices], self._lengths[indices]
        sides = tuple({key: "input_ids"} for key in self._has)
        pad_ids = tuple(map(self._settings.pad_for, self._has))
        contents = Contents(settings_for(self._width, batch_size), sides, pad_ids)
        return listed_run(self._corpus, *pieces, contents, self._settings.delivery)

    def finish(self, batch: Batch, indices: Numbers) -> Batch:
        longest = self._lengths[indices].max(0)
        least = self._settings.block_size if self._settings.pad_token_id >= 0 else 0
        finished: Batch = {}
        for i, (key, has) in enumerate(self._has.items()):
            if has[indices].any():
                alike = longest[i - i % 2 :][:2] if key in PAIR_KEYS else longest
                finished[key] = batch[key][:, : max(least, alike.max())].contiguous()
        if "target_weights" in finished:
            finished["target_weights"] = finished["target_weights"].int().view(torch.float32)
        if not np.isnan(logps := self._logps[indices]).all():
            for key, column in zip(LOGPS_KEYS, logps.T, strict=True):
                finished[key] = torch.from_numpy(column.copy())
        return finished


def _column(sample: _Columns, key: str, settings: Settings) -> npt.NDArray[np.int32]:
    """One column of a sample, as int32. A column that only other samples have gets its default."""
    if key == "target_weights":
        weights = sample.get(key, sample["target_ids"] != settings.ignore_index)
        return weights.astype(np.float32).view(np.int32)
    return sample[key] if key in sample else np.arange(len(sample["input_ids"]), dtype=np.int32)


def _array(value: Any) -> npt.NDArray[Any]:
    if isinstance(value, torch.Tensor):
        value = value.detach().float() if value.is_floating_point() else value
    array = np.asarray(value)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype} of shape {array.shape}, not a row of numbers")
    return array


def _ids(value: Any) -> npt.NDArray[np.int32]:
    array = _array(value)
    ids = array.astype(np.int32, copy=False)
    if array.dtype not in (np.int16, np.int32) and not np.array_equal(ids, array):
        raise ValueError("its ids are not all 32-bit integers")
    return ids


def _checked_columns(path: str, number: int, item: Any, settings: Settings) -> _Columns:
    try:
        return _columns(item, path.endswith(".alm"), settings)
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ShardError(
            f"{path}: sample {number} is not one for training_type {settings.training_type!r} "
            f"({cause}). Check the file and the configuration."
        ) from None


def _columns(item: Any, is_alm: bool, settings: Settings) -> _Columns:
    size = settings.block_size
    if settings.training_type == "dpo":
        columns: _Columns = {key: _ids(item[key]) for key in PAIR_KEYS}
        if all(key in item for key in LOGPS_KEYS):
            columns["logps"] = np.array([float(item[key]) for key in LOGPS_KEYS])
        return columns
    if not isinstance(item, Mapping):
        ids = _ids(item)
        if is_alm and len(ids) != size + 1:
            raise ValueError(f"it has {len(ids)} tokens, not block_size + 1 = {size + 1}")
        if is_alm or settings.pad_token_id < 0:
            return {"input_ids": ids[: size + 1][:-1], "target_ids": ids[1 : size + 1]}
        inputs, targets = ids[:size], ids[1 : size + 1]
        return {
            "input_ids": np.where(
                inputs == settings.ignore_index, np.int32(settings.pad_token_id), inputs
            ),
            "target_ids": targets,
            "target_weights": targets != settings.ignore_index,
        }

    inputs = _ids(item["input_ids"])
    has_targets = "target_ids" in item
    columns = {
        "input_ids": inputs,
        "target_ids": _ids(item["target_ids"]) if has_targets else inputs[1:],
    }
    if settings.weighted_loss:
        has_loss = columns["target_ids"] != settings.ignore_index
        columns["target_weights"] = _array(item.get("target_weights", has_loss))
    if not (is_alm and has_targets):
        columns = {key: column[:size] for key, column in columns.items()}
    if is_alm and "seq_lens" in item:
        lengths = _ids(item["seq_lens"])
        if lengths.min(initial=0) < 0 or lengths.sum() > max(size, len(columns["input_ids"])):
            raise ValueError(f"its seq_lens, {lengths.tolist()}, don't fit in a row")
        firsts = np.repeat(np.cumsum(lengths) - lengths, lengths)
        columns["input_pos"] = (np.arange(len(firsts)) - firsts).astype(np.int32)
    return columns


def load(path: str, settings: Settings) -> Samples:
    kind = path.rpartition(".")[2]
    usable = {"pre": ("bin", "pt", "alm"), "sft": ("pt", "alm"), "dpo": ("alm",)}[
        settings.training_type
    ]
    if kind not in usable:
        raise ConfigError(
            f"{path}: training_type {settings.training_type!r} needs files that end in "
            f".{' or .'.join(usable)}. Leave this one out."
        )
    if kind == "bin":
        return _Windows(open_tokens(path, can_state_dtype=False)._native, settings)
    content = alm.load(path) if kind == "alm" else _load_tensors(path)
    if isinstance(content, list):
        return _Listed(path, content, settings)
    if not (isinstance(content, torch.Tensor) and content.ndim == 1) or content.is_floating_point():
        raise ShardError(
            f"{path}: it holds a {type(content).__name__}, but must hold a list of samples or, if "
            "it is a .pt file, one row of integer tokens. Leave it out."
        )
    return _Windows(in_memory(path, content.numpy()), settings)


def _load_tensors(path: str) -> Any:
    numeric = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    arrays: list[Any] = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], *numeric]
    known = torch.serialization.get_safe_globals()
    try:
        torch.serialization.add_safe_globals(arrays)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive may raise anything.
        raise ShardError(
            f"{path}: torch can't load it as plain tensors ({type(error).__name__}). "
            "Copy or save it again."
        ) from None
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(known)
