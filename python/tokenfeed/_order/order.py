"""The settings that decide a loader's rows, checked against each other."""

from dataclasses import dataclass, field
from typing import Any

from tokenfeed import _core
from tokenfeed._base import ConfigError, check

BLOCKS = "blocks"
_DEFAULT_LANES = 1024

# Tests set this to shrink the chunks, windows and blocks, and so get several of each from little
# data. It has the members of `Geometry` in csrc/plan/order.h. Any value but None changes the order.
_GEOMETRY: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Order:
    """The settings that, with the data, decide the rows."""

    seq_len: int
    packing: str
    overflow: str
    shuffle: bool | str  # In order 2 it is "blocks" or False, and never True.
    seed: int
    repeat: bool
    lanes: int  # 0 in order 1.
    pad_segments_to: int = 1
    geometry: tuple[int, ...] | None = field(default_factory=lambda: _GEOMETRY)

    @property
    def version(self) -> int:
        return 2 if self.lanes else 1

    @property
    def has_windows(self) -> bool:
        """Whether rows are packed a window at a time, so that counting them takes a pass."""
        return self.packing not in ("concat", "dense")

    @staticmethod
    def checked(
        seq_len: int,
        packing: str,
        overflow: str | None = None,
        shuffle: Any = False,
        seed: int = 0,
        repeat: bool = False,
        lanes: int | None = None,
        pad_segments_to: int = 1,
    ) -> "Order":
        """The order for these arguments of Loader."""
        seq_len = check.integer("seq_len", seq_len, 1, check.MAX_SEQ_LEN)
        is_dense = check.choice("packing", packing, _core.PACKINGS) == "dense"
        overflow = check.choice(
            "overflow", "split" if overflow is None else overflow, _core.OVERFLOWS
        )
        shuffle = _checked_shuffle(shuffle, is_dense)
        lanes = check.optional_integer("lanes", lanes, 1, _core.MOST_LANES)
        if shuffle == BLOCKS and packing not in ("concat", "dense"):
            raise ConfigError(
                f"shuffle='blocks' can't go with packing={packing!r}, whose rows can be counted "
                "only by a pass over the data. Use packing='dense' or 'concat', or shuffle=True."
            )
        if packing in ("concat", "dense") and overflow != "split":
            raise ConfigError(
                f"packing={packing!r} keeps every token, so it can't go with "
                f"overflow={overflow!r}. Leave overflow out, or use packing='best_fit', "
                "'greedy' or 'single'."
            )
        if lanes and shuffle != BLOCKS:
            raise ConfigError(
                f"lanes is {lanes:,}, but only shuffle='blocks' has lanes, and shuffle is "
                f"{shuffle!r}. Pass that, or leave lanes out."
            )
        lanes = lanes or (_DEFAULT_LANES if shuffle == BLOCKS else int(is_dense))
        seed = check.integer("seed", seed, 0, 2**64 - 1)
        multiple = _checked_multiple(pad_segments_to, seq_len, packing)
        return Order(seq_len, packing, overflow, shuffle, seed, repeat, lanes, multiple)


def _checked_multiple(pad_segments_to: Any, seq_len: int, packing: str) -> int:
    multiple = check.integer("pad_segments_to", pad_segments_to, 1, check.MAX_SEQ_LEN)
    if multiple > 1 and packing in ("concat", "dense"):
        raise ConfigError(
            f"pad_segments_to={multiple:,} can't go with packing={packing!r}, which fills every "
            "slot. Use packing='best_fit', 'greedy' or 'single'."
        )
    if seq_len % multiple:
        raise ConfigError(
            f"seq_len={seq_len:,} is not a multiple of pad_segments_to={multiple:,}. Change one "
            "of them."
        )
    return multiple


def _checked_shuffle(shuffle: Any, is_dense: bool) -> bool | str:
    if not isinstance(shuffle, str):
        is_on = check.flag("shuffle", shuffle)
        return BLOCKS if is_on and is_dense else is_on
    if shuffle != BLOCKS:
        raise ConfigError(f"shuffle must be True or False, or 'blocks', not {shuffle!r}.")
    return BLOCKS
