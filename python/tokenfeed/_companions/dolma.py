"""dolma's and OLMo's X.npy: bare tokens despite the name, with their documents in X.csv.gz."""

import array
import csv
import gzip
import os
import zlib

import numpy as np
import numpy.typing as npt

from tokenfeed import _files
from tokenfeed._companions.index import HEADER_BYTES, IndexFinder
from tokenfeed._companions.shard_files import Bytes, ShardFiles
from tokenfeed._errors import ShardError


def table_of(path: str) -> str:
    return os.path.splitext(path)[0] + ".csv.gz"


def describe(files: ShardFiles, dtype: str | None, indexes: IndexFinder) -> None:
    table = table_of(files.path)
    if not os.path.lexists(table) and not files.mask:
        return
    if _files.head_of(files.path, 6) == b"\x93NUMPY":
        if os.path.lexists(table):
            files.ends = Bytes(table, array=read_ends(table))
    elif not os.path.lexists(table):
        assert files.mask
        count = _files.size_of(files.mask.path) - files.mask.offset
        files.read_as_bare("dolma", count, files.mask.path, dtype)
    elif (index := indexes.find(files.path, None, table)) is not None:
        files.ends = Bytes(index.path, HEADER_BYTES)
        files.read_as_bare("dolma", index.num_tokens, table, dtype)
    else:
        ends = read_ends(table)
        files.ends = Bytes(table, array=ends)
        files.read_as_bare("dolma", int(ends[-1]) if len(ends) else 0, table, dtype)


def read_ends(table: str) -> npt.NDArray[np.uint64]:
    ends, reached = array.array("Q"), 0
    with _files.reading(table) as file:
        try:
            with gzip.open(file, "rt", encoding="latin-1", newline="") as text:
                for start, end, *_ in filter(None, csv.reader(text)):
                    if not reached == int(start) <= int(end):
                        raise ValueError(f"it runs from token {start} to {end}, not from {reached}")
                    ends.append(reached := int(end))
        except (EOFError, OverflowError, ValueError, csv.Error, zlib.error) as error:
            raise ShardError(
                f"{table}: row {len(ends) + 1:,} is not the start and end of the next document "
                f'({error}). Copy the file again; or to do without it, pass format="raw", dtype '
                "and eos_id."
            ) from None
    return np.array(ends, np.uint64)
