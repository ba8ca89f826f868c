"""The disk and memory that this process and its children use, from /proc."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from memory_use import family, megabytes


def stored_bytes() -> int:
    """All that they have written to disk so far, even if it was deleted again."""
    total = 0
    for pid in family(os.getpid()):  # A child that has ended is counted in its parent.
        with contextlib.suppress(OSError):
            counts = Path(f"/proc/{pid}/io").read_text()
            total += int(re.findall(r"^write_bytes: (\d+)", counts, re.M)[0])
    return total


@dataclass
class Peaks:
    loader_mb: float = 0  # What this process has gained, other than pages of files.
    child_mb: float = 0  # All that its children hold, their code included.


def _own_megabytes() -> float:
    return sum(megabytes([os.getpid()], field, "status") for field in ("RssAnon", "RssShmem"))


@contextlib.contextmanager
def watching_memory() -> Iterator[Peaks]:
    peaks, before, done = Peaks(), _own_megabytes(), threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            held = megabytes(family(os.getpid())[1:], "VmRSS", "status")
            peaks.child_mb = max(peaks.child_mb, held)
            peaks.loader_mb = max(peaks.loader_mb, _own_megabytes() - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
