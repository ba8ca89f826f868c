"""OLMo's label masks: separate files with a byte for each token, 1 where it has loss."""

import os
import re

import numpy as np

from tokenfeed import _files
from tokenfeed._companions.shard_files import Bytes
from tokenfeed._errors import ShardError

_TOKENS_WORD = re.compile("input_ids|token_ids")


def beside(path: str) -> str | None:
    """The mask of a .npy shard, if there is one under a usual name."""
    folder, name = os.path.split(path)
    names = [name.removesuffix(".npy") + ending for ending in ("_mask.npy", "_label_mask.npy")]
    if _TOKENS_WORD.search(name):
        names += [_TOKENS_WORD.sub(word, name) for word in ("label_mask", "labels_mask")]
    return next(filter(os.path.lexists, (os.path.join(folder, name) for name in names)), None)


def bytes_of(path: str) -> Bytes:
    """Past the header, if the mask is a real NumPy file."""
    with _files.reading(path) as file:
        if file.read(6) != b"\x93NUMPY":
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
