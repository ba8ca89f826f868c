"""Tokens/s delivered to the GPU, and the stall that loading adds to a step.

With --trial it only tries everything out, on so little work that the figures mean nothing.
"""

import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from report import Report
from tokenfeed import Corpus, Loader
from tokenfeed._tools import synthetic

ROWS, SEQ_LEN = 32, 4096
STEPS, TOKENS, MATRIX = (2, 10**6, 8) if "--trial" in sys.argv else (200, 250_000_000, 8192)
FIELDS = ("input_ids", "targets", "position_ids")


class Windows(Dataset[dict[str, Any]]):
    def __init__(self, path: Path) -> None:
        self._tokens = np.memmap(path, np.uint16, "r", offset=1024)

    def __len__(self) -> int:
        return (len(self._tokens) - 1) // SEQ_LEN

    def __getitem__(self, i: int) -> dict[str, Any]:
        window = self._tokens[i * SEQ_LEN :][: SEQ_LEN + 1].astype(np.int64)
        return dict(zip(FIELDS, (window[:-1], window[1:], np.arange(SEQ_LEN)), strict=True))


def from_dataloader(path: Path) -> Iterator[Any]:
    options: dict[str, Any] = {"shuffle": True, "num_workers": 4, "persistent_workers": True}
    loader = DataLoader(Windows(path), ROWS, pin_memory=True, drop_last=True, **options)
    while True:
        for batch in loader:
            yield {key: value.to("cuda", non_blocking=True) for key, value in batch.items()}


def bare_copies() -> Iterator[Any]:
    block = torch.zeros(len(FIELDS), ROWS, SEQ_LEN, dtype=torch.int64, pin_memory=True)
    while True:
        yield block.to("cuda", non_blocking=True)


def seconds_per_step(batches: Iterator[Any], work: Callable[[], object]) -> float:
    """The median of three runs; the first also warms up."""
    runs = []
    for _ in range(3):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(STEPS):
            next(batches)
            work()
        torch.cuda.synchronize()
        runs.append((time.perf_counter() - started) / STEPS)
    return statistics.median(runs)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("There is no GPU to measure.")
    report = Report()
    report.note("GPU", torch.cuda.get_device_name())
    matrix = torch.randn(MATRIX, MATRIX, dtype=torch.float16, device="cuda")

    def step() -> None:
        (matrix @ matrix)[0, 0].item()  # As logging a loss does, this waits for the GPU.

    alone = seconds_per_step(iter(int, 1), step)
    with tempfile.TemporaryDirectory() as folder:
        tokens = synthetic.documents(TOKENS, mean_length=700, vocab_size=50257)
        path = synthetic.write_llmc(Path(folder, "a.bin"), tokens)
        options: dict[str, Any] = {
            "shuffle": True,
            "repeat": True,
            "fields": FIELDS,
            "device": "cuda",
        }

        def ours(**more: Any) -> Loader:
            return Loader(Corpus(path), seq_len=SEQ_LEN, batch_size=ROWS, **options, **more)

        contenders: dict[str, Callable[[], Iterator[Any]]] = {
            "a bare pinned copy": bare_copies,
            "DataLoader(pin_memory=True), 4 workers": lambda: from_dataloader(path),
            "tokenfeed": ours,
            "tokenfeed, 4 threads": lambda: ours(num_threads=4),
        }
        if importlib.util.find_spec("tokenfeed._cuda"):
            contenders["tokenfeed, cuda_expand=True"] = lambda: ours(cuda_expand=True)
        for name, make in contenders.items():
            batches = make()
            rate = ROWS * SEQ_LEN / seconds_per_step(batches, lambda: None)
            stall = seconds_per_step(batches, step) - alone
            report.note(name, f"{rate / 1e6:,.0f}M tokens/s, stall {stall * 1e6:,.0f} us per step")


if __name__ == "__main__":
    main()
