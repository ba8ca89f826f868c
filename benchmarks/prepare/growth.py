"""How `prepare` grows with its input, and with the number of its shards."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness.data import Data
from benchmarks.harness.process import descendants, megabytes
from benchmarks.harness.result import TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import medians
from benchmarks.prepare import ours, prose
from benchmarks.prepare.running import NEW, Runner

PEAK = "Peak memory, MB"


def _watched(folder: Path, *arguments: object) -> Figures:
    """The memory is that of all its processes. What they share counts once, and files don't."""
    peak = 0.0
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(Runner(folder), NEW, ours.prepare, *arguments)
        while not run.done():
            family = descendants()
            kinds = (megabytes(kind, family, "smaps_rollup") for kind in ("Pss_Anon", "Pss_Shmem"))
            peak = max(peak, sum(kinds))
            time.sleep(0.02)
    return {TIME: run.result()[TIME], PEAK: peak}


def memory(data: Data) -> Result:
    texts, result = prose.documents(), Result("prepare, as each file of its input grows tenfold")
    for suffix in prose.SUFFIXES:
        once, tenfold = f"{suffix}, once", f"{suffix}, ten times"
        for name, times in ((once, 1), (tenfold, 10)):
            folder = prose.write(data.folder / "input", texts, suffix, times)
            result.figures[name] = medians(partial(_watched, data.folder, folder), 3)
            shutil.rmtree(folder)
        result.expect_ratio(tenfold, once, "at most", 1.15, PEAK)
        result.expect_ratio(tenfold, once, "at most", 12, TIME)
    return result


def shards(data: Data) -> Result:
    folder = prose.write(data.folder / "input", prose.documents(), prose.LINES)
    most = scaled(10_000)
    result = Result("prepare, as its shards grow tenfold")
    for name, count in (("few shards", most // 10), ("many shards", most)):
        result.figures[name] = _watched(data.folder, folder, "--shard-tokens", 1, "--limit", count)
    result.expect_ratio("many shards", "few shards", "at most", 12, TIME)
    # The manifest lists all shards, so memory does grow a little.
    result.expect_ratio("many shards", "few shards", "at most", 2, PEAK)
    return result
