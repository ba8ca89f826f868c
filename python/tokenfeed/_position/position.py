"""A place in a stream, the changes that led to it, and the moves from there."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tokenfeed._base import ConfigError, ShardError, StateError, check, logged_when_slow, warn
from tokenfeed._corpus import Blend, Corpus
from tokenfeed._position.choices import Masking
from tokenfeed._position.mix import Mix
from tokenfeed._position.place import UNREAD, Change, Place, Reading, rows_before
from tokenfeed._position.stream import Stream

MOST_CHANGES = 64


class Start(NamedTuple):
    """How to start a run of batches. With `balance`, planning starts at an update's first step."""

    place: Place
    change: Change  # The one that is in force there.
    end: int | None  # The step before which planning stops.
    step: int  # The first that is wanted.


@dataclass(frozen=True)
class Position:
    """Where a loader is, and how it got there. It never changes; each move gives a new one.

        changes[0]      changes[1]       changes[2], the anchor      here
        |---------------|----------------|---------------------------|
          8 rows a step   16 rows a step   32 rows a step

    All those rows are `stream`'s, so the place of any step among them can be computed. A new epoch,
    weights, seq_len or lanes give other rows, and so start the list anew.
    """

    stream: Stream
    here: Place
    changes: tuple[Change, ...]
    # By name, how a state recognises the data of each source that the run has had.
    fingerprints: Mapping[str, dict[str, Any]]
    # For each change of the transform, its step and the masking before it. None if that is too
    # long ago.
    maskings: tuple[tuple[int, Masking | None], ...] = ()

    @staticmethod
    def first_of(stream: Stream) -> "Position":
        # Read at once, so that a state can still be saved if the files fail later.
        fingerprints = {name: corpus._identity() for name, corpus, _ in stream.sources}
        for name, corpus, _ in stream.sources if stream.settings.overflow == "crop" else ():
            fingerprints[name]["kept_ids"] = [corpus._native.first_id, corpus._native.last_id]
        top = Place(0, 0, dict.fromkeys(fingerprints, UNREAD))
        return Position(stream, top, (Change(top),), fingerprints)

    @property
    def anchor(self) -> Change:
        """The last change. `seek` can't go back before it."""
        return self.changes[-1]

    @property
    def epoch(self) -> int:
        """That of the slowest source in use. In a finite stream, all have the same."""
        if not self.stream.settings.repeat:
            return self.here.of(next(iter(self.stream.mix.shares))).cursor[0]
        return min(self.here.of(name).cursor[0] for name in self.stream.mix.shares)

    def size_of(self, name: str) -> int:
        return int(self.fingerprints[name]["num_tokens"])

    # Moves along the stream

    def after(self, steps: int) -> "Position":
        if steps == 0:
            return self
        rows = steps * self.anchor.global_batch
        return replace(self, here=self.stream.advance(self.here, steps, rows))

    def at_step(self, step: int) -> "Position":
        """The position just before `step`, which is not before the anchor nor after the end."""
        if step >= self.here.step:
            return self.after(step - self.here.step)
        earlier = [each for each in self.maskings if each[0] < step]
        cut_short = [(step, masking) for _, masking in self.maskings[len(earlier) :][:1]]
        here = self._place_at(step, self.anchor)
        return replace(self, here=here, maskings=(*earlier, *cut_short))

    def sought(self, step: int) -> "Position":
        """As `at_step`, for a step that the user has given."""
        with logged_when_slow("finding a step"):
            return self.at_step(self.checked(step, self.anchor.place.step, needs_batch=False))

    def top_of(self, epoch: int) -> "Position":
        """Jumps to the start of a finite stream's epoch. What it jumps over counts as taken."""
        settings, ahead, sources = self.stream.settings, epoch - self.epoch, {}
        for name, in_epoch in self.stream.mix.turns(0, self.here.rows).items():
            _, rows, skipped, skipped_in_epoch = self.here.of(name)
            if ahead < 0:  # Nothing says what the run had skipped by then.
                rows, in_epoch, skipped, skipped_in_epoch = 0, 0, 0, 0
            jump = (epoch if ahead < 0 else ahead, 0)
            jumped = rows_before(jump, self.size_of(name), settings.seq_len, settings)
            rows = None if rows is None or jumped is None else max(rows - in_epoch, 0) + jumped
            sources[name] = Reading((epoch, 0, 0, 0), rows, skipped - skipped_in_epoch)
        return self._at_top(sources)

    def next_epoch(self) -> "Position":
        """As `top_of` the next epoch. At the end of this one, what drop_last left is skipped."""
        stream, here, wanted = self.stream, self.here, max(self.anchor.global_batch, 1)
        if (left := stream.rows_after(here, wanted)) == wanted:
            if stream.settings.has_windows:
                return self.top_of(self.epoch + 1)
            here, left = stream.advance(here, 0, check.MAX_COUNT), 0
        sources = {}
        for name, dropped in stream.mix.turns(here.rows, here.rows + left).items():
            (cursor, rows, skipped, _), size = here.of(name), self.size_of(name)
            epoch_rows = cursor[1] + dropped
            if not stream.settings.has_windows:
                skipped += size - stream.order.tokens_before(size, name, cursor)
            elif dropped:
                skipped += size * dropped // epoch_rows
            rows = self.epoch * epoch_rows + cursor[1] if rows is None else rows
            sources[name] = Reading((self.epoch + 1, 0, 0, 0), rows, skipped)
        return self._at_top(sources)

    def _at_top(self, sources: Mapping[str, Reading]) -> "Position":
        top = Place(0, 0, sources)
        return Position(self.stream, top, (Change(top),), self.fingerprints)

    # Changes

    def under(self, batch_size: int, world_size: int) -> "Position":
        """For steps of those sizes and the loader's `balance`. Any difference is a change."""
        settings, anchor = self.stream.settings, self.anchor
        ranks = world_size if settings.balance and settings.num_lanes else 0
        pace = batch_size * world_size, settings.balance or 0, ranks
        is_same = pace == (anchor.global_batch, anchor.balance, anchor.ranks or ranks)
        changes = self.changes if is_same else self.anchored_here().changes
        return replace(self, changes=(*changes[:-1], Change(changes[-1].place, *pace)))

    def anchored_here(self) -> "Position":
        if self.here.step <= self.anchor.place.step:
            return self
        # The first place stays whole, as the others can be computed from it.
        known = [change for change in self.changes if change.global_batch][-MOST_CHANGES:]
        known = [each._replace(place=each.place._replace(sources={})) for each in known]
        first, last = Change(self.changes[0].place), self.anchor._replace(place=self.here)
        return replace(self, changes=(first, *known, last))

    def begun_at(self, place: Place) -> "Position":
        """At `place`, with no way back: the steps before it had other rows, or other numbers."""
        return replace(self, here=place, changes=(self.anchor._replace(place=place),), maskings=())

    def reweighted(self, data: Corpus | Blend, before: Mix) -> "Position":
        """Goes on with the weights of `data`. The rows so far were dealt by `before`."""
        moved = replace(self, stream=self.stream.reweighted(data, before, self.here.rows))
        return moved if moved.stream.mix.shares == before.shares else moved.begun_at(self.here)

    def from_length(self, old_length: int) -> "Position":
        """Goes on at the stream's seq_len, in order 2: each source moves to its next round."""
        settings, sources, skipped, padding = self.stream.settings, {}, 0, 0
        for name, (cursor, rows, before, in_epoch) in self.here.sources.items():
            cursor, tokens, slots = self.stream.order.from_length(
                old_length, self.size_of(name), name, cursor
            )
            in_epoch += 0 if settings.repeat else tokens
            sources[name] = Reading(cursor, rows, before + tokens, in_epoch)
            skipped, padding = skipped + tokens, padding + slots
        if skipped or padding:
            padded = f" The blocks that are left of it will have {padding:,} slots of padding."
            warn(
                f"seq_len changes from {old_length:,} to {settings.seq_len:,}, so {skipped:,} "
                "tokens of the blocks that were being read are passed over for this epoch."
                + (padded if padding else "")
            )
        return self.begun_at(self.here._replace(sources=sources))

    def remasked(self, old: Masking) -> "Position":
        """This position, where the transform changes from `old`."""
        if self.here.step == (self.maskings[-1][0] if self.maskings else 0):
            return self  # No step has had it.
        maskings = (*self.maskings, (self.here.step, old))
        if len(maskings) > MOST_CHANGES:
            maskings = ((maskings[-MOST_CHANGES - 1][0], None), *maskings[-MOST_CHANGES:])
        return replace(self, maskings=maskings)

    # Questions

    def masking_at(self, step: int, latest: Masking) -> Masking:
        masking = next((masking for end, masking in self.maskings if step < end), latest)
        if masking is None:
            raise StateError(
                f"step {step:,} lies before the last {MOST_CHANGES} changes of the transform. Load "
                "a state from nearer to it."
            )
        return masking

    def update_around(self, step: int) -> range | None:
        """The steps of the update that is under way before `step`, which is not before `here`.

        None between two updates, and so always without `balance`.
        """
        update = self.anchor.update_at(step, self.stream.settings.num_batches)
        if step not in update[1:]:
            return None
        with contextlib.suppress(ShardError):  # Then the epoch is taken to go on.
            if self.end_step(step + 1) <= step:
                return None
        return update

    def ahead(self) -> Start:
        """For the batches from here to the end of the loop."""
        place = self.at_step(self.anchor.update_at(self.here.step, None).start).here
        return Start(place, self.anchor, self.stream.settings.num_batches, self.here.step)

    def looked_at(self, step: int) -> Start:
        """For that one step's batch. It may lie before the anchor."""
        with logged_when_slow("finding a step"):
            known = [change for change in self.changes if change.global_batch]
            step = self.checked(step, known[0].place.step, needs_batch=True)
            change = [change for change in known if change.place.step <= step][-1]
            ends = (later.place.step for later in known if later.place.step > step)
            update = change.update_at(step, next(ends, self.stream.settings.num_batches))
            return Start(self._place_at(update.start, change), change, update.stop, step)

    def _place_at(self, step: int, change: Change) -> Place:
        """The place before a step that `change` is in force for."""
        if step >= self.here.step:
            return self.at_step(step).here
        rows = change.place.rows + (step - change.place.step) * change.global_batch
        places = [*(each.place for each in self.changes if each.place.sources), self.here]
        if not places[0].rows <= rows <= self.here.rows:
            raise StateError("the saved position is damaged. Load an earlier one.")
        first = [place for place in places if place.rows <= rows][-1]
        last = next(place for place in places if place.rows >= rows)
        return self.stream.between(first, last, step, rows)

    def checked(self, step: int, first: int, *, needs_batch: bool) -> int:
        """Raises unless `step` lies from `first` to the last batch, or else to the loop's end."""
        step = check.integer("step", step, 0, check.MAX_COUNT // self.anchor.global_batch)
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
        settings, here, size = self.stream.settings, self.here, self.anchor.global_batch
        limit = min(limit, settings.num_batches or limit)
        if settings.repeat or limit <= here.step:
            return limit
        rows = self.stream.rows_after(here, min((limit - here.step) * size, check.MAX_COUNT))
        return here.step + (rows + (0 if settings.drop_last else size - 1)) // size

    def length(self) -> int:
        with (
            contextlib.nullcontext() if self.stream.is_counted else logged_when_slow("len(loader)")
        ):
            steps = self.end_step(check.MAX_COUNT)
        if steps == 0:
            raise self.stream.no_batches(self.anchor.global_batch)
        return steps
