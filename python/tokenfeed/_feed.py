"""Runs the core's threads over a row source, and turns their blocks into tensors."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tokenfeed import _arguments as check
from tokenfeed import _core
from tokenfeed._errors import ConfigError
from tokenfeed._expand import Kernel
from tokenfeed._fields import Contents

Batch: TypeAlias = dict[str, Any]
Device: TypeAlias = torch.device | str | int | None

_DEFAULT_THREADS = 1
_SCALARS = ("segments", "max_seqlen", "num_targets", "num_labels")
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


def _places(sides: tuple[dict[str, str], ...], regions: list[str]) -> list[tuple[str, int]]:
    """Each key, and where its value is among those that the core gives."""
    false = len(_SCALARS) * len(sides)
    places = []
    for side, keys in enumerate(sides):
        at = {name: len(_SCALARS) * side + i for i, name in enumerate(_SCALARS)}
        at |= {name: false + 1 + len(regions) * side + i for i, name in enumerate(regions)}
        places += [
            (key, false if field == "use_cache" else at[field]) for key, field in keys.items()
        ]
    return places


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
            (field, tuple(shape), getattr(torch, dtype), offset)
            for field, dtype, offset, shape in spec.regions()
        ]
        self._num_sides = len(contents.sides)
        self._places = _places(contents.sides, [field for field, *_ in self._regions])
        self._kernel = delivery.kernel
        self._expansion = spec.expansion() if self._kernel else b""
        self._side_bytes = spec.fields_bytes // self._num_sides
        self._has_cu_seqlens = "cu_seqlens" in contents.sides[0].values()
        self._device = delivery.device
        self._pinned = self._owes_block = delivery.pinned
        self._block_bytes = max(spec.block_bytes, 1)
        depth = delivery.depth(self._block_bytes)
        if (ahead := depth * self._block_bytes) > check.MEMORY:
            raise ConfigError(
                f"{depth} batches made ahead would take {ahead:,} bytes, more than this machine "
                "has. Lower prefetch, num_threads or batch_size."
            )
        self._is_on_host = not self._pinned and self._device is None
        wrap = torch.from_numpy if self._is_on_host else None
        self._native = _core.Feed(
            rows, slicing, spec, delivery.num_threads, depth, self._pinned, wrap
        )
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
        values, rows, tokens, waited, width, used = filled
        if not self._is_on_host:
            block = self._on_device(values.pop(), used, values[0])
            for side in range(self._num_sides):
                values += self._tensors(
                    block, side * self._side_bytes, values[len(_SCALARS) * side]
                )
        batch = {}
        for key, place in self._places:  # Before Python 3.12, a comprehension costs a call.
            batch[key] = values[place]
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

    def _tensors(self, block: torch.Tensor, start: int, segments: int) -> Iterator[torch.Tensor]:
        # Sharing the storage is what lets torch keep a pinned block until a copy from it ends.
        # Unlike views, these count in-place changes apart, so autograd sees no false ones.
        storage = block.untyped_storage()
        for field, most, dtype, offset in self._regions:
            shape = (segments + 1,) if field == "cu_seqlens" else most
            first, strides = (start + offset) // dtype.itemsize, (*shape[1:], 1)
            yield block.new_empty(0, dtype=dtype).set_(storage, first, shape, strides)
