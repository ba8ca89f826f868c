"""What processes hold, from /proc."""

import contextlib
import re
from pathlib import Path


def family(pid: int) -> list[int]:
    """A process and its children."""
    children: list[int] = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, listing.read_text().split())
    return [pid, *children]


def megabytes(pids: list[int], field: str, file: str = "smaps_rollup") -> float:
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            found = re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M)
            total += int(found[1]) if found else 0
    return total * 1024 / 1e6
