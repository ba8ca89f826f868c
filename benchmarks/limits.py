"""Drives the bare native loops of limit.cpp, each of which is the limit for one workload."""

import ctypes
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness.data import BATCH, HEADER_BYTES, ROWS, SEQ_LEN, Data
from benchmarks.harness.race import Contender


def _pointer(array: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def _aligned(count: int, dtype: Any) -> Any:
    return torch.zeros(count, dtype=dtype).numpy()


class Batch:
    """The `Batch` of limit.cpp."""

    def __init__(self) -> None:
        self.fields = [_aligned(BATCH, torch.int64).reshape(ROWS, -1) for _ in range(2)]
        self._struct = np.array([ROWS, SEQ_LEN, *(field.ctypes.data for field in self.fields)])
        self.pointer = _pointer(self._struct)


def read_rows(data: Data, reads: Any, rows_each: int, batch: Batch) -> None:
    sizes = map(ctypes.c_int64, (len(reads), rows_each))
    data.limit.read_rows(_pointer(reads), *sizes, batch.pointer)


def of_rows(data: Data, paths: list[Path], io: str, batches_per_call: int) -> Iterator[Any]:
    """Shuffled rows of the text, or of its shards. It leaves out those that span two files."""
    skipped, rows = HEADER_BYTES * (paths != [data.text]), ROWS * batches_per_call
    places = [np.arange(skipped, path.stat().st_size - 2 * SEQ_LEN, 2 * SEQ_LEN) for path in paths]
    order = np.random.default_rng(0).permutation(sum(map(len, places)))
    numbers = np.repeat(np.arange(len(paths)), list(map(len, places)))[order]
    offsets = np.concatenate(places)[order]
    if io == "pread":
        descriptors = np.array([os.open(path, os.O_RDONLY) for path in paths])
        starts = np.column_stack([descriptors[numbers], offsets])
    else:
        mappings = [np.memmap(path, mode="r") for path in paths]
        starts = np.array([each.ctypes.data for each in mappings])[numbers] + offsets
    batch = Batch()
    while True:
        for first in range(0, len(starts) - rows + 1, rows):
            if io == "pread":
                read_rows(data, starts[first : first + rows], 1, batch)
            else:
                data.limit.mapped_rows(
                    _pointer(starts[first:]), ctypes.c_int64(rows), batch.pointer
                )
            yield batch.fields


def contender(name: str, data: Data, paths: list[Path], io: str) -> Contender:
    assert data.limit
    return Contender(name, partial(of_rows, data, paths, io, 200), 200 * BATCH, is_loader=False)


def of_proteins(data: Data, seq_len: int) -> Iterator[int]:
    tokens = np.memmap(data.proteins, np.uint8, "r", HEADER_BYTES)
    ids, sizes = _aligned(seq_len, torch.int32), list(map(ctypes.c_int64, (len(tokens), seq_len)))
    while True:
        yield data.limit.proteins(_pointer(tokens), *sizes, _pointer(ids))
