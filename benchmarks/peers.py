"""The other contenders. Most give pairs of inputs and targets, without end."""

import importlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.harness.data import EOS, ROWS, SEQ_LEN, VOCAB_SIZE, Data
from support import megatron_core

MEGATRON = "megatron.core.datasets.gpt_dataset"


def load(*modules: str) -> None:
    """Imports them before a race, so that no first batch includes it."""
    for module in modules:
        importlib.import_module(module)


def _shuffled_starts(data: Data) -> Any:
    starts = np.random.default_rng(0).permutation((data.size - 1) // SEQ_LEN) * SEQ_LEN
    return starts[: len(starts) // ROWS * ROWS]


def vectorised_numpy(data: Data) -> Iterator[Any]:
    windows = np.lib.stride_tricks.sliding_window_view(data.mapped(), SEQ_LEN + 1)
    while True:
        for starts in _shuffled_starts(data).reshape(-1, ROWS):
            rows = windows[starts]
            inputs, targets = rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)
            yield torch.from_numpy(inputs), torch.from_numpy(targets)


class Windows(Dataset[Any]):
    def __init__(self, data: Data, seq_len: int = SEQ_LEN) -> None:
        self._path, self._size, self._seq_len = data.text, data.size, seq_len
        self._tokens: Any = None

    def __len__(self) -> int:
        return (self._size - 1) // self._seq_len

    def __getitem__(self, i: int) -> Any:
        if self._tokens is None:  # In each worker, so that it is never pickled.
            self._tokens = np.memmap(self._path, np.uint16, "r").view(np.ndarray)
        window = self._tokens[i * self._seq_len : (i + 1) * self._seq_len + 1].astype(np.int64)
        return window[:-1], window[1:]


def forever(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from batches


def dataloader(dataset: Any, workers: int, rows: int = ROWS, **options: Any) -> Iterator[Any]:
    options |= {"num_workers": workers, "persistent_workers": workers > 0, "drop_last": True}
    return forever(DataLoader(dataset, rows, **options))


def memmap_dataloader(data: Data, workers: int) -> Iterator[Any]:
    return dataloader(Windows(data), workers, shuffle=True)


def grain(data: Data, workers: int) -> Iterator[Any]:
    library = importlib.import_module("grain")
    rows = library.MapDataset.source(Windows(data)).shuffle(seed=0).repeat().batch(ROWS)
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


def olmo_core(data: Data, workers: int) -> Iterator[Any]:
    library = importlib.import_module("olmo_core.data")
    ids = {"pad_token_id": 0, "eos_token_id": EOS, "vocab_size": VOCAB_SIZE}
    dataset = library.NumpyFSLDataset(data.text, sequence_length=SEQ_LEN + 1, **ids)
    loader = library.NumpyFSLDataLoader(
        dataset,
        collator=library.DataCollator(pad_token_id=0),
        global_batch_size=ROWS * (SEQ_LEN + 1),
        work_dir=data.folder / "olmo",
        num_threads=0,  # By default it may start threads, which are slower on a local file.
        num_workers=workers,
    )
    for epoch in itertools.count(1):
        loader.reshuffle(epoch)
        yield from ((batch["input_ids"][:, :-1], batch["input_ids"][:, 1:]) for batch in loader)
        loader.reset()


def zephon(data: Data, workers: int) -> Iterator[Any]:
    """Its workers are threads."""
    library = importlib.import_module("zephon")
    source = library.StaticMixtureWorkSource(
        [library.Dataset.from_path("text", str(data.zephon))],
        {"text": 1.0},
        chunk_size=2 * ROWS,
        shuffle_within_shard=True,
        exhausted_policy="repeat",
    )
    pipeline = library.Pipeline(source).fetch(parallelism=max(workers, 1)).batch(ROWS)
    for batch in pipeline.options(runner="threads" if workers else "inline"):
        tensors = batch.to_training(return_labels=True)
        yield tensors["input_ids"], tensors["labels"]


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
    return ((batch["tokens"], batch["labels"]) for batch in dataloader(dataset, workers))


def trl_packed(data: Data) -> Any:
    """From documents that are in memory already. It makes no batches."""
    datasets, pyarrow, trl = map(importlib.import_module, ("datasets", "pyarrow", "trl.data_utils"))
    datasets.disable_progress_bars()
    offsets = np.concatenate(([0], np.cumsum(data.lengths))).astype(np.int32)
    column = pyarrow.ListArray.from_arrays(offsets, data.mapped().astype(np.int32))
    dataset = datasets.Dataset(pyarrow.table({"input_ids": column}), fingerprint="text")
    return lambda: trl.pack_dataset(dataset, SEQ_LEN, "bfd_split")
