"""tokenfeed beside other loaders, and beside the limit that memory sets."""

import itertools
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from benchmarks import limits, peers
from benchmarks.harness.data import BATCH, EOS, ROWS, SEQ_LEN, VOCAB_SIZE, Data, loader_of
from benchmarks.harness.process import isolated, megabytes
from benchmarks.harness.race import (
    CPU,
    PRIVATE,
    ROUNDS,
    Contender,
    fastest,
    measure,
    ours,
    race,
    waits,
)
from benchmarks.harness.result import FIRST_BATCH, RATE, Figures, Result
from benchmarks.harness.timing import Stopwatch, in_turn
from support import originals
from tokenfeed import Blend, Corpus
from tokenfeed.compat import gigagpt
from tokenfeed.compat.megatron import build_loaders

_Start: TypeAlias = Callable[[int], Iterator[Any]]  # It takes the number of workers.

WORKERS = sorted({0, 1, 2, min(len(os.sched_getaffinity(0)), 8)})
PROTEIN_ROW = 65_536
FILL = "Fill, %"


def _at_its_best(data: Data, name: str, start: _Start) -> Contender:
    return fastest(data, [Contender(f"{name} ({n} workers)", partial(start, n)) for n in WORKERS])


def _sample(data: Data) -> Data:
    (folder := data.folder / "sample").mkdir()
    return Data(folder, 5_000_000)


def _check_counts(data: Data, name: str, count_each_id: Callable[[], Any]) -> None:
    whole = np.bincount(data.mapped(), minlength=VOCAB_SIZE)
    found = isolated(count_each_id)
    if (found > whole).any() or found.sum() < 0.99 * data.size:
        raise RuntimeError(f"{name} does not deliver the data's tokens.")


def _check_tokens(data: Data, name: str, start: Callable[[], Iterator[Any]]) -> None:
    """In an epoch, it delivers nearly every token of the data, none twice, with its successor."""

    def counts() -> Any:
        found = np.zeros(VOCAB_SIZE, np.int64)
        for inputs, targets in itertools.islice(start(), data.size // BATCH - 1):
            inputs, targets = np.asarray(inputs), np.asarray(targets)
            real = targets != -100  # The data's last row is short.
            assert inputs.shape == (ROWS, SEQ_LEN)
            assert (inputs[:, 1:] == targets[:, :-1])[real[:, :-1]].all()
            found += np.bincount(inputs[real], minlength=VOCAB_SIZE)
        return found

    _check_counts(data, name, counts)


def _concat_peers(data: Data) -> dict[str, _Start]:
    options = peers.megatron_options(data.megatron, None)
    assert data.zephon.is_dir()
    return {
        "memmap DataLoader": partial(peers.memmap_dataloader, data),
        "grain": partial(peers.grain, data),
        "litdata": partial(peers.litdata, data),
        "OLMo-core": partial(peers.olmo_core, data),
        "Zephon": partial(peers.zephon, data),
        "megatron-core": partial(peers.megatron, options, data.folder / "cache"),
    }


def _check_concat(data: Data) -> None:
    assert data.limit
    starts: dict[str, Callable[[], Iterator[Any]]] = {
        "tokenfeed": lambda: (tuple(batch.values()) for batch in loader_of(data.corpus())),
        "limit": partial(limits.of_rows, data, [data.text], "mmap", 1),
        "limit of pread": partial(limits.of_rows, data, [data.text], "pread", 1),
        "NumPy": partial(peers.vectorised_numpy, data),
        **{name: partial(start, 0) for name, start in _concat_peers(data).items()},
    }
    for name, start in starts.items():
        _check_tokens(data, name, start)


def concat(data: Data) -> Result:
    peers.load("grain", "litdata.streaming", peers.MEGATRON, "olmo_core.data", "zephon")
    _check_concat(_sample(data))
    options = peers.megatron_options(data.megatron, None)
    contenders = [
        limits.contender("limit", data, [data.text], "mmap"),
        ours("tokenfeed", data.corpus),
        Contender("NumPy", partial(peers.vectorised_numpy, data)),
        Contender("compat.megatron", lambda: peers.forever(build_loaders(**options)[0] or ())),
        *(_at_its_best(data, name, start) for name, start in _concat_peers(data).items()),
    ]
    title = "Shuffled concat: 250M uint16 tokens, 8 x 2,048, int64 inputs and targets"
    result = race(data, title, contenders)
    result.expect_ratio("tokenfeed", "limit", "at least", 0.9)
    result.expect_ratio("tokenfeed", "NumPy", "at least", 2)
    result.expect_ratio("compat.megatron", "megatron-core", "at least", 40)
    return result


def proteins(data: Data) -> Result:
    """tokenfeed reads the tokens twice: to find where the proteins end, and to copy them."""

    def speedrun(make: Any) -> Iterator[Any]:
        os.chdir(data.proteins.parent)  # It takes only relative patterns.
        return iter(make(data.proteins.name, PROTEIN_ROW, 0, 1, 0, EOS, 1, 10**6).next_batch, None)

    assert data.limit
    corpus = partial(Corpus, data.proteins, eos_id=EOS)
    options = {"packing": "greedy", "shuffle": False, "fields": "input_ids", "dtype": torch.int32}
    tokenfeed = ours("tokenfeed", corpus, seq_len=PROTEIN_ROW, batch_size=1, **options)
    rows = corpus().num_tokens // PROTEIN_ROW
    limit = partial(limits.of_proteins, data, PROTEIN_ROW)
    contenders = [Contender("limit", limit, rows * PROTEIN_ROW, is_loader=False), tokenfeed]
    if originals.ESM.exists():
        start = partial(speedrun, originals.load_esm().DistributedPaddedDataLoader)
        tokens = tokenfeed.tokens_per_batch
        contenders.append(Contender("ESM2 speedrun", start, tokens, passes=rows + 5))
    title = "Proteins, greedy: 100M uint8 tokens, 1 x 65,536, int32, scan included"
    result = race(data, title, contenders)
    result.expect_ratio("tokenfeed", "limit", "at least", 0.8)
    if originals.ESM.exists():
        result.expect_ratio("tokenfeed", "ESM2 speedrun", "at least", 250)
    return result


def best_fit(data: Data) -> Result:
    def trl_counts() -> Any:
        rows = peers.trl_packed(sample)().data["input_ids"].combine_chunks().flatten()
        return np.bincount(rows.to_numpy(), minlength=VOCAB_SIZE)

    def trl() -> Figures:
        pack = peers.trl_packed(data)
        watch, cpu = Stopwatch(), Stopwatch(time.process_time)
        fill = 100 * data.size / len(pack()) / SEQ_LEN
        return {RATE: watch.rate(data.size), CPU: 1e6 * cpu.ms() / data.size, FILL: fill}

    peers.load("trl.data_utils")
    _check_counts(sample := _sample(data), "TRL", trl_counts)
    assert len(data.lengths)
    packed = ours("tokenfeed", data.corpus, packing="best_fit", fields="transformers")
    fill = {FILL: 100 * packed.tokens_per_batch / BATCH}
    trials = {"tokenfeed": lambda: measure(data, packed, True) | fill, "TRL's packing alone": trl}
    title = "Shuffled best_fit with the transformers fields: 250M tokens"
    result = Result(title, in_turn(trials, ROUNDS, fork=True), decimals=2)
    result.expect_ratio("tokenfeed", "TRL's packing alone", "at least", 40)
    result.expect_ratio("tokenfeed", "TRL's packing alone", "at least", 1, FILL)
    return result


def blend(data: Data) -> Result:
    def thirds() -> Blend:
        sources = zip(data.thirds, (0.5, 0.3, 0.2), strict=True)
        return Blend({prefix.name: (Corpus(prefix), weight) for prefix, weight in sources})

    peers.load(peers.MEGATRON)
    options = peers.megatron_options(data.megatron, None, isolated=True)
    contenders = [
        ours("tokenfeed", thirds, isolate=True, fields=("input_ids", "targets", "position_ids")),
        _at_its_best(
            data, "megatron-core", partial(peers.megatron, options, data.folder / "cache")
        ),
    ]
    title = "Blend of three, isolated, with position_ids (megatron-core: one source)"
    result = race(data, title, contenders)
    result.expect_ratio("tokenfeed", "megatron-core", "at least", 100)
    return result


def giga(data: Data) -> Result:
    def batches(module: Any, text: Path) -> Iterator[Any]:
        return peers.forever(module.get_dataloader(text, SEQ_LEN, ROWS))

    def original(workers: int) -> Iterator[Any]:
        return batches(originals.load_gigagpt(workers=workers), data.text)

    _check_tokens(sample := _sample(data), "compat.gigagpt", partial(batches, gigagpt, sample.text))
    contenders = [Contender("compat.gigagpt", partial(batches, gigagpt, data.text))]
    if originals.GIGAGPT.exists():
        contenders.append(_at_its_best(data, "gigaGPT", original))
    result = race(data, "gigaGPT's batches: 8 x 2,048, int32 inputs and labels", contenders)
    if originals.GIGAGPT.exists():
        result.expect_ratio("compat.gigagpt", "gigaGPT", "at least", 10)
    return result


def start(data: Data) -> Result:
    """The resident size includes mapped pages of the files, which the kernel can drop."""

    def trial(make: Callable[[Path], Any]) -> Figures:
        data.warm(data.huge.with_suffix(".idx"))
        with tempfile.TemporaryDirectory(dir=data.folder) as cache:
            before, mapped, watch = megabytes("VmRSS"), megabytes("RssFile"), Stopwatch()
            next(batches := make(Path(cache)))
            took = watch.ms()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6 - before
            private = peak - (megabytes("RssFile") - mapped)
            del batches
            written = sum(path.stat().st_size for path in Path(cache).iterdir()) / 1e6
        return {FIRST_BATCH: took, PRIVATE: private, "Peak resident MB": peak, "Cache MB": written}

    peers.load(peers.MEGATRON)
    options = peers.megatron_options(data.huge, 400 * data.size // SEQ_LEN - 1)
    makers: dict[str, Callable[[Path], Any]] = {
        "tokenfeed": lambda _: loader_of(Corpus(data.huge)),
        "tokenfeed, best_fit": lambda _: loader_of(Corpus(data.huge), packing="best_fit"),
        "compat.megatron": lambda _: build_loaders(**options)[0],
        "megatron-core": lambda cache: peers.megatron(options, cache, 0),
    }
    figures = in_turn({name: partial(trial, make) for name, make in makers.items()}, 3, fork=True)
    result = Result("The first batch of 100B tokens in 143M documents", figures)
    for name, least in [("tokenfeed", 100), ("tokenfeed, best_fit", 100), ("compat.megatron", 3)]:
        result.expect_ratio("megatron-core", name, "at least", least, FIRST_BATCH)
    result.expect("tokenfeed's private MB", result.get("tokenfeed", PRIVATE), "at most", 100)
    return result


def settings(data: Data) -> Result:
    """The defaults, one worker and 8 MiB of batches, hold while more gains only noise here."""

    def long_waits(packing: str) -> Figures:
        next(batches := ours("", data.corpus, packing=packing).start())
        return waits(batches, 5000)  # These cross two windows' edges.

    packed: dict[str, Any] = {"packing": "best_fit", "fields": "transformers"}
    variants: dict[str, dict[str, Any]] = {
        "8 x 2,048": {},
        "8 x 2,048, two threads": {"num_threads": 2},
        "8 x 2,048, prefetch=4": {"prefetch": 4},
        "8 x 2,048, prefetch=64": {"prefetch": 64},
        "8 x 2,048, rank 0 of 1,024": {"rank": 0, "world_size": 1024},
        "8 x 2,048, best_fit, rank 0 of 1,024": {"rank": 0, "world_size": 1024, **packed},
        "64 x 8,192": {"batch_size": 64, "seq_len": 8192},
        "64 x 8,192, two threads": {"batch_size": 64, "seq_len": 8192, "num_threads": 2},
    }
    contenders = [ours(name, data.corpus, **options) for name, options in variants.items()]
    result = race(data, "tokenfeed's settings", contenders)
    trials = {f"5,000 steps of {p}": partial(long_waits, p) for p in ("concat", "best_fit")}
    result.figures |= in_turn(trials, 1, fork=True)
    return result
