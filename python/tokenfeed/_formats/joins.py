"""The .joins file of a shard: where a record's later documents start, as uint64 in rising order.

`prepare` may make several documents of one chat. A split must not fall between them.
"""

import numpy as np
import numpy.typing as npt

from tokenfeed._formats.format import ShardFiles
from tokenfeed._storage import disk
from tokenfeed._storage.remote import Remote


def joins_between(
    shards: list[ShardFiles], remote: Remote, start: int, stop: int
) -> npt.NDArray[np.int64]:
    """The joins of those shards that overlap start:stop, counted over all the shards' tokens."""
    found, first = [np.zeros(0, np.int64)], 0
    for files in shards:
        if files.joins and first < stop and start < first + files.num_tokens:
            with remote.using(), disk.reading(files.joins) as file, disk.parsing(files.joins):
                found.append(first + np.frombuffer(file.read(), "<i8"))
        first += files.num_tokens
    return np.concatenate(found)
