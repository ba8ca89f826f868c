"""Finds this process's rank and the world size, for data parallelism."""

import contextlib
import os
from typing import Any

import torch.distributed as dist

from tokenfeed._base import ConfigError, check, launcher, warn


def checked_ranks(rank: Any, world_size: Any, names: tuple[str, str]) -> tuple[int, int]:
    world_size = check.integer(names[1], world_size, 1, check.MAX_WORLD_SIZE)
    return check.integer(names[0], rank, 0, world_size - 1), world_size


def checked_group(name: str, group: Any) -> "dist.ProcessGroup":
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ConfigError(
            f"{name} must be a ProcessGroup that this process is in, not {group!r}. From a "
            "DeviceMesh, pass mesh.get_group(name)."
        )
    return group


class Ranks:
    """The rank and world size.

    They are found at first use, as a loader is often made before the process group.
    """

    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        self._group = group
        self._resolved: tuple[int, int] | None = None
        # Whether the ranks came from the environment. A process group made later may disagree.
        self._is_guess = False
        if (rank is None) != (world_size is None):
            raise ConfigError(
                f"rank is {rank} and world_size is {world_size}. Give both, or neither to take "
                "them from torch.distributed."
            )
        if rank is not None:
            self._resolved = checked_ranks(rank, world_size, ("rank", "world_size"))
        elif group is not None:
            checked_group("process_group", group)

    @property
    def is_known(self) -> bool:
        """Whether anything says yet how many ranks there are."""
        return bool(self._resolved or _default_group()) or _from_environment() != (0, 1)

    def guess(self) -> tuple[int, int]:
        """What `get` would give now. Unlike `get`, this settles nothing."""
        return self._resolved or _default_group() or _from_environment()

    def get(self) -> tuple[int, int]:
        """The rank and the world size."""
        if self._resolved is None:
            if self._group is not None:
                self._resolved = (self._group.rank(), self._group.size())
            elif (default := _default_group()) is not None:
                self._resolved = default
            else:
                self._resolved = _from_environment()
                self._is_guess = True
                _warn_of_other_launchers()
        elif self._is_guess and (default := _default_group()) is not None:
            if default != self._resolved:
                raise ConfigError(
                    "this loader was first used as rank {} of {}, but torch.distributed has since "
                    "made this process rank {} of {}. Call init_process_group before using the "
                    "loader, or give it rank and world_size.".format(*self._resolved, *default)
                )
            self._is_guess = False
        return self._resolved


_HAS_DISTRIBUTED = dist.is_available()


def _default_group() -> tuple[int, int] | None:
    if _HAS_DISTRIBUTED and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def _from_environment() -> tuple[int, int]:
    names = launcher.TORCHRUN
    rank, world_size = (os.environ.get(name, "").strip() for name in names)
    if not rank and not world_size:
        return 0, 1
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise ConfigError(
            f"the environment has RANK={rank!r} and WORLD_SIZE={world_size!r}, but both must be "
            "numbers. Call init_process_group before using the loader, or give it rank and "
            "world_size."
        )
    return checked_ranks(int(rank), int(world_size), names)


def _warn_of_other_launchers() -> None:
    """Their tasks may be one job or many, so their variables are not taken for ranks."""
    found = None
    with contextlib.suppress(ConfigError):
        found = launcher.launch(check.MAX_COUNT)
    if found and found.total > 1 and found.names != launcher.TORCHRUN:
        warn(
            f"{found.names[0]} and {found.names[1]} say that this is task {found.number} of "
            f"{found.total}, but there is no process group and no RANK, so every task gets the "
            "same rows. Call init_process_group first, or give the loader rank and world_size: 0 "
            "and 1 if the tasks are separate runs."
        )
