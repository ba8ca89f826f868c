"""Runs the core's threads over a row source, and turns their blocks into tensors."""

import warnings
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from tokenfeed import _arguments as check
from tokenfeed import _core
from tokenfeed._errors import ConfigError
from tokenfeed._expand import Kernel
from tokenfeed._fields import Contents

Batch: TypeAlias = dict[str, Any]
Device: TypeAlias = torch.device | str | int | None

_DEFAULT_THREADS = 1
_BYTES_AHEAD = 8 << 20


@dataclass(frozen=True)
class Delivery:
    """Where batches go, and how far ahead they are made."""

    device: torch.device | None
    pinned: bool
    num_threads: int
    prefetch: int | None
    kernel: Kernel | None = None  # Expands compact blocks.

    @staticmethod
    def checked(
        device: Device,
        pin_memory: bool | None = None,
        num_threads: int | None = None,
        prefetch: int | None = None,
    ) -> "Delivery":
        target = _usable_device(device)
        if pin_memory is None:
            pinned = target is not None and target.type == "cuda"
        elif (pinned := check.flag("pin_memory", pin_memory)) and not torch.cuda.is_available():
            warnings.warn("pin_memory needs CUDA; carrying on without pinning.", stacklevel=3)
            pinned = False
        threads = check.optional_integer("num_threads", num_threads, 1, check.MAX_THREADS)
        prefetch = check.optional_integer("prefetch", prefetch, 1, check.MAX_PREFETCH)
        return Delivery(target, pinned, threads or _DEFAULT_THREADS, prefetch)

    def depth(self, block_bytes: int) -> int:
        by_size = min(_BYTES_AHEAD // max(block_bytes, 1), 32)
        return self.prefetch or max(by_size, 2 * self.num_threads, 3)


def _usable_device(device: Device) -> torch.device | None:
    """None for the CPU."""
    if device is None:
        return None
    try:
        target = torch.device(device)
        if target.type != "cuda":  # That would make a context, perhaps on the wrong GPU.
            torch.empty(0, device=target)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise ConfigError(f"device is {device!r}, which torch can't use here: {cause}") from None
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"device is {device!r}, but torch sees {torch.cuda.device_count()} CUDA devices. "
            "Check the index and CUDA_VISIBLE_DEVICES, or leave device out."
        )
    return None if target.type == "cpu" else target


def _pinned_block(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class Feed:
    """Batches from a row source, made ahead. The threads end with `stop` or with this object."""

    def __init__(
        self,
        rows: _core.RowSource,
        slicing: _core.Slicing,
        contents: Contents,
        batch_size: int,
        delivery: Delivery,
    ) -> None:
        spec = contents.spec(batch_size)
        self._regions = [
            (field, tuple(shape), np.dtype(dtype), getattr(torch, dtype), offset)
            for field, dtype, offset, shape in spec.regions()
        ]
        self._sides = contents.sides
        self._kernel = delivery.kernel
        self._expansion = spec.expansion() if self._kernel else b""
        self._side_bytes = spec.fields_bytes // len(self._sides)
        self._has_cu_seqlens = "cu_seqlens" in self._sides[0].values()
        plain = [[(field, field) for field, *_ in self._regions]]
        self._is_plain = [list(keys.items()) for keys in self._sides] == plain
        self._device = delivery.device
        self._pinned = self._owes_block = delivery.pinned
        self._block_bytes = max(spec.block_bytes, 1)
        depth = delivery.depth(self._block_bytes)
        self._native = _core.Feed(rows, slicing, spec, delivery.num_threads, depth, self._pinned)
        if self._pinned:
            if self._device is not None:
                # Pinning needs a CUDA context, and would otherwise make one on device 0.
                torch.empty(1, device=self._device)
            for _ in range(depth - 1):
                self._lend()

    @property
    def is_inherited(self) -> bool:
        """Whether it was started before this process forked from its parent."""
        return self._native.is_inherited

    def next(self) -> tuple[Batch, int, int, float, int] | None:
        """A batch with its rows, tokens, seconds waited and width, or None at the end."""
        if self._owes_block:
            self._lend()
            self._owes_block = False
        filled = self._native.next()
        if filled is None:
            return None
        self._owes_block = self._pinned
        block, rows, tokens, waited, width, used, scalars = filled
        if self._pinned or self._device is not None:
            block = self._on_device(block, used, scalars[0][0])
        if self._is_plain:
            return self._tensors(block, 0, scalars[0][0]), rows, tokens, waited, width

        batch: Batch = {}
        for side, keys in enumerate(self._sides):
            segments, max_seqlen, num_targets, num_labels = scalars[side]
            fields = self._tensors(block, side * self._side_bytes, segments)
            fields["max_seqlen"] = max_seqlen
            fields["num_targets"] = num_targets
            fields["num_labels"] = num_labels
            fields["use_cache"] = False
            for key, field in keys.items():
                batch[key] = fields[field]
        return batch, rows, tokens, waited, width

    def stop(self) -> None:
        self._native.stop()

    def _lend(self) -> None:
        # Always a fresh block: torch alone knows when a copy from an old one has finished.
        block = _pinned_block(self._block_bytes)
        self._native.lend(block, block.data_ptr())

    def _on_device(self, block: Any, used: int, segments: int) -> torch.Tensor:
        host: torch.Tensor = block if self._pinned else torch.from_numpy(block)
        if self._device is None:
            return host
        copy = host[:used].to(self._device, non_blocking=self._pinned)
        if self._kernel is None:
            return copy
        expanded = copy.new_empty(self._side_bytes)
        self._kernel(self._expansion, copy, expanded, segments if self._has_cu_seqlens else 0)
        return expanded

    def _tensors(self, block: Any, start: int, segments: int) -> Batch:
        regions = self._regions
        if self._has_cu_seqlens:
            field, _, numpy_dtype, torch_dtype, offset = regions[-1]
            regions = [*regions[:-1], (field, (segments + 1,), numpy_dtype, torch_dtype, offset)]
        fields: Batch = {}
        if type(block) is np.ndarray:
            for field, shape, dtype, _, offset in regions:
                fields[field] = torch.from_numpy(np.ndarray(shape, dtype, block, start + offset))
            return fields
        # Sharing the storage is what lets torch keep a pinned block until a copy from it ends.
        # Unlike views, these count in-place changes apart, so autograd sees no false ones.
        storage = block.untyped_storage()
        for field, shape, _, dtype, offset in regions:
            first, strides = (start + offset) // dtype.itemsize, (*shape[1:], 1)
            fields[field] = block.new_empty(0, dtype=dtype).set_(storage, first, shape, strides)
        return fields
