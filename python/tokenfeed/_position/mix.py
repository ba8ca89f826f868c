"""Which source gives each row of a blend, and what the sources are owed when its weights change.

Say a source has 3% of the rows, and 10 rows have been taken. It is due 0.3 of them, and has had 0
or 1. If every change forgot that difference, a weight that changes at each step could be far off.
"""

from collections.abc import Mapping

from tokenfeed import _core


class Mix:
    """The sources' weights from row `first_row` on. It needs none of their data.

    Args:
        is_finite: Whether each weight is the source's rows in an epoch.
        credits: As for `Schedule` in csrc/plan/schedule.h, by name.
    """

    def __init__(
        self,
        order: _core.Order,
        weights: Mapping[str, int],
        is_finite: bool = False,
        first_row: int = 0,
        credits: Mapping[str, int] = {},
    ) -> None:
        self._order, self.weights, self.is_finite = order, weights, is_finite
        self.first_row, self.credits = first_row, credits
        self.shares = {name: weight for name, weight in weights.items() if weight}
        owed = [credits.get(name, 0) for name in weights]
        self.schedule = _core.Schedule([*weights.items()], order, is_finite, first_row, owed)

    def turns(self, first: int, stop: int) -> dict[str, int]:
        """For each source, how many of the stream's rows from `first` up to `stop` it gives."""
        counts = zip(self.weights, *map(self.schedule.counts, (first, stop)), strict=True)
        return {name: later - earlier for name, earlier, later in counts}

    def changed_to(self, weights: Mapping[str, int], rows: int) -> "Mix":
        """The mix that takes over after `rows` rows."""
        if {name: weight for name, weight in weights.items() if weight} == self.shares:
            return Mix(self._order, weights, self.is_finite, self.first_row, self.credits)
        total, bits, credits = sum(self.shares.values()), _core.CREDIT_BITS, dict(self.credits)
        for name, given in self.turns(0, rows).items():
            due = ((rows - self.first_row) * self.weights[name] << bits) // total
            credits[name] = credits.get(name, 0) + due - (given << bits)
        return Mix(self._order, weights, self.is_finite, rows, credits)
