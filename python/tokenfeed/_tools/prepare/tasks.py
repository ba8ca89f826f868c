"""Shares the input files among the tasks that torchrun, Slurm or MPI started."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenfeed._base import launcher

_MOST_TASKS = 10**5 - 1  # A shard's name has five digits for its task.
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Task(NamedTuple):
    number: int
    total: int

    @staticmethod
    def from_environment() -> "Task":
        found = launcher.launch(_MOST_TASKS)
        return Task(found.number, found.total) if found else Task(0, 1)

    def share(self, sizes: list[int]) -> list[int]:
        """The indices of this task's files, given the `sizes` of all the inputs.

        Each task gets consecutive files, so the shards of task 0, task 1 and so on keep the inputs'
        order.
        """
        if len(sizes) <= self.total:
            return [self.number] if self.number < len(sizes) else []
        whole = sum(sizes) + 1
        middles = (
            end - size // 2 for end, size in zip(itertools.accumulate(sizes), sizes, strict=True)
        )
        return [
            i for i, middle in enumerate(middles) if middle * self.total // whole == self.number
        ]


def default_workers(task: Task) -> int:
    """The cores that this process may use, divided among the tasks on this machine."""
    neighbours = min(launcher.processes_on_this_machine(), task.total)
    return max(min([len(os.sched_getaffinity(0)), *_quotas()]) // neighbours, 1)


def _quotas() -> Iterator[int]:
    """The cores' worth of time that this process's cgroup may use, and each group above that.

    A container with 2 CPUs sees all the cores of its host, and is held to 2 only by this.
    """
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # Version 2 of cgroups.
                root, names = _CGROUPS, ["cpu.max"]
            elif "cpu" in controllers.split(","):
                root, names = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            # In a container, the path may be the host's. Then only the root is there.
            for group in (own := Path(path.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError):
                    quota, period = " ".join((root / group / n).read_text() for n in names).split()
                    if quota.isdecimal():  # Otherwise there is none: "max", or -1.
                        yield math.ceil(int(quota) / int(period))
