"""What tokenfeed alone is held to: requests, bytes, waiting and memory."""

import contextlib
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.blocks import REPEATS, memory_bound_mb
from benchmarks.harness.data import BATCH, ROWS, Data, loader_of
from benchmarks.harness.process import children, megabytes, watching_peaks
from benchmarks.harness.result import TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch, milliseconds, waits_ms
from benchmarks.remote.bucket import bucket_of, write_llmc
from benchmarks.remote.contenders import Tokenfeed, grid_in
from tokenfeed import Blend

_MANY_SHARDS, _SMALL_SHARD_TOKENS = scaled(10_000), 2048
_KEYS_PER_LISTING = 1000  # S3's limit.
_SAMPLES, _SAMPLE_TOKENS = 16, 256  # Of the fingerprint.
_OTHER_REQUESTS = 4
_STEP_TOKENS_PER_SECOND = 200_000
_LOADER, _CHILD, _BOUND = "The loader's peak MB", "Its child's peak MB", "The loader's bound, MB"


def _watching_memory() -> contextlib.AbstractContextManager[Figures]:
    """What this process gains, other than pages of files, and all that its children hold."""

    def own() -> float:
        return megabytes("RssAnon") + megabytes("RssShmem")

    before = own()
    gauges = {_CHILD: lambda: megabytes("VmRSS", children()), _LOADER: lambda: own() - before}
    return watching_peaks(gauges, 0.02)


def _expect_bounded_memory(result: Result) -> None:
    for name, figures in result.figures.items():
        result.expect(f"{name} ({_LOADER})", figures[_LOADER], "at most", figures[_BOUND])
    result.expect_all(_CHILD, "at most", 200)


def _sampled_shards() -> int:
    """How many shards the evenly spaced samples touch. Some lie across the edge between two."""
    last_start = _MANY_SHARDS * _SMALL_SHARD_TOKENS - _SAMPLE_TOKENS
    starts = [last_start * i // (_SAMPLES - 1) for i in range(_SAMPLES)]
    ends = [start + _SAMPLE_TOKENS - 1 for start in starts]
    return len({token // _SMALL_SHARD_TOKENS for token in starts + ends})


def _write_many_shards(data: Data) -> Path:
    tokens = data.mapped()[: _MANY_SHARDS * _SMALL_SHARD_TOKENS]
    return data.llmc("many", np.split(tokens, _MANY_SHARDS))[0].parent


def _open_and_save(contender: Tokenfeed, port: int, cache: Path) -> Figures:
    """Making a state takes the fingerprint."""
    return {TIME: milliseconds(lambda: contender.open(port, cache).state_dict())}


def opening(data: Data) -> Result:
    with bucket_of(data.folder, _write_many_shards) as bucket:
        figures = bucket.run(_open_and_save, Tokenfeed(prefix="many"))
        requests = bucket.proxy.take_traffic().requests
    result = Result(f"Opening {_MANY_SHARDS:,} URLs and saving a state", {"tokenfeed": figures})
    # Each of those shards takes one request for its header, and one for the sample.
    most = _MANY_SHARDS // _KEYS_PER_LISTING + 2 * _sampled_shards() + _OTHER_REQUESTS
    result.expect("requests", requests, "at most", most)
    return result


def _one_rank(contender: Tokenfeed, port: int, cache: Path) -> tuple[int, Figures]:
    """The bytes of the tokens that the rank gets in an epoch, and its memory."""
    with _watching_memory() as peaks:
        loader = contender.open(port, cache)
        for _ in loader:
            pass
    loader.seek(1)
    bound = memory_bound_mb(*grid_in(loader.state_dict()), contender.world_size, fetches=True)
    return 2 * loader.stats()["tokens"], peaks | {_BOUND: bound}


def fetching(data: Data) -> Result:
    result = Result("An epoch from object storage, as one rank of 8", decimals=3)
    with bucket_of(data.folder, write_llmc) as bucket:
        for packing in ("concat", "dense"):
            used, memory = bucket.run(_one_rank, Tokenfeed(packing, world_size=8))
            requests, size = bucket.proxy.take_traffic()
            figures = {"Bytes fetched / used": size / used, "Requests": requests}
            result.figures[packing] = figures | memory
    result.expect_all("Bytes fetched / used", "at most", 1.25)
    _expect_bounded_memory(result)
    return result


def _steps_of_a_blend(contender: Tokenfeed, port: int, cache: Path, *, changes: bool) -> None:
    sources = {name: (contender.corpus(port), 1.0) for name in "ab"}
    loader = loader_of(Blend(sources), shuffle="blocks", rank=0, world_size=8)
    for step in range(100):
        if changes:
            loader.set_weights({"a": 1 + step / 1000})
        next(loader)
        time.sleep(0.01)


def reweighting(data: Data) -> Result:
    result = Result("100 steps of a blend from object storage, as one rank of 8")
    with bucket_of(data.folder, write_llmc) as bucket:
        for name, changes in [("fixed weights", False), ("set_weights at each step", True)]:
            bucket.run(partial(_steps_of_a_blend, changes=changes), Tokenfeed())
            result.figures[name] = {"MiB fetched": bucket.proxy.take_traffic().bytes / 2**20}
    result.expect_ratio("set_weights at each step", "fixed weights", "at most", 1.25, "MiB fetched")
    return result


def _across_rounds(contender: Tokenfeed, port: int, cache: Path) -> Figures:
    """Trains, with a sleep for each step, from shortly before a round's end until after it."""
    with _watching_memory() as peaks:
        loader = contender.open(port, cache)
        loader.seek(1)
        grid = grid_in(loader.state_dict())
        steps_per_pass = grid.lanes // (ROWS * contender.world_size)  # One row from each lane.
        margin = steps_per_pass + 32  # On either side, enough to use every block of that round.
        loader.seek(steps_per_pass * grid.block_rows - margin)
        next(batches := iter(loader))
        watch = Stopwatch()
        waits = waits_ms(batches, 2 * margin, BATCH / _STEP_TOKENS_PER_SECOND)
        figures = {"Waiting, %": 100 * sum(waits) / watch.ms(), "Longest wait, ms": max(waits)}
    bound = memory_bound_mb(*grid, contender.world_size, fetches=True)
    return {"Lanes": grid.lanes} | figures | peaks | {_BOUND: bound}


def waiting(data: Data) -> Result:
    contenders = {
        "concat": Tokenfeed("concat"),
        "dense": Tokenfeed("dense"),
        "dense, 5B tokens": Tokenfeed("dense", repeats=REPEATS),
    }
    with bucket_of(data.folder, write_llmc) as bucket:
        figures = {name: bucket.run(_across_rounds, each) for name, each in contenders.items()}
    result = Result("Waiting for object storage, across a round's end", figures)
    result.expect_all("Waiting, %", "under", 1)
    _expect_bounded_memory(result)
    return result
