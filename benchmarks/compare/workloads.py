"""Who runs on what, and the ratios that must hold."""

import itertools
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import originals
from compare import blocks, cold, limits, peers, shards
from compare.data import EOS, ROWS, SEQ_LEN, VOCAB_SIZE, Data
from compare.measure import Contender, Figures, in_turn, isolated, measure, waits
from compare.race import ROUNDS, Result, loader_entry, race, text_of
from memory_use import megabytes
from tokenfeed import Blend, Corpus, Loader
from tokenfeed.compat import gigagpt
from tokenfeed.compat.megatron import build_loaders

WORKERS = sorted({0, 1, 2, min(len(os.sched_getaffinity(0)), 8)})
BATCH = ROWS * SEQ_LEN
PROTEIN_ROW = 65_536


def _at_each_count(name: str, start: Callable[[int], Iterator[Any]]) -> list[Contender]:
    return [Contender(f"{name} ({n} workers)", partial(start, n), BATCH) for n in WORKERS]


def _concat_loaders(data: Data) -> dict[str, Callable[[int], Iterator[Any]]]:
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


def check_same_tokens(data: Data) -> None:
    """In an epoch, each delivers nearly every token of the data, none twice, with its successor."""

    def ours(**options: Any) -> Iterator[Any]:
        loader = Loader(text_of(data)(), seq_len=SEQ_LEN, batch_size=ROWS, shuffle=True, **options)
        return (tuple(batch.values()) for batch in loader)

    def counts(start: Callable[[], Iterator[Any]]) -> Any:
        found = np.zeros(VOCAB_SIZE, np.int64)
        for inputs, targets in itertools.islice(start(), data.size // BATCH - 1):
            inputs, targets = np.asarray(inputs), np.asarray(targets)
            real = targets != -100  # The data's last row is short.
            assert inputs.shape == (ROWS, SEQ_LEN)
            assert (inputs[:, 1:] == targets[:, :-1])[real[:, :-1]].all()
            found += np.bincount(inputs[real], minlength=VOCAB_SIZE)
        return found

    def packed() -> Any:
        rows = peers.trl_packed(data)().data["input_ids"].combine_chunks().flatten()
        return np.bincount(rows.to_numpy(), minlength=VOCAB_SIZE)

    assert data.limit
    whole = np.bincount(data.mapped(), minlength=VOCAB_SIZE)
    starts: dict[str, Callable[[], Iterator[Any]]] = {
        "tokenfeed": ours,
        "limit": partial(limits.of_rows, data, [data.text], "mmap", 1),
        "limit of pread": partial(limits.of_rows, data, [data.text], "pread", 1),
        "NumPy": partial(peers.vectorised_numpy, data),
        "gigaGPT's drop-in": lambda: iter(gigagpt.get_dataloader(data.text, SEQ_LEN, ROWS)),
        **{name: partial(start, 0) for name, start in _concat_loaders(data).items()},
    }
    for name, trial in (
        {name: partial(counts, s) for name, s in starts.items()} | {"TRL": packed}
    ).items():
        found = isolated(trial)
        if (found > whole).any() or found.sum() < 0.99 * data.size:
            raise SystemExit(f"{name} does not deliver the data's tokens.")


def concat(data: Data) -> Result:
    assert data.limit
    limit = partial(limits.of_rows, data, [data.text], "mmap", 200)
    loaders = _concat_loaders(data)
    options = peers.megatron_options(data.megatron, None)
    result = race(
        data,
        "Shuffled concat: 250M uint16 tokens, 8 x 2,048, int64 inputs and targets",
        [
            [Contender("limit", limit, 200 * BATCH, False)],
            loader_entry("tokenfeed", text_of(data)),
            [Contender("NumPy", partial(peers.vectorised_numpy, data), BATCH)],
            [
                Contender(
                    "compat.megatron",
                    lambda: peers.forever(build_loaders(**options)[0] or ()),
                    BATCH,
                )
            ],
            *(_at_each_count(name, start) for name, start in loaders.items()),
        ],
    )
    result.versus("limit", 0.9)
    result.versus("NumPy", 1.5)
    result.versus("megatron-core", 40, ours="compat.megatron")
    return result


def proteins(data: Data) -> Result:
    corpus = partial(Corpus, data.proteins, eos_id=EOS)
    options = {"packing": "greedy", "shuffle": False, "fields": "input_ids", "dtype": torch.int32}
    ours = loader_entry("tokenfeed", corpus, seq_len=PROTEIN_ROW, batch_size=1, **options)
    assert data.limit
    whole_rows = corpus().num_tokens // PROTEIN_ROW
    limit = partial(limits.of_proteins, data, PROTEIN_ROW)
    entries = [[Contender("limit", limit, whole_rows * PROTEIN_ROW, False)], ours]

    def speedrun(make: Any) -> Iterator[Any]:
        os.chdir(data.folder)  # It takes only relative patterns.
        return iter(make(data.proteins.name, PROTEIN_ROW, 0, 1, 0, EOS, 1, 10**6).next_batch, None)

    if originals.ESM.exists():
        original = partial(speedrun, originals.load_esm().DistributedPaddedDataLoader)
        entries.append(
            [Contender("ESM2 speedrun", original, ours[0].tokens_per_batch, passes=whole_rows + 5)]
        )
    result = race(
        data, "Proteins, greedy: 100M uint8 tokens, 1 x 65,536, int32, scan included", entries
    )
    result.versus("limit", 0.8)
    if originals.ESM.exists():
        result.versus("ESM2 speedrun", 250)
    return result


def best_fit(data: Data) -> Result:
    def trl(_: int) -> Figures:
        pack = peers.trl_packed(data)
        started, cpu = time.perf_counter(), time.process_time()
        rows = len(pack())
        return {
            "tokens_per_second": data.size / (time.perf_counter() - started),
            "cpu_ns_per_token": 1e9 * (time.process_time() - cpu) / data.size,
            "fill": data.size / rows / SEQ_LEN,
        }

    [ours] = loader_entry("tokenfeed", text_of(data), packing="best_fit", fields="transformers")
    fill = {"fill": ours.tokens_per_batch / BATCH}

    def tokenfeed(_: int) -> Figures:
        data.warm()
        return measure(ours, with_waits=True) | fill

    trials = {
        "tokenfeed": tokenfeed,
        "TRL's packing alone": trl,
    }
    assert len(data.lengths)
    result = Result(
        "Shuffled best_fit with the transformers fields: 250M tokens", in_turn(trials, ROUNDS)
    )
    result.versus("TRL's packing alone", 40)
    result.targets.append(
        ("fill / TRL's", fill["fill"] / result.figures["TRL's packing alone"]["fill"], 1)
    )
    return result


def blend(data: Data) -> Result:
    sources = list(zip(data.thirds, (0.5, 0.3, 0.2), strict=True))
    options = peers.megatron_options(data.megatron, None, isolated=True)
    result = race(
        data,
        "Blend of three, isolated, with position_ids (megatron-core: one source)",
        [
            loader_entry(
                "tokenfeed",
                lambda: Blend(
                    {prefix.name: (Corpus(prefix), weight) for prefix, weight in sources}
                ),
                isolate=True,
                fields=("input_ids", "targets", "position_ids"),
            ),
            _at_each_count(
                "megatron-core", partial(peers.megatron, options, data.folder / "cache")
            ),
        ],
    )
    result.versus("megatron-core", 100)
    return result


def giga(data: Data) -> Result:
    def batches(module: Any) -> Iterator[Any]:
        return peers.forever(module.get_dataloader(data.text, SEQ_LEN, ROWS))

    entries = [[Contender("compat.gigagpt", partial(batches, gigagpt), BATCH)]]
    if originals.GIGAGPT.exists():
        entries.append(
            _at_each_count("gigaGPT", lambda n: batches(originals.load_gigagpt(workers=n)))
        )
    result = race(data, "gigaGPT's batches: 8 x 2,048, int32 inputs and labels", entries)
    if originals.GIGAGPT.exists():
        result.versus("gigaGPT", 10, ours="compat.gigagpt")
    return result


def start(data: Data) -> Result:
    options = peers.megatron_options(data.huge, 400 * data.size // SEQ_LEN - 1)

    def held(field: str) -> float:
        return megabytes([os.getpid()], field, "status")

    def trial(make: Callable[[Path], Any], _: int) -> Figures:
        data.warm(data.huge.with_suffix(".idx"))
        with tempfile.TemporaryDirectory(dir=data.folder) as cache:
            before, mapped, started = held("VmRSS"), held("RssFile"), time.perf_counter()
            next(batches := make(Path(cache)))
            elapsed = time.perf_counter() - started
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
            mapped = held("RssFile") - mapped
            del batches
            written = sum(path.stat().st_size for path in Path(cache).iterdir())
        return {
            "first_batch_ms": 1e3 * elapsed,
            "peak_rss_mb": peak - before,
            "cache_mb": written / 1e6,
            "private_mb": peak - before - mapped,
        }

    def ours(packing: str, _: Path) -> Loader:
        return Loader(
            Corpus(data.huge), seq_len=SEQ_LEN, batch_size=ROWS, packing=packing, shuffle=True
        )

    makers: dict[str, Callable[[Path], Any]] = {
        "tokenfeed": partial(ours, "concat"),
        "tokenfeed, best_fit": partial(ours, "best_fit"),
        "compat.megatron": lambda _: build_loaders(**options)[0],
        "megatron-core": lambda cache: peers.megatron(options, cache, 0),
    }
    figures = in_turn({name: partial(trial, make) for name, make in makers.items()}, 3)
    result = Result("The first batch of 100B tokens in 143M documents", figures)
    for name, least in [("tokenfeed", 100), ("tokenfeed, best_fit", 100), ("compat.megatron", 3)]:
        ratio = figures["megatron-core"]["first_batch_ms"] / figures[name]["first_batch_ms"]
        result.targets.append((f"megatron-core's time / that of {name}", ratio, least))
    result.targets.append(
        ("100 MB / tokenfeed's private memory", 100 / figures["tokenfeed"]["private_mb"], 1)
    )
    return result


def _cold(shuffle: bool, data: Data) -> Result:
    trials = cold.trials(data, shuffle=shuffle)
    result = Result(
        f"Cold page cache, {'shuffled' if shuffle else 'in order'}", in_turn(trials, ROUNDS)
    )
    result.versus("plain reads", 0.8, *(name for name in trials if name.startswith("plain")))
    return result


def settings(data: Data) -> Result:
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
    result = race(
        data,
        "tokenfeed's settings",
        [loader_entry(n, text_of(data), **o) for n, o in variants.items()],
    )

    # 5,000 steps cross two windows' edges.
    def long_waits(options: dict[str, Any], _: int) -> Figures:
        next(batches := loader_entry("", text_of(data), **options)[0].start())
        return waits(batches, 5000)

    kinds = {"5,000 steps of concat": {}, "5,000 steps of best_fit": {"packing": "best_fit"}}
    result.figures |= in_turn({name: partial(long_waits, o) for name, o in kinds.items()}, 1)
    return result


WORKLOADS: dict[str, Callable[[Data], Result]] = {
    "concat": concat,
    "shards": shards.speed,
    "opening": shards.opening,
    "proteins": proteins,
    "best_fit": best_fit,
    "blend": blend,
    "gigagpt": giga,
    "dense": blocks.speed,
    "block_reads": blocks.reads,
    "block_jumps": blocks.jumps,
    "block_memory": blocks.memory,
    "settings": settings,
    "cold_shuffled": partial(_cold, True),
    "cold_in_order": partial(_cold, False),
    "start": start,
}
