"""dolma's and OLMo's X.npy: bare tokens despite the name, with their boundaries in X.csv.gz."""

import array
import csv
import gzip
import os
import zlib

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ShardError
from tokenfeed._formats.format import Bytes, Format, ShardFiles
from tokenfeed._formats.index import HEADER_BYTES
from tokenfeed._formats.masks import NUMPY_MAGIC
from tokenfeed._storage.storage import Storage


class Dolma(Format):
    name, parser = "dolma", "raw"
    suffix = ".npy"
    companions = r".*\.csv\.gz"

    def may_be_in(self, folder: str) -> bool:
        return self.storage.may_hold(folder, self.suffix)

    def describe(self, files: ShardFiles) -> None:
        table = os.path.splitext(files.path)[0] + ".csv.gz"
        is_listed = self.storage.exists(table)
        is_bare = (is_listed or files.mask) and (
            files.like.format == self.name
            if files.like
            else self.storage.read(files.path, 6) != NUMPY_MAGIC
        )
        if is_listed and is_bare:
            files.table = table
            if files.like and (path := self.indexes.guess(files.path)):
                files.ends, files.is_index_unchecked = Bytes(path, HEADER_BYTES), True
                self.read_as_first(files)
                return
            if index := self.indexes.find(files.path, None, table):
                files.ends, count = Bytes(index.path, HEADER_BYTES), index.num_tokens
            else:
                ends = read_ends(self.storage, table)
                files.ends, count = Bytes(table, array=ends), int(ends.max(initial=0))
            self.read_as_bare(files, count, table, self.dtype)
        elif is_listed:  # A real NumPy file, whose header gives its type.
            files.ends = Bytes(table, array=read_ends(self.storage, table))
        elif is_bare and files.mask:  # The mask has a byte for each token, so it gives the count.
            count = self.storage.size_of(files.mask.path) - files.mask.offset
            self.read_as_bare(files, count, files.mask.path, self.dtype)


def read_ends(storage: Storage, table: str) -> npt.NDArray[np.uint64]:
    """Each document's end, from a table whose rows begin with a document's start and end."""
    ends, reached = array.array("Q"), 0
    with storage.open(table) as file:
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
