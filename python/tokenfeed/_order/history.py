"""What a run has taken from a source, as far as the source's cursor doesn't tell.

A cursor at row 10 of epoch 2 doesn't say how many rows epochs 0 and 1 had: with windows only a pass
could tell, and `drop_last` or a new `seq_len` may have left some out.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenfeed import _core
from tokenfeed._base import check
from tokenfeed._order.order import Order
from tokenfeed._order.stream import Cursor


class History(NamedTuple):
    """Of one source, up to a bookmark's origin."""

    origin_rows: int | None = None  # The rows taken. None if the cursor tells, or nobody knows.
    skipped_tokens: int = 0
    skipped_in_epoch: int = 0  # Those of them that a finite stream's current epoch has skipped.

    @staticmethod
    def saved_in(entry: Mapping[str, Any]) -> "History":
        """From a source's entry in a state."""
        keys = entry.keys() & History._fields
        return History(**{key: check.integer(key, entry[key], 0, 2**128) for key in keys})

    def to_save(self) -> dict[str, int]:
        return {key: value for key, value in self._asdict().items() if value}

    def rows(self, origin: Cursor, num_tokens: int, order: Order) -> int | None:
        """The rows taken up to `origin`, if that is known."""
        if self.origin_rows is not None:
            return self.origin_rows
        epoch, row, *_ = origin
        if epoch and order.has_windows:
            return None
        return epoch * -(-num_tokens // order.seq_len) + row

    def after(self, turns: int, origin: Cursor, num_tokens: int, order: Order) -> "History":
        """The history for a new origin, which lies `turns` of this source's rows after `origin`."""
        rows = self.rows(origin, num_tokens, order)
        return self._replace(origin_rows=None if rows is None else rows + turns or None)

    def at_top(self, turns: int) -> "History":
        """The history at the top of a finite stream's epoch, `turns` rows before the origin."""
        rows = self.origin_rows and max(self.origin_rows - turns, 0)
        return History(rows or None, self.skipped_tokens - self.skipped_in_epoch)


def turns_between(schedule: _core.Schedule, first: int, stop: int) -> list[int]:
    """For each source, how many of the stream's rows from `first` up to `stop` it gives."""
    return [b - a for a, b in zip(schedule.counts(first), schedule.counts(stop), strict=True)]
