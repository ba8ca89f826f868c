"""A point in a stream of rows, and a change that was made at one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tokenfeed._settings import Settings

# A source's epoch, the rows taken from that epoch, and the numbers that spare the core a search for
# that row; see csrc/plan/cursor.h.
Cursor: TypeAlias = Sequence[int]


class Reading(NamedTuple):
    """How far one source has been read, in the whole run."""

    cursor: Cursor = (0, 0, 0, 0)
    rows: int | None = 0  # None if nobody has counted those of the earlier epochs.
    skipped_tokens: int = 0  # By drop_last, or at a new seq_len.
    skipped_in_epoch: int = 0  # Those of them that a finite stream's current epoch has skipped.

    def after(self, rows: int, cursor: Cursor) -> "Reading":
        """That many rows further on, where the cursor is `cursor`."""
        return Reading(cursor, None if self.rows is None else self.rows + rows, *self[2:])


UNREAD = Reading()


def rows_before(cursor: Cursor, num_tokens: int, seq_len: int, settings: Settings) -> int | None:
    """A source's rows in a run that skipped nothing. With windows, only a pass could tell."""
    epoch, row, *_ = cursor
    return None if epoch and settings.has_windows else epoch * -(-num_tokens // seq_len) + row


class Place(NamedTuple):
    """A point between two global batches, in an epoch or in an endless stream."""

    step: int  # The batches before it.
    rows: int  # The rows before it, on all ranks.
    # By name, with the sources that have left the blend, so that one that returns goes on where it
    # was. Empty for a change between the first and the last, to keep a state small.
    sources: Mapping[str, Reading]

    def of(self, name: str) -> Reading:
        """A source that has joined the blend since is at its first row."""
        return self.sources.get(name, UNREAD)


class Change(NamedTuple):
    """From `place` on, each step has `global_batch` rows. That is 0 if they are not known."""

    place: Place
    global_batch: int = 0
    balance: int = 0
    # With `balance` in order 2 each rank sorts its own rows, so the world size decides which step a
    # row has. Otherwise this is 0, as it is if the state didn't say.
    ranks: int = 0

    def update_at(self, step: int, end: int | None) -> range:
        """The steps that are planned together with `step`, if none is from step `end` on."""
        steps = self.balance or 1
        first = step - (step - self.place.step) % steps
        return range(first, first + steps if end is None else min(first + steps, end))
