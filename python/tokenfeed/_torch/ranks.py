"""Finds this process's rank and the world size, for data parallelism."""

import contextlib
import os

import torch.distributed as dist

from tokenfeed._base import ConfigError, check, launcher
from tokenfeed._settings import Settings


class Ranks:
    """The rank and world size.

    They are found at first use, as a loader is often made before the process group.
    """

    # A drop-in's pickle of an earlier release has neither of these.
    _is_given = False
    _default: tuple[int, int] | None = None  # The default group's ranks, when ours were found.

    def __init__(self, settings: Settings | None = None) -> None:
        self._resolved: tuple[int, int] | None = None
        if settings and (group := settings.process_group) is not None:
            self._resolved = check.process_group("process_group", group).rank(), group.size()
            self._default = _default_group()
        if settings and settings.rank is not None:
            given = check.ranks(settings.rank, settings.world_size, ("rank", "world_size"))
            if self._resolved not in (None, given):
                raise ConfigError(
                    "rank is {} of {}, but in process_group this process is rank {} of {}. Leave "
                    "rank and world_size out, or process_group.".format(*given, *self.guess())
                )
            self._resolved, self._is_given = given, True

    @property
    def is_known(self) -> bool:
        """Whether anything says yet how many ranks there are."""
        return bool(self._resolved or _default_group()) or _from_environment() != (0, 1)

    def guess(self) -> tuple[int, int]:
        """What `get` would give now. Unlike `get`, this settles nothing."""
        return self._resolved or _default_group() or _from_environment()

    def get(self) -> tuple[int, int]:
        """The rank and the world size. Raises if torch.distributed has since given others."""
        if self._resolved is None:
            if (default := _default_group()) is None:
                _refuse_other_launchers()
            self._resolved = default or _from_environment()
        elif not self._is_given and (now := _default_group()) is not None:
            before = self._default or self._resolved
            if now != before:
                raise ConfigError(
                    "this loader was first used as rank {} of {}, but torch.distributed has since "
                    "made this process rank {} of {}. Call init_process_group before using the "
                    "loader, or give it rank and world_size. After a change of ranks, make a new "
                    "loader, and load this one's state.".format(*before, *now)
                )
        return self._resolved


_HAS_DISTRIBUTED = dist.is_available()


def _default_group() -> tuple[int, int] | None:
    world = dist.GroupMember.WORLD if _HAS_DISTRIBUTED else None
    return None if world is None else (world.rank(), world.size())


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
    return check.ranks(int(rank), int(world_size), names)


def _refuse_other_launchers() -> None:
    """Their tasks may be one job or many, so their variables are not taken for ranks."""
    found = None
    with contextlib.suppress(ConfigError):
        found = launcher.launch(check.MAX_COUNT)
    if found and found.total > 1 and found.names != launcher.TORCHRUN:
        raise ConfigError(
            f"{found.names[0]} and {found.names[1]} say that this is task {found.number} of "
            f"{found.total}, but there is no process group and no RANK, so every task would get "
            "the same rows. Call init_process_group first, or give the loader rank and world_size "
            "(or set RANK and WORLD_SIZE): rank=0, world_size=1 if the tasks are separate runs."
        )
