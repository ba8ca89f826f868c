"""The .joins file of a shard: where a record's later documents start, as uint64 in rising order.

`prepare` may make several documents of one chat. A split must not fall between them.
"""

import numpy as np
import numpy.typing as npt

from tokenfeed._formats.format import ShardFiles
from tokenfeed._storage.storage import Storage, parsing


def joins_of(storage: Storage, files: ShardFiles) -> npt.NDArray[np.int64]:
    """For a shard that has such a file. They are counted over the tokens of all the shards."""
    assert files.joins
    with parsing(files.joins):
        own: npt.NDArray[np.int64] = np.frombuffer(storage.read(files.joins), "<i8")
    return own + files.start
