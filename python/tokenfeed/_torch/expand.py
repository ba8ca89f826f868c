"""`cuda_expand`: writes a batch's fields on the GPU, from its stored tokens and its segments."""

import importlib
from collections.abc import Callable
from typing import TypeAlias

import torch

from tokenfeed._base import ConfigError
from tokenfeed._batches import Contents
from tokenfeed._corpus import Source

# Takes the layout, the compact buffer, the buffer to write and the number of segments.
Kernel: TypeAlias = Callable[[bytes, torch.Tensor, torch.Tensor, int], None]


def compact_dtype(sources: list[Source], contents: Contents) -> str:
    """The type in which tokens are sent to the GPU. Raises if the kernel can't serve this data."""
    corpora = [source.corpus._native for source in sources if source.weight]
    dtypes = sorted({corpus.dtype for corpus in corpora})
    obstacles = {
        "a transform": contents.transform is not None,
        "pad_segments_to": contents.pad_segments_to > 1,
        "overflow='crop'": contents.is_cropped,
        "predict_bos, unless you pass predict_bos=False": any(contents.predict_bos),
        "context_parallel": contents.slice.size > 1,
        "loss weights": any(corpus.has_weights for corpus in corpora),
        "a corpus made by without()": any(corpus.has_exclusions for corpus in corpora),
        "preference pairs": any(corpus.has_pairs for corpus in corpora),
        f"sources of different types ({', '.join(dtypes)})": len(dtypes) > 1,
        "64-bit tokens": dtypes[0].endswith("64"),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise ConfigError(f"cuda_expand=True can't serve {obstacle}. Leave it out.")
    return dtypes[0]


def kernel_for(device: torch.device | None) -> Kernel:
    if device is None or device.type != "cuda":
        raise ConfigError(
            f"cuda_expand=True needs a CUDA device, not {device}. Pass device='cuda'."
        )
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
