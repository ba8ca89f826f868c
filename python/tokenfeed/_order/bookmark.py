"""A place in a stream together with its past, and the arithmetic between steps and places."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tokenfeed import _core
from tokenfeed._base import ConfigError, StateError, check, logged_when_slow
from tokenfeed._order.history import History, turns_between
from tokenfeed._order.stream import Place, Stream

MOST_LEGS = 64


class Leg(NamedTuple):
    """Consecutive steps of one global batch size."""

    step: int  # The batches before it.
    rows: int  # The rows before it.
    global_batch: int


@dataclass(frozen=True)
class Bookmark:
    """All that a saved state holds. It never changes; each method gives a new one.

        origin                          anchor            here
        |-- a leg --|------ a leg ------|-----------------|
         8 rows a step  16 rows a step    32 rows a step

    The origin is where the epoch began, or where the weights, seq_len or lanes last changed. The
    anchor is where any of those, or the global batch size, last changed. Between the origin and
    `here` the rows are those of `stream`, so the place of any step there can be computed.
    """

    stream: Stream
    here: Place
    anchor: Place
    origin: Place
    global_batch: int = 0  # The rows of each step since the anchor.
    legs: tuple[Leg, ...] = ()
    histories: Mapping[str, History] = field(default_factory=dict)
    # The saved entries of sources that have left the blend. They are saved again each time, so that
    # a source that returns continues where it was.
    absent: tuple[dict[str, Any], ...] = ()

    @staticmethod
    def at_top(stream: Stream, epoch: int = 0) -> "Bookmark":
        top = Place(0, 0, [(epoch, 0, 0, 0)] * len(stream.sources))
        return Bookmark(stream, top, top, top)

    def history_of(self, name: str) -> History:
        return self.histories.get(name, History())

    def under(self, global_batch: int) -> "Bookmark":
        """This bookmark, for steps of `global_batch` rows. A new size makes `here` the anchor."""
        if global_batch == self.global_batch:
            return self
        legs, anchor = self.legs, self.anchor
        if self.here.step > anchor.step:
            legs = (*legs, Leg(anchor.step, anchor.rows, self.global_batch))[-MOST_LEGS:]
        return replace(self, anchor=self.here, global_batch=global_batch, legs=legs)

    def from_here(self) -> "Bookmark":
        """This bookmark, with `here` as its origin."""
        stream, here, origin = self.stream, self.here, self.origin
        turns = turns_between(stream.native.schedule, origin.rows, here.rows)
        histories = {
            name: self.history_of(name).after(count, cursor, corpus.num_tokens, stream.order)
            for (name, corpus, _), count, cursor in zip(
                stream.sources, turns, origin.cursors, strict=True
            )
        }
        return replace(self, anchor=here, origin=here, legs=(), histories=histories)

    def reweighted(self, changes: Mapping[str, float]) -> "Bookmark":
        stream = self.stream.reweighted(changes)
        return replace(
            self if stream.shares == self.stream.shares else self.from_here(), stream=stream
        )

    def top_of(self, epoch: int) -> "Bookmark":
        """Jumps to the start of a finite stream's epoch, and keeps the history that still holds."""
        histories = {}
        if epoch > self.here.epoch:
            histories = {
                name: old._replace(origin_rows=None) for name, old in self.histories.items()
            }
        elif epoch == self.here.epoch and not self.origin.rows:
            histories = dict(self.histories)
        return replace(Bookmark.at_top(self.stream, epoch), histories=histories)

    def next_epoch(self) -> "Bookmark":
        """As `top_of` the next epoch. At the end of this one, what drop_last left is skipped."""
        stream, here, wanted = self.stream, self.here, max(self.global_batch, 1)
        top = self.top_of(here.epoch + 1)
        if (left := stream.rows_after(here, wanted)) == wanted:
            return top
        dropped = turns_between(stream.native.schedule, here.rows, here.rows + left)
        histories = dict(self.from_here().histories)
        for (name, corpus, _), cursor, rest in zip(
            stream.sources, here.cursors, dropped, strict=True
        ):
            (rows, skipped), size, taken = histories[name], corpus.num_tokens, cursor[1]
            if not stream.order.has_windows:
                skipped += size - _core.tokens_before(size, stream.order, name, cursor)
            elif rest:
                skipped += size * rest // (taken + rest)
            histories[name] = History(rows or here.epoch * (taken + rest) + taken, skipped)
        return replace(top, histories=histories)

    def after(self, steps: int) -> "Bookmark":
        if steps == 0:
            return self
        here = self.here
        rows, cursors = self.stream.native.advance(here.native, steps * self.global_batch)
        return replace(self, here=Place(here.step + steps, rows, cursors))

    def at_step(self, step: int) -> "Bookmark":
        """The bookmark just before `step`, which is not before the anchor nor after the end."""
        if step >= self.here.step:
            return self.after(step - self.here.step)
        leg = Leg(self.anchor.step, self.anchor.rows, self.global_batch)
        return replace(self, here=self._in_leg(leg, step, self.anchor, self.here))

    def sought(self, step: int) -> "Bookmark":
        """As `at_step`, for a step that the user has given."""
        with logged_when_slow("finding a step"):
            return self.at_step(self.checked(step, self.anchor.step, needs_batch=False))

    def looked_at(self, step: int) -> tuple[Place, int]:
        """The place before that step's batch, and its size. It may lie before the anchor."""
        with logged_when_slow("finding a step"):
            first = self.legs[0].step if self.legs else self.anchor.step
            if (step := self.checked(step, first, needs_batch=True)) >= self.anchor.step:
                return self.at_step(step).here, self.global_batch
            leg = max(leg for leg in self.legs if leg.step <= step)
            return self._in_leg(leg, step, self.origin, self.anchor), leg.global_batch

    def checked(self, step: int, first: int, *, needs_batch: bool) -> int:
        """Raises unless `step` lies from `first` to the last batch, or else to the loop's end."""
        step = check.integer("step", step, 0, check.MAX_COUNT // self.global_batch)
        if step < first:
            raise StateError(
                f"step {step:,} lies before step {first:,}, at which the global batch size, the "
                "weights, seq_len or lanes changed. Load a state from before the change to go back."
            )
        if (end := self.end_step(step + needs_batch)) < step + needs_batch:
            raise ConfigError(
                f"step is {step:,}, but there are only {end:,} batches, counted from 0."
            )
        return step

    def end_step(self, limit: int) -> int:
        """The step at which a loop from here ends, or `limit` if that is sooner."""
        stream, here = self.stream, self.here
        limit = min(limit, stream.num_batches or limit)
        if stream.order.repeat or limit <= here.step:
            return limit
        rows = stream.rows_after(
            here, min((limit - here.step) * self.global_batch, check.MAX_COUNT)
        )
        spare = 0 if stream.drop_last else self.global_batch - 1
        return here.step + (rows + spare) // self.global_batch

    def length(self) -> int:
        with (
            contextlib.nullcontext() if self.stream.is_counted else logged_when_slow("len(loader)")
        ):
            steps = self.end_step(check.MAX_COUNT)
        if steps == 0:
            raise self.stream.no_batches(self.global_batch)
        return steps

    def _in_leg(self, leg: Leg, step: int, before: Place, after: Place) -> Place:
        rows = leg.rows + (step - leg.step) * leg.global_batch
        if not before.rows <= rows <= after.rows:
            raise StateError("the saved position is damaged. Load an earlier one.")
        return Place(step, *self.stream.native.between(before.native, after.native, rows))
