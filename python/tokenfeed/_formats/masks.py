"""OLMo's label masks: separate files with a byte for each token, 1 where it has loss."""

import os
import re

import numpy as np

from tokenfeed._base import ShardError
from tokenfeed._formats import neox
from tokenfeed._formats.format import Bytes
from tokenfeed._storage import disk

NUMPY_MAGIC = b"\x93NUMPY"
_SAMPLE_BYTES = 4096
_TOKENS_WORD = re.compile("input_ids|token_ids")


def beside(path: str) -> str | None:
    """The mask of a .npy shard, if there is one under a usual name."""
    folder, name = os.path.split(path)
    names = [name.removesuffix(".npy") + ending for ending in ("_mask.npy", "_label_mask.npy")]
    if _TOKENS_WORD.search(name):
        names += [_TOKENS_WORD.sub(word, name) for word in ("label_mask", "labels_mask")]
    return next(filter(os.path.lexists, (os.path.join(folder, name) for name in names)), None)


def bytes_of(path: str) -> Bytes:
    """Where a mask's bytes are: after the header, if it is a real NumPy file."""
    if neox.is_labels(path):
        return neox.mask_from(path)
    if disk.head_of(path, 6) != NUMPY_MAGIC:
        return Bytes(path)
    try:
        mask = np.load(path, mmap_mode="r")
        if mask.itemsize != 1 or not mask.flags.c_contiguous:
            raise ValueError(f"it holds {mask.dtype}, or is in Fortran order")
    except Exception as error:  # NumPy lets through whatever Python's parser raises.
        raise ShardError(
            f"{path}: this is not a label mask ({error}). Save it again as an array of bool."
        ) from None
    return Bytes(path, mask.offset)


def holds_only_flags(path: str) -> bool:
    """Whether the file's start, middle and end have only the bytes 0 and 1, as a loss mask's do.

    "mask" in its name is not enough: it could be a shard of a dataset for masked language models.
    """
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with disk.reading(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        if sample.startswith(NUMPY_MAGIC):
            sample = sample[10:].partition(b"\n")[2]
        size = file.seek(0, os.SEEK_END)
        for start in (size // 2, size - _SAMPLE_BYTES):
            file.seek(max(start, _SAMPLE_BYTES))
            sample += file.read(_SAMPLE_BYTES)
    return bool(sample) and set(sample) <= {0, 1}
