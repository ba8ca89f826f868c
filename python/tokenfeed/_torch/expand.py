"""`cuda_expand`: writes a batch's fields on the GPU, from its stored tokens and its segments."""

import importlib
from collections.abc import Callable
from typing import TypeAlias

import torch

from tokenfeed._base import ConfigError

# Takes the layout, the compact buffer, the buffer to write and the number of segments.
Kernel: TypeAlias = Callable[[bytes, torch.Tensor, torch.Tensor, int], None]


def load_kernel() -> Kernel:
    try:
        expand = importlib.import_module("tokenfeed._cuda").expand
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError)
        cause = (
            "no working nvcc was found, of version 11.8 or later, when it was built"
            if missing
            else error
        )
        raise ConfigError(
            f"cuda_expand=True needs tokenfeed's CUDA kernel, which is missing: {cause}. Install "
            "tokenfeed again from source with nvcc on PATH, or leave cuda_expand out."
        ) from None

    def kernel(layout: bytes, compact: torch.Tensor, buffer: torch.Tensor, segments: int) -> None:
        # Both buffers were allocated on the current stream, so torch won't reuse their memory
        # before the kernel has finished.
        with torch.cuda.device(buffer.device):
            stream = torch.cuda.current_stream().cuda_stream
            try:
                expand(layout, compact.data_ptr(), buffer.data_ptr(), segments, stream)
            except RuntimeError as error:
                raise ConfigError(
                    f"cuda_expand=True: the kernel can't run ({error}). Build tokenfeed with an "
                    "nvcc that suits this driver and GPU, or leave cuda_expand out."
                ) from None

    return kernel
