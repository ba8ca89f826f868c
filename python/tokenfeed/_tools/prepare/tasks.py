"""Shares the input files among the tasks that torchrun or Slurm started."""

import itertools
import os
from typing import NamedTuple

from tokenfeed._base import ConfigError


class Task(NamedTuple):
    number: int
    total: int

    @staticmethod
    def from_environment() -> "Task":
        names = [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
        # A Slurm batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs only once.
        if os.environ.get("ENVIRONMENT") != "BATCH":
            names.append(("SLURM_PROCID", "SLURM_NTASKS"))
        for pair in names:
            number, total = (os.environ.get(name, "").strip() for name in pair)
            if not (number and total):
                continue
            if not (number.isdecimal() and total.isdecimal() and int(number) < int(total) < 10**5):
                raise ConfigError(
                    f"the environment has {pair[0]}={number!r} and {pair[1]}={total!r}, but that "
                    "is not one of so many tasks. Correct or unset them."
                )
            return Task(int(number), int(total))
        return Task(0, 1)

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


def default_workers() -> int:
    """The cores that this process may use, divided among torchrun's processes on this machine."""
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(
        len(os.sched_getaffinity(0)) // max(int(neighbours) if neighbours.isdecimal() else 1, 1), 1
    )
