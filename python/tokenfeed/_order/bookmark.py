"""A place in a stream together with its past, and the arithmetic between steps and places."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError, StateError, check, logged_when_slow
from tokenfeed._order.history import History, turns_between
from tokenfeed._order.stream import Place, Stream

MOST_LEGS = 64
Masking: TypeAlias = list[Any]  # The arguments of a MaskedLM, as JSON has them.


class Leg(NamedTuple):
    """Consecutive steps of one global batch size and one `balance`."""

    step: int  # The batches before it.
    rows: int  # The rows before it.
    global_batch: int
    balance: int = 0
    # With `balance` in order 2 each rank sorts its own rows, so the world size decides which step a
    # row has. Otherwise this is 0, as it is if the state didn't say.
    ranks: int = 0

    def update_at(self, step: int, end: int | None) -> range:
        """The steps that are planned together with `step`, if the leg ends at step `end`."""
        steps = self.balance or 1
        first = step - (step - self.step) % steps
        return range(first, first + steps if end is None else min(first + steps, end))


class Start(NamedTuple):
    """How to start a run of batches. With `balance`, planning starts at an update's first step."""

    place: Place
    leg: Leg
    steps: int  # How many to plan.
    skipped: int  # How many of those come before the first batch that is wanted.


@dataclass(frozen=True)
class Bookmark:
    """All that a saved state holds. It never changes; each method gives a new one.

        origin                          anchor            here
        |-- a leg --|------ a leg ------|-----------------|
         8 rows a step  16 rows a step    32 rows a step

    The origin is where the epoch began, or where the weights, seq_len or lanes last changed. The
    anchor is where any of those, the global batch size or `balance` last changed. Between the
    origin and `here` the rows are those of `stream`, so any step's place there can be computed.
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
    balance: int = 0  # That of the steps since the anchor.
    ranks: int = 0  # The same; see `Leg`.
    # For each change of the transform, its step and the masking before it. None if that is too
    # long ago.
    maskings: tuple[tuple[int, Masking | None], ...] = ()

    @staticmethod
    def at_top(stream: Stream, epoch: int = 0) -> "Bookmark":
        top = Place(0, 0, [(epoch, 0, 0, 0)] * len(stream.sources))
        return Bookmark(stream, top, top, top)

    def history_of(self, name: str) -> History:
        return self.histories.get(name, History())

    @property
    def leg(self) -> Leg:
        """The steps since the anchor."""
        return Leg(self.anchor.step, self.anchor.rows, self.global_batch, self.balance, self.ranks)

    def under(self, batch_size: int, world_size: int) -> "Bookmark":
        """This bookmark, for steps of those sizes and the stream's `balance`."""
        global_batch, balance = batch_size * world_size, self.stream.balance
        ranks = world_size if balance and self.stream.order.version == 2 else 0
        old = self.global_batch, self.balance, self.ranks or ranks
        mark = self if old == (global_batch, balance, ranks) else self.anchored_here()
        return replace(mark, global_batch=global_batch, balance=balance, ranks=ranks)

    def anchored_here(self) -> "Bookmark":
        legs = (*self.legs, self.leg) if self.here.step > self.anchor.step else self.legs
        return replace(self, anchor=self.here, legs=legs[-MOST_LEGS:])

    def update_around(self, step: int) -> range | None:
        """The steps of the update that is under way before `step`, which is not before `here`.

        None between two updates, and so always without `balance`.
        """
        update = self.leg.update_at(step, self.stream.num_batches)
        if step not in update[1:]:
            return None
        with contextlib.suppress(ShardError):  # Then the epoch is taken to go on.
            if self.end_step(step + 1) <= step:
                return None
        return update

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
        return replace(self, anchor=here, origin=here, legs=(), histories=histories, maskings=())

    def reweighted(self, changes: Mapping[str, float]) -> "Bookmark":
        stream = self.stream.reweighted(changes, self.here.rows)
        return replace(
            self if stream.shares == self.stream.shares else self.from_here(), stream=stream
        )

    def top_of(self, epoch: int) -> "Bookmark":
        """Jumps to the start of a finite stream's epoch, and keeps the history that still holds."""
        stream, ahead = self.stream, epoch - self.here.epoch
        turns = turns_between(stream.native.schedule, 0, self.origin.rows)
        histories = {}
        for (name, corpus, _), taken in zip(stream.sources, turns, strict=True):
            history = self.history_of(name).at_top(taken)
            if ahead and history.origin_rows:
                rows = history.origin_rows + ahead * -(-corpus.num_tokens // stream.order.seq_len)
                history = history._replace(origin_rows=None if stream.order.has_windows else rows)
            histories[name] = history
        return replace(Bookmark.at_top(stream, epoch), histories=histories if ahead >= 0 else {})

    def next_epoch(self) -> "Bookmark":
        """As `top_of` the next epoch. At the end of this one, what drop_last left is skipped.

        Before its end, the rest of the epoch counts as taken.
        """
        stream, here, wanted = self.stream, self.here, max(self.global_batch, 1)
        top = self.top_of(here.epoch + 1)
        if (left := stream.rows_after(here, wanted)) == wanted:
            if stream.order.has_windows or not self.origin.rows:
                return top
            end = Place(here.step, *stream.native.advance(here.native, check.MAX_COUNT))
            return replace(self, here=end).next_epoch()
        dropped = turns_between(stream.native.schedule, here.rows, here.rows + left)
        histories = dict(self.from_here().histories)
        for (name, corpus, _), cursor, rest in zip(
            stream.sources, here.cursors, dropped, strict=True
        ):
            (rows, skipped, _), size, taken = histories[name], corpus.num_tokens, cursor[1]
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
        here = self._in_leg(self.leg, step, self.anchor, self.here)
        earlier = [change for change in self.maskings if change[0] < step]
        cut_short = [(step, masking) for _, masking in self.maskings[len(earlier) :][:1]]
        return replace(self, here=here, maskings=(*earlier, *cut_short))

    def remasked(self, old: Masking) -> "Bookmark":
        """This bookmark, where the transform changes from `old`."""
        if self.here.step == (self.maskings[-1][0] if self.maskings else 0):
            return self  # No step has had it.
        maskings = (*self.maskings, (self.here.step, old))
        if len(maskings) > MOST_LEGS:
            maskings = ((maskings[-MOST_LEGS - 1][0], None), *maskings[-MOST_LEGS:])
        return replace(self, maskings=maskings)

    def masking_at(self, step: int, latest: Masking) -> Masking:
        masking = next((masking for end, masking in self.maskings if step < end), latest)
        if masking is None:
            raise StateError(
                f"step {step:,} lies before the last {MOST_LEGS} changes of the transform. Load a "
                "state from nearer to it."
            )
        return masking

    def sought(self, step: int) -> "Bookmark":
        """As `at_step`, for a step that the user has given."""
        with logged_when_slow("finding a step"):
            return self.at_step(self.checked(step, self.anchor.step, needs_batch=False))

    def ahead(self) -> Start:
        """For the batches from here to the end of the loop."""
        place = self.at_step(self.leg.update_at(self.here.step, None).start).here
        return Start(place, self.leg, self.stream.steps_left(place), self.here.step - place.step)

    def looked_at(self, step: int) -> Start:
        """For that one step's batch. It may lie before the anchor."""
        with logged_when_slow("finding a step"):
            legs = (*self.legs, self.leg)
            step = self.checked(step, legs[0].step, needs_batch=True)
            leg = max(leg for leg in legs if leg.step <= step)
            end = next((later.step for later in legs if later.step > step), self.stream.num_batches)
            update = leg.update_at(step, end)
            if step >= self.anchor.step:
                place = self.at_step(update.start).here
            else:
                place = self._in_leg(leg, update.start, self.origin, self.anchor)
            return Start(place, leg, len(update), step - update.start)

    def checked(self, step: int, first: int, *, needs_batch: bool) -> int:
        """Raises unless `step` lies from `first` to the last batch, or else to the loop's end."""
        step = check.integer("step", step, 0, check.MAX_COUNT // self.global_batch)
        if step < first:
            raise StateError(
                f"step {step:,} lies before step {first:,}, at which the global batch size, the "
                "weights, seq_len, lanes or balance changed, or balance began to count its updates "
                "anew. Load a state from before the change to go back."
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
