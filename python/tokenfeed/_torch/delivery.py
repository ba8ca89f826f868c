"""Delivers batches as tensors: in plain memory, in pinned memory, or on a device."""

import functools
from typing import Any

import torch

from tokenfeed import _core
from tokenfeed._base import ConfigError, warn
from tokenfeed._run import Contents, Filled, Run
from tokenfeed._settings import Device, Settings
from tokenfeed._torch.expand import load_kernel


class Delivery:
    """Where batches go, and how far ahead they are made."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._device = device = _usable_device(settings.device)  # None for the CPU.
        is_cuda = device is not None and device.type == "cuda"
        self._should_pin = is_cuda if settings.pin_memory is None else settings.pin_memory
        self.kernel = load_kernel() if settings.cuda_expand else None

    @functools.cached_property
    def target(self) -> torch.device | None:
        """The device, where a bare "cuda" has become the GPU that is current at the first use.

        Each thread has its own current GPU, and a new thread's is GPU 0.
        """
        if self._device is not None and self._device.type == "cuda" and self._device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return self._device

    @functools.cached_property
    def pins(self) -> bool:
        """Not asked before the first batch, as asking starts CUDA, which breaks a later fork."""
        if self._should_pin and not torch.cuda.is_available():
            warn("pin_memory needs CUDA; carrying on without pinning.")
            return False
        return self._should_pin

    def start(
        self, rows: _core.RowSource, slicing: _core.Slicing, contents: Contents, brief: bool = False
    ) -> Run:
        """Starts making batches. If `brief`, only one is needed, so no more are made ahead."""
        ahead = (1, 1) if brief else (self._settings.num_threads or 1, self._settings.prefetch)
        if self.pins or self.target is not None:
            return _WholeBufferRun(rows, slicing, contents, ahead, self)
        return Run(rows, slicing, contents, *ahead, torch)


def _usable_device(device: Device) -> torch.device | None:
    """Checks that torch can use the device, and returns it. The CPU is returned as None."""
    if device is None:
        return None
    try:
        target = torch.device(device)
        # Try the device out, unless it is CUDA: that would make a context, maybe on a wrong GPU.
        if target.type != "cuda":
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


def _gpu_for_pinning(device: torch.device | None) -> int:
    """The GPU to make current while pinning, or -1 for no change.

    torch's pinned allocator consults the current GPU's stream, which can make a context there. On
    a new thread that would be GPU 0, for every rank.
    """
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return -1
    return device.index if device and device.type == "cuda" else torch.cuda.current_device()


def _pinned_buffer(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class _WholeBufferRun(Run):
    """Takes each batch as one buffer, so that it can be pinned, and go to a device in one copy."""

    def __init__(
        self,
        rows: _core.RowSource,
        slicing: _core.Slicing,
        contents: Contents,
        ahead: tuple[int, int | None],
        how: Delivery,
    ) -> None:
        super().__init__(rows, slicing, contents, *ahead, None, how.pins)
        self._how = how
        self._side_bytes = self._spec.side_bytes
        self._expansion = self._spec.expansion() if contents.compact else b""
        self._has_cu_seqlens = bool(
            {"cu_seqlens", "cu_seqlens_unpadded"} & {*contents.sides[0].values()}
        )
        # How many buffers the core is waiting to be lent.
        self._owed = self._depth if how.pins else 0
        if how.pins and how.target is not None:
            # Pinning needs a CUDA context, and would otherwise make one on device 0.
            torch.empty(1, device=how.target)
        self._gpu = _gpu_for_pinning(how.target) if how.pins else -1
        self._lend()

    def _lend(self) -> None:
        while self._owed:
            # Always a new buffer, as only torch knows when a copy from an old one has finished.
            with torch.cuda.device(self._gpu):
                buffer = _pinned_buffer(self._buffer_bytes)
            self.lend(buffer, buffer.data_ptr())
            self._owed -= 1

    def __next__(self) -> Filled:
        # Lend first: if an allocation failed after a batch was taken, that batch would be lost.
        self._lend()
        batch, *_ = filled = super().__next__()
        self._owed += self._how.pins
        buffer = self._on_device(*batch.pop("_buffer"))
        described = {key: value for key, value in batch.items() if isinstance(value, tuple)}
        # Two keys for one field have the same description, and so share one tensor.
        tensors = {where: _tensor_in(buffer, *where) for where in set(described.values())}
        batch.update({key: tensors[where] for key, where in described.items()})
        return filled

    def _on_device(self, buffer: Any, used_bytes: int, segments: int) -> torch.Tensor:
        device, pinned, kernel = self._how.target, self._how.pins, self._how.kernel
        host: torch.Tensor = buffer if pinned else torch.from_numpy(buffer)
        copy = host if device is None else host[:used_bytes].to(device, non_blocking=pinned)
        if not (kernel and self._expansion):
            return copy
        expanded = copy.new_empty(self._side_bytes)
        kernel(self._expansion, copy, expanded, segments if self._has_cu_seqlens else 0)
        return expanded


def _tensor_in(buffer: torch.Tensor, dtype: str, offset: int, *shape: int) -> torch.Tensor:
    # The tensor shares the buffer's storage, so torch keeps a pinned buffer until every copy from
    # it has ended. A view of the buffer would share it too, but autograd would treat an in-place
    # change to one field as a change to all of them. So `set_` is used instead.
    empty = buffer.new_empty(0, dtype=getattr(torch, dtype))
    return empty.set_(buffer.untyped_storage(), offset // empty.itemsize, shape, (*shape[1:], 1))
