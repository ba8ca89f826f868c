"""The .joins file of a shard: where a record's later documents start, as uint64 in rising order.

`prepare` may make several documents of one chat. A split must not fall between them.
"""

import numpy as np
import numpy.typing as npt

from tokenfeed._formats.format import ShardFiles
from tokenfeed._storage.storage import Storage, parsing


def joins_between(
    storage: Storage, shards: list[ShardFiles], start: int, stop: int
) -> npt.NDArray[np.int64]:
    """The joins of those shards that overlap start:stop, counted over all the shards' tokens."""
    found = [np.zeros(0, np.int64)]
    for files in shards:
        if files.joins and files.start < stop and start < files.start + files.num_tokens:
            with parsing(files.joins):
                found.append(files.start + np.frombuffer(storage.read(files.joins), "<i8"))
    return np.concatenate(found)
