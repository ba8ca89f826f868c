"""OLMo's label masks: separate files with a byte for each token, 1 where it has loss."""

import io
import os
import re

from numpy.lib import format as npy

from tokenfeed._base import ShardError
from tokenfeed._formats import neox
from tokenfeed._formats.format import Bytes
from tokenfeed._storage.storage import Storage

NUMPY_MAGIC = b"\x93NUMPY"
_SAMPLE_BYTES = 4096
_MOST_HEADER_BYTES = 1 << 14
_TOKENS_WORD = re.compile("input_ids|token_ids")


def beside(storage: Storage, path: str) -> str | None:
    """The mask of a .npy shard, if there is one under a usual name."""
    return next(filter(storage.exists, _usual_paths(path)), None)


def refusal_for(storage: Storage, url: str) -> str | None:
    """The text of an error, if the server won't say whether the shard has a mask."""
    possible = _usual_paths(url) if url.endswith(".npy") else [f"{url}.loss"] * url.endswith(".ds")
    for mask in filter(storage.remote.is_refused, possible):
        return (
            f"{mask}: permission is denied, so this may be a loss mask that can't be read. Allow "
            "it to be read; or if the shards have no masks, pass label_masks=()."
        )
    return None


def _usual_paths(path: str) -> list[str]:
    folder, name = os.path.split(path)
    names = [name.removesuffix(".npy") + ending for ending in ("_mask.npy", "_label_mask.npy")]
    if _TOKENS_WORD.search(name):
        names += [_TOKENS_WORD.sub(word, name) for word in ("label_mask", "labels_mask")]
    return [os.path.join(folder, name) for name in names]


def bytes_of(storage: Storage, path: str, like: Bytes | None = None) -> Bytes:
    """Where a mask's bytes are: after the header, if it is a real NumPy file.

    If the mask is taken to be `like` another, it isn't read. The core still checks its size.
    """
    if like is not None and like.array is None:
        return Bytes(path, like.offset)
    if neox.is_labels(storage, path):
        return neox.mask_from(storage, path)
    if not (head := storage.read(path, _MOST_HEADER_BYTES)).startswith(NUMPY_MAGIC):
        return Bytes(path)
    try:
        major, _ = npy.read_magic(file := io.BytesIO(head))
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.itemsize != 1 or (is_fortran and sum(length > 1 for length in shape) > 1):
            raise ValueError(f"it holds {dtype}, or is in Fortran order")
    except Exception as error:  # NumPy lets through whatever Python's parser raises.
        raise ShardError(
            f"{path}: this is not a label mask ({error}). Save it again as an array of bool."
        ) from None
    return Bytes(path, file.tell())


def holds_only_flags(storage: Storage, path: str) -> bool:
    """Whether the file's start, middle and end have only the bytes 0 and 1, as a loss mask's do.

    "mask" in its name is not enough: it could be a shard of a dataset for masked language models.
    """
    if not (storage.is_file(path) and storage.is_readable(path)):
        return False
    with storage.open(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        if sample.startswith(NUMPY_MAGIC):
            sample = sample[10:].partition(b"\n")[2]
        size = file.seek(0, os.SEEK_END)
        for start in (size // 2, size - _SAMPLE_BYTES):
            file.seek(max(start, _SAMPLE_BYTES))
            sample += file.read(_SAMPLE_BYTES)
    return set(sample) <= {0, 1}
