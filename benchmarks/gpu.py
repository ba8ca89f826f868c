"""Tokens/s delivered to the GPU, and the stall that loading adds to a step.

It needs only torch and numpy, as `tests/gpu/run` runs it on machines that have nothing else.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.harness.data import Data, loader_of
from benchmarks.harness.result import RATE, TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch, medians
from benchmarks.peers import Windows, dataloader
from tokenfeed import Corpus, Loader

ROWS, SEQ_LEN = 32, 4096
STEPS, MATRIX = scaled(200), scaled(8192, 8)
FIELDS = ("input_ids", "targets", "position_ids")


class WithPositions(Windows):
    def __getitem__(self, i: int) -> Any:
        return dict(zip(FIELDS, (*super().__getitem__(i), np.arange(SEQ_LEN)), strict=True))


def from_dataloader(data: Data) -> Iterator[Any]:
    for batch in dataloader(WithPositions(data, SEQ_LEN), 4, ROWS, shuffle=True, pin_memory=True):
        yield {key: value.to("cuda", non_blocking=True) for key, value in batch.items()}


def bare_copies() -> Iterator[Any]:
    block = torch.zeros(len(FIELDS), ROWS, SEQ_LEN, dtype=torch.int64, pin_memory=True)
    while True:
        yield block.to("cuda", non_blocking=True)


def ms_per_step(batches: Iterator[Any], work: Callable[[], object]) -> float:
    """The median of three runs; the first also warms up."""

    def run() -> Figures:
        torch.cuda.synchronize()
        watch = Stopwatch()
        for _ in range(STEPS):
            next(batches)
            work()
        torch.cuda.synchronize()
        return {TIME: watch.ms() / STEPS}

    return medians(run, 3)[TIME]


def delivery(data: Data) -> Result:
    def step() -> None:
        (matrix @ matrix)[0, 0].item()  # As logging a loss does, this waits for the GPU.

    def ours(**options: Any) -> Loader:
        options |= dict(seq_len=SEQ_LEN, batch_size=ROWS, fields=FIELDS)
        return loader_of(Corpus(data.text, dtype="uint16"), repeat=True, device="cuda", **options)

    if not torch.cuda.is_available():
        sys.exit("There is no GPU to measure.")
    matrix = torch.randn(MATRIX, MATRIX, dtype=torch.float16, device="cuda")
    alone = ms_per_step(iter(int, 1), step)
    contenders: dict[str, Callable[[], Iterator[Any]]] = {
        "a bare pinned copy": bare_copies,
        "DataLoader(pin_memory=True), 4 workers": lambda: from_dataloader(data),
        "tokenfeed": ours,
        "tokenfeed, 4 threads": lambda: ours(num_threads=4),
    }
    if importlib.util.find_spec("tokenfeed._cuda"):
        contenders["tokenfeed, cuda_expand=True"] = lambda: ours(cuda_expand=True)
    result = Result(f"Delivering batches to {torch.cuda.get_device_name()}")
    for name, make in contenders.items():
        batches = make()
        result.figures[name] = {
            RATE: ROWS * SEQ_LEN / ms_per_step(batches, lambda: None) / 1e3,
            "Stall in a step, µs": 1e3 * (ms_per_step(batches, step) - alone),
        }
    return result
