"""The other contenders. Most give pairs of inputs and targets, without end."""

import ctypes
import importlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import megatron_core
from compare.data import EOS, ROWS, SEQ_LEN, Data


def _pointer(array: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def _aligned(count: int, dtype: Any) -> Any:
    return torch.zeros(count, dtype=dtype).numpy()


def _shuffled_starts(data: Data) -> Any:
    starts = np.random.default_rng(0).permutation((data.size - 1) // SEQ_LEN) * SEQ_LEN
    return starts[: len(starts) // ROWS * ROWS]


def limit_of_windows(data: Data, batches_per_call: int) -> Iterator[Any]:
    tokens, starts = data.mapped(), _shuffled_starts(data)
    ids, targets = (_aligned(ROWS * SEQ_LEN, torch.int64).reshape(ROWS, -1) for _ in range(2))
    rows = ROWS * batches_per_call
    sizes = list(map(ctypes.c_int64, (rows, ROWS, SEQ_LEN)))
    while True:
        for first in range(0, len(starts) - rows + 1, rows):
            arrays = map(_pointer, (tokens, starts[first:]))
            data.limit.windows(*arrays, *sizes, _pointer(ids), _pointer(targets))
            yield ids, targets


def limit_of_proteins(data: Data, seq_len: int) -> Iterator[int]:
    tokens, ids = np.memmap(data.proteins, np.uint8, "r", 1024), _aligned(seq_len, torch.int32)
    sizes = list(map(ctypes.c_int64, (len(tokens), seq_len)))
    while True:
        yield data.limit.proteins(_pointer(tokens), *sizes, _pointer(ids))


def vectorised_numpy(data: Data) -> Iterator[Any]:
    windows = np.lib.stride_tricks.sliding_window_view(data.mapped(), SEQ_LEN + 1)
    while True:
        for starts in _shuffled_starts(data).reshape(-1, ROWS):
            rows = windows[starts]
            inputs, targets = rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)
            yield torch.from_numpy(inputs), torch.from_numpy(targets)


class _Windows(Dataset[Any]):
    def __init__(self, data: Data) -> None:
        self._path, self._size = data.text, data.size
        self._tokens: Any = None

    def __len__(self) -> int:
        return (self._size - 1) // SEQ_LEN

    def __getitem__(self, i: int) -> Any:
        if self._tokens is None:  # In each worker, so that it is never pickled.
            self._tokens = np.memmap(self._path, np.uint16, "r").view(np.ndarray)
        window = self._tokens[i * SEQ_LEN : (i + 1) * SEQ_LEN + 1].astype(np.int64)
        return window[:-1], window[1:]


def forever(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from batches


def _dataloader(dataset: Any, workers: int, **options: Any) -> Iterator[Any]:
    options |= {"num_workers": workers, "persistent_workers": workers > 0, "drop_last": True}
    return forever(DataLoader(dataset, ROWS, **options))


def memmap_dataloader(data: Data, workers: int) -> Iterator[Any]:
    return _dataloader(_Windows(data), workers, shuffle=True)


def grain(data: Data, workers: int) -> Iterator[Any]:
    library = importlib.import_module("grain")
    rows = library.MapDataset.source(_Windows(data)).shuffle(seed=0).repeat().batch(ROWS)
    batches = rows.to_iter_dataset(library.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if workers:
        importlib.import_module("absl.flags").FLAGS.mark_as_parsed()
        batches = batches.mp_prefetch(library.MultiprocessingOptions(num_workers=workers))
    return (tuple(map(torch.from_numpy, batch)) for batch in batches)


def litdata(data: Data, workers: int) -> Iterator[Any]:
    library = importlib.import_module("litdata.streaming")
    blocks = library.TokensLoader(block_size=SEQ_LEN + 1)
    dataset = library.StreamingDataset(str(data.litdata), item_loader=blocks, shuffle=True)
    loader = library.StreamingDataLoader(dataset, batch_size=ROWS, num_workers=workers)
    return ((rows[:, :-1].long(), rows[:, 1:].long()) for rows in forever(loader))


def megatron_options(
    prefix: Path, num_samples: int | None, *, isolated: bool = False
) -> dict[str, Any]:
    return {
        "data_path": [prefix],
        "seq_len": SEQ_LEN,
        "batch_size": ROWS,
        "num_samples": (num_samples, 0, 0),
        "split": "1,0,0",
        "seed": 0,
        "eod_id": EOS,
        "reset_position_ids": isolated,
    }


def megatron(options: dict[str, Any], cache: Path, workers: int) -> Iterator[Any]:
    dataset = megatron_core.build_datasets(**options, cache_dir=cache)[0]
    return ((batch["tokens"], batch["labels"]) for batch in _dataloader(dataset, workers))


def trl_packed(data: Data) -> Any:
    """From documents that are in memory already. It makes no batches."""
    datasets, pyarrow, trl = map(importlib.import_module, ("datasets", "pyarrow", "trl.data_utils"))
    datasets.disable_progress_bars()
    offsets = np.concatenate(([0], np.cumsum(data.lengths))).astype(np.int32)
    column = pyarrow.ListArray.from_arrays(offsets, data.mapped().astype(np.int32))
    dataset = datasets.Dataset(pyarrow.table({"input_ids": column}), fingerprint="text")
    return lambda: trl.pack_dataset(dataset, SEQ_LEN, "bfd_split")
