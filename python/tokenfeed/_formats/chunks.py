"""Reads the files of MDS and litdata, which hold a count, a table of offsets, and then items."""

import contextlib
import itertools
import struct
from collections.abc import Iterator

import numpy as np

from tokenfeed._base import ShardError
from tokenfeed._storage.compression import decompressed
from tokenfeed._storage.storage import Storage


@contextlib.contextmanager
def damage_in(path: str) -> Iterator[None]:
    """Turns a parsing error in the `with` body into a ShardError that calls `path` damaged."""
    try:
        yield
    except (LookupError, TypeError, ValueError, struct.error) as error:
        raise ShardError(
            f"{path}: the chunk can't be read ({error}). It is damaged, or its tokens are not "
            "integers; copy or make it again."
        ) from None


def items_in(storage: Storage, path: str, promised_bytes: int) -> Iterator[memoryview]:
    with storage.open(path, ahead=True) as file, decompressed(path, file) as content:
        data = memoryview(b"".join(iter(lambda: content.read(1 << 24), b"")))
    if len(data) != promised_bytes:
        raise ValueError(f"index.json promises {promised_bytes:,} bytes, not {len(data):,}")
    count = int.from_bytes(data[:4], "little")
    offsets = np.frombuffer(data, "<u4", count + 1, 4).astype(np.int64)
    if offsets[0] < 4 * (count + 2) or offsets[-1] != len(data) or (np.diff(offsets) < 0).any():
        raise ValueError("its table of offsets is out of order")
    for start, stop in itertools.pairwise(offsets.tolist()):
        yield data[start:stop]


def fields_of(item: memoryview, sizes: list[int | None]) -> list[memoryview]:
    """Cuts an item into fields of these `sizes`, in bytes.

    A size of None varies from item to item. The item begins with a uint32 for each such size.
    """
    stated = iter(struct.unpack_from(f"<{sizes.count(None)}I", item))
    lengths = [next(stated) if size is None else size for size in sizes]
    edges = list(itertools.accumulate(lengths, initial=4 * sizes.count(None)))
    if edges[-1] != len(item):
        raise ValueError("an item's fields don't add up to its length")
    return [item[start:stop] for start, stop in itertools.pairwise(edges)]
