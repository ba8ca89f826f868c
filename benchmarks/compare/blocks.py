"""Order 2 in a large job: its speed, reads, jumps and memory."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from compare.data import EOS, SEQ_LEN, Data
from compare.measure import Figures, in_turn
from compare.race import ROUNDS, Result, loader_entry, race
from memory_use import megabytes
from tokenfeed import Corpus, Loader

# The text is repeated to 5B tokens, which is enough for 1,024 lanes of full-sized blocks.
_REPEATS = 20


def _repeated(data: Data, times: int = _REPEATS, **options: Any) -> Corpus:
    return Corpus([data.text] * times, dtype="uint16", eos_id=EOS, **options)


def speed(data: Data) -> Result:
    large, small = partial(_repeated, data), partial(_repeated, data, 1)
    one_of_many = {"rank": 0, "world_size": 1024}
    variants: dict[str, tuple[Callable[[], Corpus], dict[str, Any]]] = {
        "dense": (large, {"packing": "dense"}),
        "best_fit": (large, {"packing": "best_fit"}),
        "dense, rank 0 of 1,024": (large, {"packing": "dense", **one_of_many}),
        "best_fit, rank 0 of 1,024": (large, {"packing": "best_fit", **one_of_many}),
        "dense, 250M tokens": (small, {"packing": "dense"}),
        "best_fit, 250M tokens": (small, {"packing": "best_fit"}),
        "dense, 250M tokens, rank 0 of 1,024": (small, {"packing": "dense", **one_of_many}),
    }
    entries = [
        loader_entry(name, corpus, fields="transformers", **options)
        for name, (corpus, options) in variants.items()
    ]
    result = race(data, "Shuffled dense with the transformers fields: 5B tokens", entries)
    result.versus("dense", 0.5, ours="dense, rank 0 of 1,024")
    result.versus("best_fit, rank 0 of 1,024", 50, ours="dense, rank 0 of 1,024")
    result.versus("best_fit", 1, ours="dense")
    return result


def _reads_so_far() -> tuple[int, int]:
    counts = Path("/proc/self/io").read_text().split()
    return int(counts[counts.index("syscr:") + 1]), int(counts[counts.index("rchar:") + 1])


def reads(data: Data) -> Result:
    def trial(corpus: Corpus, packing: str, _: int) -> Figures:
        sizes: dict[str, Any] = dict(seq_len=SEQ_LEN, batch_size=4, rank=100, world_size=768)
        loader = Loader(corpus, packing=packing, shuffle="blocks", isolate=True, **sizes)
        before = _reads_so_far()
        batches = sum(1 for _ in loader)
        calls, size = (now - then for now, then in zip(_reads_so_far(), before, strict=True))
        used = 2 * loader.stats()["tokens"]
        return {"reads_per_batch": calls / batches, "bytes_per_used": size / used}

    corpora = {
        "delimiter": _repeated(data, io="pread"),
        "Megatron index": Corpus([data.megatron] * _REPEATS, io="pread"),
    }
    trials = {
        f"{packing}, {name}": partial(trial, corpus, packing)
        for name, corpus in corpora.items()
        for packing in ("dense", "concat")
    }
    result = Result("pread, an epoch as one of 768 ranks of 4 rows, isolated", in_turn(trials, 1))
    for key, label, most in [
        ("reads_per_batch", "reads a batch", 1),
        ("bytes_per_used", "bytes / used", 3),
    ]:
        worst = max(figures[key] for figures in result.figures.values())
        result.targets.append((f"{most} / the most {label}", most / worst, 1))
    return result


def jumps(data: Data) -> Result:
    def trial(corpus: Corpus, _: int) -> Figures:
        times: dict[str, list[float]] = {"len_us": [], "seek_us": [], "state_dict_us": []}
        for _ in range(21):  # Each on a new loader, which has nothing cached.
            sizes: dict[str, Any] = dict(seq_len=SEQ_LEN, batch_size=4, rank=0, world_size=1024)
            loader = Loader(corpus, packing="dense", shuffle=True, **sizes)
            late = partial(loader.seek, corpus.num_tokens // (4 * 1024 * SEQ_LEN) - 1)
            calls: list[Callable[[], object]] = [loader.__len__, late, loader.state_dict]
            for found, call in zip(times.values(), calls, strict=True):
                started = time.perf_counter()
                call()
                found.append(1e6 * (time.perf_counter() - started))
        return {key: statistics.median(found) for key, found in times.items()}

    sizes = {"1B tokens": 10**9, "15T tokens": 15 * 10**12}
    trials = {name: partial(trial, _repeated(data, n // data.size)) for name, n in sizes.items()}
    result = Result("dense, as one of 1,024 ranks", in_turn(trials, ROUNDS))
    small, large = result.figures.values()
    result.targets += [
        (f"{key[:-3]} at 1B / at 15T", small[key] / large[key], 0.5) for key in small
    ]
    return result


def memory(data: Data) -> Result:
    def trial(io: str, world_size: int, _: int) -> Figures:
        held = partial(megabytes, [os.getpid()], "RssAnon", "status")
        before, peaks = held(), [0.0, 0.0]
        sizes: dict[str, Any] = dict(seq_len=SEQ_LEN, batch_size=8, rank=0, world_size=world_size)
        loader = Loader(_repeated(data, io=io), packing="dense", shuffle=True, **sizes)
        length = len(loader)
        for step, _batch in enumerate(loader):
            if step % 20 == 0:
                peaks[2 * step // length] = max(peaks[2 * step // length], held() - before)
        # As docs/guarantees.md has it: two rounds of blocks, and what is planned and filled ahead.
        block = 16 * 2**19 / 700 + 32 * 256 + 2**20 * (io == "pread")
        bound = 2 * 1024 / world_size * block + (32 + 128 * (io == "pread")) * 2**20
        return {"early_mb": peaks[0], "late_mb": peaks[1], "bound_mb": bound / 1e6}

    trials = {
        f"{io}, {ranks} rank(s)": partial(trial, io, ranks)
        for io in ("mmap", "pread")
        for ranks in (1, 8)
    }
    result = Result("dense, over an epoch of 5B tokens", in_turn(trials, 1))
    found = result.figures.values()
    room = min(each["bound_mb"] / max(each["early_mb"], each["late_mb"]) for each in found)
    growth = min(each["early_mb"] / each["late_mb"] for each in found)
    result.targets += [("bound / peak, at least", room, 1), ("first half / second", growth, 0.9)]
    return result
