"""What `balance` gains and costs, and what a slice for context parallelism costs.

The data has 30% of its tokens in documents of mean length 20,000, and the rest in documents of
mean length 700. The page cache is warm.
"""

import itertools
import os
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn

from report import Report
from scale import medians_in_turn, milliseconds
from tokenfeed import ContextParallel, Corpus, Loader
from tokenfeed._tools import synthetic

SEQ_LEN, RANKS, UPDATE = 32_768, 64, 8
TOKENS, VOCABULARY = 400_000_000, 256
FIELDS = ("input_ids", "targets", "position_ids", "cu_seqlens", "max_seqlen")


def write_mix(folder: str) -> Path:
    random = np.random.default_rng(0)
    lengths = [
        random.lognormal(np.log(mean) - 0.5, 1, round(share * TOKENS / mean))
        for mean, share in ((700, 0.7), (20_000, 0.3))
    ]
    ends = np.cumsum(random.permutation(np.concatenate(lengths)).astype(np.int64) + 1)
    tokens = random.integers(3, VOCABULARY, ends[-1], dtype=np.uint16)
    tokens[ends - 1] = synthetic.EOS_ID
    return synthetic.write_llmc(Path(folder, "mix.bin"), tokens)


def loader_of(corpus: Corpus, **options: Any) -> Loader:
    usual: dict[str, Any] = dict(seq_len=SEQ_LEN, batch_size=1, packing="best_fit", shuffle=True)
    usual |= dict(fields=FIELDS, rank=0, world_size=RANKS, repeat=True)
    return Loader(corpus, **usual | options)


def excess(corpus: Corpus, **options: Any) -> float:
    """By what share the slowest rank of a step exceeds the mean, over 20 updates."""

    def cost(batch: dict[str, Any]) -> float:
        lengths = np.diff(batch["cu_seqlens"].numpy())
        return float((lengths * (1 + lengths / 24_576)).sum())

    loaders = (loader_of(corpus, rank=r, num_batches=20 * UPDATE, **options) for r in range(RANKS))
    costs = np.array([list(map(cost, loader)) for loader in loaders])
    return float(costs.max(0).mean() / costs.mean() - 1)


def measure_excess(report: Report, corpus: Corpus) -> None:
    for packing in ("best_fit", "dense"):
        before, after = (excess(corpus, packing=packing, balance=n) for n in (None, UPDATE))
        report.note(f"slowest rank over the mean, {packing}", f"{before:.1%}")
        if packing == "best_fit":
            report.check("  with balance", f"{after:.1%}", "at most 10%", after <= 0.1)
        else:
            report.note("  with balance, of each rank's own rows", f"{after:.1%}")


def measure_balancing(report: Report, corpus: Corpus) -> None:
    def run_ms(packing: str, balance: int | None) -> float:
        with loader_of(corpus, packing=packing, balance=balance, num_batches=2000) as loader:
            return milliseconds(lambda: sum(1 for _ in loader))

    for packing in ("best_fit", "dense"):
        plain, balanced = medians_in_turn(*(partial(run_ms, packing, n) for n in (None, UPDATE)))
        loss = 1 - plain / balanced
        report.note(
            f"2,000 batches, {packing}, without and with", f"{plain:.0f} and {balanced:.0f} ms"
        )
        report.check("  speed lost to balance", f"{loss:.1%}", "under 10%", loss < 0.1)


def cpu_by_thread() -> Counter[str]:
    """Nanoseconds so far, by the threads' names."""
    spent: Counter[str] = Counter()
    for task in Path("/proc/self/task").iterdir():
        name = (task / "comm").read_text().strip()
        spent[name] += int((task / "schedstat").read_text().split()[0])
    return spent


def cpu_of_batch(corpus: Corpus, batch_size: int, **options: Any) -> float:
    """The microseconds of all threads but the planning one, which gets time to plan ahead."""
    options |= dict(world_size=1, batch_size=batch_size, pad_segments_to=16)
    count = 1000 // batch_size
    with loader_of(corpus, **options) as loader:
        for _ in itertools.islice(loader, 64):
            time.sleep(0.001)
        before = cpu_by_thread()
        for _ in range(count):
            next(loader)
        time.sleep(0.001)  # The kernel counts a thread's time when it stops running.
        spent = cpu_by_thread() - before
    return (spent.total() - spent["tokenfeed-plan"]) / 1000 / count


def measure_slices(report: Report, corpus: Corpus, batch_size: int) -> None:
    layouts: Any = "contiguous", "zigzag", "zigzag_segments"
    cases = list(itertools.product(layouts, (2, 4, 8)))
    parts = (ContextParallel(rank=1, size=size, layout=layout) for layout, size in cases)
    trial = partial(cpu_of_batch, corpus, batch_size)
    whole, least, *slices = medians_in_turn(
        trial, partial(trial, seq_len=64), *(partial(trial, context_parallel=p) for p in parts)
    )
    report.note(
        f"CPU time of {batch_size} x 32,768 slots, and of {batch_size} x 64",
        f"{whole:.0f} and {least:.0f} us",
    )
    for (layout, size), took in zip(cases, slices, strict=True):
        share = took * size / whole
        report.check(f"  {layout}, C = {size}", f"{share:.2f} / C", "at most 1.5 / C", share <= 1.5)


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


def train(rank: int, path: Path) -> None:
    """The two ranks meet after every step, as those of FSDP do."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{path}.store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(TinyModel())
    corpus, seconds = Corpus(path, eos_id=synthetic.EOS_ID), [0.0, 0.0]
    loaders = [loader_of(corpus, rank=rank, world_size=2, balance=n) for n in (None, UPDATE)]
    for _, (i, loader) in itertools.product(range(8), enumerate(loaders)):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(UPDATE):
            model(next(loader)).backward()
        seconds[i] += time.perf_counter() - start
    if rank == 0:
        figure = "{:.1f} and {:.1f} s".format(*seconds)
        Report().note("8 updates of attention on 2 ranks, without and with", figure)
    dist.destroy_process_group()


def main() -> None:
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        corpus = Corpus(path := write_mix(folder), eos_id=synthetic.EOS_ID)
        measure_excess(report, corpus)
        measure_balancing(report, corpus)
        for batch_size in (1, 8):
            measure_slices(report, corpus, batch_size)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        spawn(train, (path,), nprocs=2)  # type: ignore[no-untyped-call]
    report.finish()


if __name__ == "__main__":
    main()
