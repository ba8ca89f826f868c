"""Which slice of each row a rank gets, when several ranks share the work on one row."""

import sys
from typing import Any, Literal, NamedTuple

from tokenfeed import _core
from tokenfeed._base import ConfigError, check


class Slice(NamedTuple):
    """Which slots of each row this rank gets; see csrc/fill/slice.h. By default, all of them."""

    rank: int = 0
    size: int = 1
    layout: str = "contiguous"

    @property
    def parts(self) -> int:
        """Into how many equal parts a row, or a segment, is cut."""
        return self.size * (1 if self.layout == "contiguous" else 2)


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
        group: Any = None,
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
            self._members = _members_of("group", group)
            rank, size = group.rank(), group.size()
        self._slice = Slice(
            *check.ranks(rank, size, ("rank", "size")),
            check.choice("layout", layout, _core.SLICE_LAYOUTS),
        )

    def __repr__(self) -> str:
        return "ContextParallel(rank={}, size={}, layout={!r})".format(*self._slice)

    def __getstate__(self) -> dict[str, Any]:
        return self._slice._asdict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        ContextParallel.__init__(self, **state)

    def _meets(self, group: Any) -> bool:
        """Whether that process group, or else the default one, has several ranks of one row."""
        if group is None or not self._members:
            return group is None
        return len(self._members & _members_of("process_group", group)) > 1


def _members_of(name: str, group: Any) -> set[int]:
    check.process_group(name, group)  # Whoever has a group has imported torch already.
    return set(sys.modules["torch.distributed"].get_process_group_ranks(group))
