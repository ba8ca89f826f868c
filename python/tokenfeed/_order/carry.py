"""What a blend owes its sources when its weights change.

Say a source has 3% of the rows, and 10 rows have been taken. It is due 0.3 of them, and has had 0
or 1. If every change forgot that difference, a weight that changes at each step could be far off.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenfeed import _core
from tokenfeed._base import check

_MOST_CREDIT = 2**48


class Carry(NamedTuple):
    """As `Schedule::Carry` in csrc/plan/schedule.h, with the sources by name."""

    first_row: int = 0
    credits: Mapping[str, int] = {}

    @staticmethod
    def saved_in(state: Mapping[str, Any]) -> "Carry":
        origin_rows = state.get("origin_rows", state["anchor_rows"])
        credits = {
            entry["name"]: check.integer("credit", entry["credit"], -_MOST_CREDIT, _MOST_CREDIT)
            for entry in state["sources"]
            if "credit" in entry
        }
        first_row = check.integer("weighed_at", state.get("weighed_at", 0), 0, origin_rows)
        return Carry(first_row, credits)

    def to_save(self, name: str) -> dict[str, int]:
        """For that source's entry in a state."""
        return {"credit": self.credits[name]} if self.credits.get(name) else {}

    def native(self, names: Iterable[str]) -> _core.Carry:
        return _core.Carry(self.first_row, [self.credits.get(name, 0) for name in names])

    def after(
        self, rows: int, weights: Sequence[tuple[str, int]], schedule: _core.Schedule
    ) -> "Carry":
        """For new weights after `rows` rows. Until then, `schedule` has dealt by `weights`."""
        total, bits = sum(weight for _, weight in weights), _core.CREDIT_BITS
        credits = {}
        for (name, weight), given in zip(weights, schedule.counts(rows), strict=True):
            due = ((rows - self.first_row) * weight << bits) // total
            credits[name] = self.credits.get(name, 0) + due - (given << bits)
        return Carry(rows, credits)
