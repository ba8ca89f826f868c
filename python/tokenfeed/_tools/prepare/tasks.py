"""Shares the input files among the tasks that torchrun, Slurm or MPI started."""

import itertools
import os
from typing import NamedTuple

from tokenfeed._base import launcher

_MOST_TASKS = 10**5 - 1  # A shard's name has five digits for its task.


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
    return max(len(os.sched_getaffinity(0)) // neighbours, 1)
