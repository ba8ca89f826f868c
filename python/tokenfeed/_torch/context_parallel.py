"""Which slice of each row a rank gets, when several ranks share the work on one row."""

from typing import Any, Literal

import torch.distributed as dist

from tokenfeed import _core
from tokenfeed._base import ConfigError, check
from tokenfeed._batches.fields import Slice
from tokenfeed._torch.ranks import checked_group, checked_ranks


class ContextParallel:
    """For a Loader whose rows are each spread over several ranks.

    Args:
        group: The process group of the ranks that share a row. Or give `rank` and `size`.
        rank: This process's place among those ranks.
        size: How many they are.
        layout: Which slots each rank gets: "zigzag", "zigzag_segments" or "contiguous".
    """

    __module__ = "tokenfeed"  # The name under which it is pickled.

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        *,
        rank: int | None = None,
        size: int | None = None,
        layout: Literal["zigzag", "zigzag_segments", "contiguous"] = "zigzag",
    ) -> None:
        if (group is None) == (rank is None) or (rank is None) != (size is None):
            raise ConfigError(
                "ContextParallel needs either the process group of the ranks that share a row, or "
                f"rank and size. It got group={group!r}, rank={rank!r} and size={size!r}."
            )
        self._members: set[int] = set()  # Their global ranks, if a group was given.
        if group is not None:
            self._members = set(dist.get_process_group_ranks(checked_group("group", group)))
            rank, size = group.rank(), group.size()
        self._slice = Slice(
            *checked_ranks(rank, size, ("rank", "size")),
            check.choice("layout", layout, _core.SLICE_LAYOUTS),
        )

    def __repr__(self) -> str:
        return "ContextParallel(rank={}, size={}, layout={!r})".format(*self._slice)

    def __getstate__(self) -> dict[str, Any]:
        return self._slice._asdict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        ContextParallel.__init__(self, **state)


def slice_of(given: Any, rank: int | None, data_group: Any) -> Slice | None:
    """The Loader's `context_parallel`, checked against its `rank` and `process_group`."""
    if given is None:
        return None
    if not isinstance(given, ContextParallel):
        raise ConfigError(
            f"context_parallel must be a tokenfeed.ContextParallel or None, not {given!r}."
        )
    advice = "Pass the data-parallel group as process_group, or its rank and world_size."
    if rank is None and data_group is None:
        raise ConfigError(
            "context_parallel is given, so the Loader can't take its rank from torch.distributed: "
            f"the ranks that share a row must have the same one. {advice}"
        )
    if rank is None and len(given._members & set(dist.get_process_group_ranks(data_group))) > 1:
        raise ConfigError(
            "process_group holds several of the ranks of context_parallel, which would then get "
            f"slices of different rows. {advice}"
        )
    return given._slice
