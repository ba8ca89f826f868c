"""What `balance` gains and costs, and what a slice for context parallelism costs.

The data has 30% of its tokens in documents of mean length 20,000, and the rest in documents of
mean length 700. The page cache is warm.
"""

import itertools
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.harness.data import EOS, Data, loader_of
from benchmarks.harness.process import isolated
from benchmarks.harness.result import TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch, in_turn, time_to_drain
from benchmarks.scale import ROUNDS
from tokenfeed import ContextParallel, Corpus, Loader

SEQ_LEN, RANKS, UPDATE = scaled(32_768, 2048), scaled(64, 4), 8
TOKENS, VOCABULARY = scaled(400_000_000), 256
FIELDS = ("input_ids", "targets", "position_ids", "cu_seqlens", "max_seqlen")
CPU, SHARE = "CPU µs", "Times C, over the whole"


def write_mix(data: Data) -> Path:
    random = np.random.default_rng(0)
    lengths = [
        random.lognormal(np.log(mean) - 0.5, 1, round(share * TOKENS / mean))
        for mean, share in ((700, 0.7), (20_000, 0.3))
    ]
    ends = np.cumsum(random.permutation(np.concatenate(lengths)).astype(np.int64) + 1)
    tokens = random.integers(3, VOCABULARY, ends[-1], dtype=np.uint16)
    tokens[ends - 1] = EOS
    return data.llmc("mix", [tokens])[0]


def long_rows(corpus: Corpus, **options: Any) -> Loader:
    usual: dict[str, Any] = dict(seq_len=SEQ_LEN, batch_size=1, packing="best_fit", fields=FIELDS)
    return loader_of(corpus, **usual | dict(rank=0, world_size=RANKS, repeat=True) | options)


def excess(corpus: Corpus, **options: Any) -> float:
    """By how many per cent the slowest rank of a step exceeds the mean, over 20 updates."""

    def cost(batch: dict[str, Any]) -> float:
        """One term is for the layers that work on each token, and one for attention."""
        lengths = np.diff(batch["cu_seqlens"].numpy())
        return float((lengths * (1 + lengths / 24_576)).sum())

    loaders = (long_rows(corpus, rank=r, num_batches=20 * UPDATE, **options) for r in range(RANKS))
    costs = np.array([list(map(cost, loader)) for loader in loaders])
    return 100 * float(costs.max(0).mean() / costs.mean() - 1)


def balance(data: Data) -> Result:
    def run(**options: Any) -> Figures:
        with long_rows(corpus, num_batches=scaled(2000), **options) as loader:
            return time_to_drain(loader)

    corpus, slowest = Corpus(write_mix(data), eos_id=EOS), "Slowest rank over the mean, %"
    result = Result("balance on 64 ranks, and the loader's time for 2,000 batches")
    for packing in ("best_fit", "dense"):
        variants = {packing: None, f"{packing}, balanced": UPDATE}
        trials = {name: partial(run, packing=packing, balance=n) for name, n in variants.items()}
        result.figures |= in_turn(trials, ROUNDS)
        for name, steps in variants.items():
            result.figures[name][slowest] = excess(corpus, packing=packing, balance=steps)
        result.expect_ratio(packing, f"{packing}, balanced", "over", 0.9, TIME)
    # dense has no such target, as a rank sorts only its own rows.
    result.expect(slowest, result.get("best_fit, balanced", slowest), "at most", 10)
    return result


def cpu_by_thread() -> Counter[str]:
    """Nanoseconds so far, by the threads' names."""
    spent: Counter[str] = Counter()
    for task in Path("/proc/self/task").iterdir():
        name = (task / "comm").read_text().strip()
        spent[name] += int((task / "schedstat").read_text().split()[0])
    return spent


def cpu_of_batch(corpus: Corpus, batch_size: int, **options: Any) -> Figures:
    """The microseconds of all threads but the planning one, which gets time to plan ahead."""
    options |= dict(world_size=1, batch_size=batch_size, pad_segments_to=16)
    count = scaled(1000) // batch_size
    with long_rows(corpus, **options) as loader:
        for _ in itertools.islice(loader, 64):
            time.sleep(0.001)
        before = cpu_by_thread()
        for _ in range(count):
            next(loader)
        time.sleep(0.001)  # The kernel counts a thread's time when it stops running.
        spent = cpu_by_thread() - before
    return {CPU: (spent.total() - spent["tokenfeed-plan"]) / 1000 / count}


def slices(data: Data) -> Result:
    """A share of 1 means that the C slices together cost as much as the whole batch.

    Two costs don't shrink with a slice: handing tensors over, which the rows of 64 slots show, and
    the cache misses of `zigzag_segments`, which reads two short pieces of every document.
    """
    corpus, result = Corpus(write_mix(data), eos_id=EOS), Result("A slice for one of C ranks")
    layouts: Any = "contiguous", "zigzag", "zigzag_segments"
    for rows in (1, 8):
        trial, whole = partial(cpu_of_batch, corpus, rows), f"{rows} x 32,768"
        trials, sizes = {whole: trial, f"{rows} x 64": partial(trial, seq_len=64)}, {}
        for layout, size in itertools.product(layouts, (2, 4, 8)):
            name = f"{whole}, {layout}, C = {size}"
            part = ContextParallel(rank=1, size=size, layout=layout)
            trials[name], sizes[name] = partial(trial, context_parallel=part), size
        result.figures |= in_turn(trials, ROUNDS)
        for name, size in sizes.items():
            result.figures[name][SHARE] = size * result.get(name, CPU) / result.get(whole, CPU)
    result.expect_all(SHARE, "at most", 1.5)
    return result


class TinyModel(nn.Module):
    """One layer of causal attention within each segment."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCABULARY, 3 * width), nn.Linear(width, VOCABULARY)

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        segments = self.tokens(batch["input_ids"][None]).split(
            batch["cu_seqlens"].diff().tolist(), 2
        )
        attend = partial(nn.functional.scaled_dot_product_attention, is_causal=True)
        hidden = torch.cat([attend(*segment.chunk(3, -1)) for segment in segments], 2)
        return nn.functional.cross_entropy(self.head(hidden[0, 0]), batch["targets"][0])


def train(rank: int, path: Path) -> dict[str, Figures]:
    """The two ranks meet after every step, as those of FSDP do."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{path}.store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(TinyModel())
    make = partial(long_rows, Corpus(path, eos_id=EOS), rank=rank, world_size=2)
    loaders = {"without balance": make(), "with balance": make(balance=UPDATE)}
    figures = {name: {TIME: 0.0} for name in loaders}
    for _, name in itertools.product(range(scaled(8)), loaders):
        dist.barrier()
        watch = Stopwatch()
        for _ in range(UPDATE):
            model(next(loaders[name])).backward()
        figures[name][TIME] += watch.ms()
    dist.destroy_process_group()
    return figures


def attention(data: Data) -> Result:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    path = write_mix(data)
    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(lambda rank: isolated(partial(train, rank, path), fresh=True), (0, 1))
    return Result("8 updates of attention on 2 ranks", first)
