"""Puts the CPU in the place of two GPUs, so that the GPU tests and benchmark run anywhere.

It keeps track of where each storage would be, and of which streams would be busy. So it shows that
the code runs and gives the right values, but says nothing of races or of speed.
"""

import contextlib
import importlib.machinery
import importlib.util
import sys
import threading
from unittest import mock

import pytest
import torch

from tokenfeed import _core

PINNED = "pinned"


class Stream:
    cuda_stream = 0
    is_busy = False

    def query(self):
        return not self.is_busy

    def synchronize(self):
        self.is_busy = False

    def wait_stream(self, other):
        self.is_busy |= other.is_busy


def place_of(tensor):
    """A GPU's index, PINNED, or None."""
    return getattr(tensor.untyped_storage(), "place", None)


def placed(tensor, place):
    tensor.untyped_storage().place = place
    return tensor


@contextlib.contextmanager
def unless_there_is_a_gpu():
    if torch.cuda.is_available():
        yield
        return

    class Current(threading.local):
        device, stream = 0, Stream()

    current, contexts = Current(), set()

    def gpu_in(device):
        """The index of the GPU that `device` names, or None. That GPU gets a context."""
        if not isinstance(device, str | torch.device) or torch.device(device).type != "cuda":
            return None
        index = torch.device(device).index
        contexts.add(index := current.device if index is None else index)
        return index

    def allocator(real):
        def allocate(*sizes, device=None, pin_memory=False, **options):
            if (gpu := gpu_in("cuda" if pin_memory else device)) is None:
                return real(*sizes, device=device, **options)
            return placed(real(*sizes, **options), PINNED if pin_memory else gpu)

        return allocate

    def to(tensor, *arguments, real=torch.Tensor.to, **options):
        gpu = gpu_in(arguments[0]) if arguments else None
        return real(tensor, *arguments, **options) if gpu is None else placed(tensor.clone(), gpu)

    def new_empty(tensor, *sizes, real=torch.Tensor.new_empty, **options):
        return placed(real(tensor, *sizes, **options).fill_(0x55), place_of(tensor))

    @contextlib.contextmanager
    def switched(name, value):
        before = getattr(current, name)
        setattr(current, name, value)
        try:
            yield
        finally:
            setattr(current, name, before)

    kernel = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("_cuda", None))
    kernel.expand = lambda *arguments: _core.expand_on_host(*arguments[:-1])
    with (
        pytest.MonkeyPatch.context() as patches,
        # Otherwise a DataLoader would ask the real driver, under a build of torch for CUDA.
        mock.patch.object(torch.accelerator, "is_available", return_value=False),
        mock.patch.multiple(
            torch, **{name: allocator(getattr(torch, name)) for name in ("empty", "zeros", "randn")}
        ),
        mock.patch.multiple(
            torch.Tensor,
            to=to,
            new_empty=new_empty,
            is_pinned=lambda tensor: place_of(tensor) == PINNED,
            get_device=lambda tensor: (
                -1 if place_of(tensor) in (None, PINNED) else place_of(tensor)
            ),
            record_stream=lambda *_: None,
        ),
        mock.patch.object(torch._C, "_cuda_hasPrimaryContext", contexts.__contains__, create=True),
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            is_initialized=lambda: bool(contexts),
            get_device_name=lambda: "none; the CPU stands in",
            device_count=lambda: 2,
            current_device=lambda: current.device,
            set_device=lambda gpu: setattr(current, "device", gpu),
            device=lambda gpu: switched("device", gpu if gpu in (0, 1) else current.device),
            Stream=Stream,
            current_stream=lambda: current.stream,
            stream=lambda stream: switched("stream", stream),
            synchronize=lambda: current.stream.synchronize(),
            _sleep=lambda _: setattr(current.stream, "is_busy", True),
            set_sync_debug_mode=lambda _: None,
        ),
    ):
        patches.setitem(sys.modules, "tokenfeed._cuda", kernel)
        yield
