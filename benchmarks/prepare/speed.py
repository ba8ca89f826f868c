"""`prepare` beside the bare engine, beside its peers, and from a bucket."""

import importlib
import json
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness.data import Data
from benchmarks.harness.result import Figures, Result
from benchmarks.harness.timing import Trials, in_turn
from benchmarks.prepare import ours, prose, rivals
from benchmarks.prepare.running import CORES, NEW, USUAL, Runner
from benchmarks.remote import bucket
from benchmarks.remote.proxy import DELAY_MS
from support import servers

FETCHED = "Bytes served / needed"


def _title(text: str, texts: list[str]) -> str:
    return f"{text}, on {sum(len(each.encode()) for each in texts) / 1e6:.0f} MB of prose"


def _written(folder: Path, texts: list[str]) -> dict[str, Path]:
    return {suffix: prose.write(folder / suffix, texts, suffix) for suffix in prose.SUFFIXES}


def _bare(run: Runner, python: Path, folder: Path, texts: list[str]) -> Trials:
    """The fastest of these counts."""
    (path := folder / "texts.json").write_text(json.dumps(texts))
    ways = ("threads", 1, 1000), ("processes", CORES, 10), ("processes", CORES, 100)
    return {
        f"bare ({name}, batches of {batch:,})": partial(
            run, python, rivals.bare, path, count, batch
        )
        for name, count, batch in ways
    }


def engine(data: Data) -> Result:
    texts, run = prose.documents(), Runner(data.folder)
    trials = dict(_bare(run, NEW, data.folder, texts))
    for suffix, folder in _written(data.folder, texts).items():
        trials[f"prepare, {suffix}"] = partial(run, NEW, ours.prepare, folder)
    result = Result(_title("prepare beside bare tokenizers 1.x", texts), in_turn(trials, 11))
    run.expect_the_same_tokens(result)
    for suffix in prose.SUFFIXES:
        result.expect_ratio(f"prepare, {suffix}", "bare", "at least", 0.7)
    result.expect_all(ours.SHARE, "under", 3)
    return result


def usual_engine(data: Data) -> Result:
    texts, run = prose.documents(), Runner(data.folder)
    texts = texts[: len(texts) // 4]
    folder = prose.write(data.folder / "lines", texts, prose.LINES)
    trials = dict(_bare(run, USUAL, data.folder, texts))
    trials["prepare"] = partial(run, USUAL, ours.prepare, folder)
    trials["--fast"] = partial(run, USUAL, ours.prepare, folder, "--fast")
    result = Result(_title("prepare beside bare tokenizers 0.2x", texts), in_turn(trials, 3))
    run.expect_the_same_tokens(result)
    result.expect_ratio("prepare", "bare", "at least", 0.85)
    result.expect_ratio("--fast", "prepare", "at least", 5)
    return result


def peers(data: Data) -> Result:
    texts, run = prose.documents(), Runner(data.folder)
    trials: dict[str, Callable[[], Figures]] = {}
    for suffix, folder in _written(data.folder, texts).items():
        trials |= {
            f"prepare, {suffix}": partial(run, NEW, ours.prepare, folder),
            f"datatrove, {suffix}": partial(run, USUAL, rivals.datatrove, folder, suffix),
            f"datasets.map, {suffix}": partial(run, USUAL, rivals.datasets_map, folder, suffix),
            # This has no target. It shows how much of the gain is the engine's.
            f"datasets.map with 1.x, {suffix}": partial(
                run, NEW, rivals.datasets_map, folder, suffix
            ),
        }
    result = Result(
        _title("prepare with tokenizers 1.x beside its peers", texts), in_turn(trials, 3)
    )
    run.expect_the_same_tokens(result)
    for suffix in prose.SUFFIXES:
        for peer in ("datatrove", "datasets.map"):
            result.expect_ratio(f"prepare, {suffix}", f"{peer}, {suffix}", "at least", 10)
    return result


def _needed_bytes(path: Path) -> int:
    """Of a table, only those of its compressed text."""
    if path.suffix != ".parquet":
        return path.stat().st_size
    table = importlib.import_module("pyarrow.parquet").read_metadata(path)
    groups = map(table.row_group, range(table.num_row_groups))
    text = table.schema.names.index("text")
    return sum(group.column(text).total_compressed_size for group in groups)


def from_a_bucket(data: Data) -> Result:
    texts, run, trials = prose.documents(), Runner(data.folder), {}
    folders = _written(data.folder, texts)

    def copy(suffix: str, _: Data) -> Path:
        return Path(shutil.copytree(folders[suffix], data.folder / "copies" / suffix))

    with bucket.bucket_of(data.folder, *(partial(copy, suffix) for suffix in folders)) as served:
        os.environ["AWS_ENDPOINT"] = servers.endpoint(served.proxy.port)

        def fetching(suffix: str) -> Figures:
            figures = run(NEW, ours.prepare, bucket.url(f"{suffix}/*"))
            traffic = served.proxy.take_traffic()
            needed = sum(map(_needed_bytes, folders[suffix].iterdir()))
            return figures | {"Requests": traffic.requests, FETCHED: traffic.bytes / needed}

        for suffix, folder in folders.items():
            trials[f"disk, {suffix}"] = partial(run, NEW, ours.prepare, folder)
            trials[f"S3, {suffix}"] = partial(fetching, suffix)
        figures = in_turn(trials, 11)
    result = Result(_title(f"prepare from S3 at {DELAY_MS} ms a request", texts), figures)
    run.expect_the_same_tokens(result)
    for suffix in folders:
        result.expect_ratio(f"S3, {suffix}", f"disk, {suffix}", "at least", 0.8)
    result.expect_all(FETCHED, "at most", 1.2)
    return result
