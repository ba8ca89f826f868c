"""Where a loader is in its stream, and every way of asking about that or moving it."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError, StateError, check
from tokenfeed._base.forks import Locked
from tokenfeed._order.batch_size import BatchSize
from tokenfeed._order.bookmark import Bookmark, Masking, Start
from tokenfeed._order.progress import progress_at
from tokenfeed._order.state import Checkpoints, Choices
from tokenfeed._order.stream import Stream


class Ranks(Protocol):
    """Both give this process's rank and the world size. Only `get` settles them."""

    def get(self) -> tuple[int, int]: ...
    def guess(self) -> tuple[int, int]: ...


class Spot(NamedTuple):
    """A copy of the members of a `Position` that say where it is."""

    mark: Bookmark
    step: int
    first_step: int
    is_restored: bool
    is_settled: bool
    jumps: int


class Position(Locked):
    """The point after the last batch handed out. Any thread may use it.

    Handing out a batch only adds 1 to `step`, with the lock held. Moving the cursors that far can
    take a while, so it is put off until something needs them.

    A thread holds the lock while it waits for a batch, which takes for ever if a mount has stalled.
    So `save`, `progress` and `epoch`, which a signal handler may need just then, do without it.

    Args:
        masking: That of the loader's transform, if it has one.
        on_move: Called before every move, so that the batches made ahead can be dropped.
    """

    def __init__(
        self,
        stream: Stream,
        batch_size: int,
        masking: Masking | None,
        ranks: Ranks,
        on_move: Callable[[], None],
    ) -> None:
        super().__init__()
        self.choices = Choices(BatchSize(batch_size, batch_size), masking)
        self.ranks, self._guess_ranks = ranks.get, ranks.guess
        self.is_endless = stream.order.repeat
        self.step = 0
        # Whether `load` or `seek` has set the position since the last batch. If so, the next loop
        # starts here, and not at the top of the epoch.
        self.is_restored = False
        # Whether `set_epoch` has been called since the last batch. If so, the next loop is of this
        # epoch, however the last one ended.
        self.is_settled = False
        # Until the first batch or load. A batch size or a transform that is set so early is a
        # preset, and stays when a state is loaded that records no change.
        self._is_new = True
        self.jumps = 0  # How often the user has moved it.
        self._mark = Bookmark.at_top(stream)  # The latest bookmark. It may lag behind `step`.
        self._first_step = 0  # Where the loop began, or last jumped or changed.
        # `_mark`, `step` and `_first_step` at the end of a finite loop, until the next move. A
        # caller that fetches ahead meets that end before it has used the last batches.
        self._ended: tuple[Bookmark, int, int] | None = None
        self._on_move = on_move
        self._checkpoints = Checkpoints(stream, masking)

    @property
    def stream(self) -> Stream:
        return self._mark.stream

    @property
    def batch_size(self) -> int:
        if (size := self.choices.size).loaded:
            self.choices = self.choices._replace(size=size.settled(self.ranks()[1]))
        return self.choices.size.now

    @property
    def epoch(self) -> int:
        if not self.is_endless:
            return self._mark.here.epoch
        cursors = zip(self._bookmark().here.cursors, self.stream.sources, strict=True)
        return min(cursor[0] for cursor, source in cursors if source.weight)

    @property
    def has_end(self) -> bool:
        return not self.is_endless or self.stream.num_batches is not None

    def length(self, from_top: bool = False) -> int:
        """Of the current loop, or of one that would begin at the top of the epoch."""
        with self.lock:
            mark = Bookmark.at_top(self.stream, self.epoch) if from_top else self._bookmark()
            return mark.under(self.batch_size, self.ranks()[1]).length()

    def is_at_end(self) -> bool:
        """Whether the current loop has no batch left."""
        with self.lock:
            if self.is_endless:
                return self.step == self.stream.num_batches
            return self._anchored().end_step(self.step + 1) <= self.step

    def update_under_way(self) -> range | None:
        """With `balance`, the steps of the update that has begun, if it has any left."""
        mark = self._bookmark()
        return mark.update_around(mark.here.step)

    def progress(self, step: int | None) -> dict[str, dict[str, Any]]:
        return progress_at(self._bookmark() if step is None else self._anchored(), step)

    def rows_at(self, step: int) -> tuple[_core.RowSource, _core.Slicing]:
        """The rows of that one step, and this rank's share of them. The position does not move."""
        with self.lock:
            return self._rows_from(self._anchored().looked_at(step))

    def masking_at(self, step: int) -> Masking | None:
        latest = self.choices.masking
        return latest and self._mark.masking_at(step, latest)

    def rows_ahead(self) -> tuple[_core.RowSource, _core.Slicing]:
        """The rows from here to the end of the loop, and this rank's share of them."""
        with self.lock:
            mark = self._anchored()
            self._mark, self.step, self._is_new = mark, mark.here.step, False
            return self._rows_from(mark.ahead())

    def spot(self) -> Spot:
        flags = self.is_restored, self.is_settled
        return Spot(self._mark, self.step, self._first_step, *flags, self.jumps)

    def go_back(self, spot: Spot) -> bool:
        """Returns to a spot, unless the user has moved the loader since. Says whether it did."""
        if spot.jumps != self.jumps:
            return False
        self._move_to(spot.mark, spot.is_restored)
        self.step, self._first_step, self.is_settled = spot.step, spot.first_step, spot.is_settled
        return True

    def begin_loop(self, epoch: int | None = None) -> None:
        """Begins here, or at the top of a finite stream's `epoch`."""
        if epoch is not None:
            self._move_to(self._top_of(epoch), is_restored=False)
        self._first_step = self.step

    def end_loop(self) -> None:
        """Moves on to the next epoch, or with `num_batches` back to the top of the same one."""
        if not self.is_endless:
            ended = self._mark, self.step, self._first_step
            self.begin_loop(self.epoch + (self.stream.num_batches is None))
            self._ended = ended
        self.is_restored = False

    def restart(self, epoch: int) -> None:
        """Moves to the top of that epoch. An endless stream has no top, and stays where it is."""
        if not self.is_endless:
            self._jump_to(self._top_of(epoch), is_restored=False)

    def set_epoch(self, epoch: int) -> None:
        with self.lock:
            if not self.is_endless and epoch != self.epoch:
                self.restart(epoch)
            self.is_settled = True

    def seek(self, step: int) -> None:
        with self.lock:
            self._jump_to(self._anchored().sought(step))

    def renumber(self, step: int) -> None:
        """Calls the current place `step`, as if the epoch had had today's batch size throughout."""
        with self.lock:
            if self.stream.order.version == 1 and not self.stream.balance:
                self.restart(self.epoch)
                return self.seek(step)
            # The epoch may have begun under other lanes or updates, so it can't be the origin.
            self._refuse_within_update("the numbers of the steps")
            mark = self._bookmark()
            mark = replace(mark, here=replace(mark.here, step=step))
            self._jump_to(mark.from_here())

    def set_batch_size(self, batch_size: int) -> None:
        with self.lock:
            if batch_size != (size := self.choices.size).now:
                self._refuse_within_update("batch_size")
                self._move_to(self._bookmark(), self.is_restored)
            size = size._replace(preset=batch_size) if self._is_new else size
            self.choices = self.choices._replace(size=size.changed_to(batch_size))

    def set_masking(self, masking: Masking) -> None:
        with self.lock:
            if (old := self.choices.masking) and masking != old:
                self._on_move()
                self._mark = self._bookmark().remasked(old)
                preset = masking if self._is_new else self.choices.preset_masking
                self.choices = self.choices._replace(masking=masking, preset_masking=preset)

    def set_weights(self, changes: Mapping[str, float]) -> None:
        with self.lock:
            mark = self._bookmark().reweighted(changes)
            if mark.stream.shares == self.stream.shares:
                self._mark = mark  # The batches made ahead are still the right ones.
            else:
                self._refuse_within_update("the weights")
                self._move_to(mark, self.is_restored)

    def save(self, unconsumed: int = 0) -> dict[str, Any]:
        """The state before the last `unconsumed` batches."""
        with contextlib.suppress(ShardError):
            self._bookmark()
        return self.save_later(unconsumed)()

    def save_later(self, unconsumed: int = 0) -> Callable[[], dict[str, Any]]:
        """Returns a function that gives the state as of this call, however the loader changes.

        The work of moving the cursors is done only if that function is called.
        """
        now = self._mark, self.step, self._first_step
        mark, step, first_step = (self._ended or now) if unconsumed else now
        if unconsumed > step - first_step:
            raise StateError(
                f"unconsumed is {unconsumed:,}, but only {step - first_step:,} batches have been "
                "handed out since this loop began, or since the last seek, load or change of the "
                "batch size or weights. Save before such a change, or once the earlier batches "
                "have been used."
            )
        return functools.partial(self._state_at, mark, step - unconsumed, self.choices)

    def save_at(self, spot: Spot) -> dict[str, Any]:
        return self._state_at(spot.mark, spot.step, self.choices)

    def load(
        self, state: Mapping[str, Any], *, is_restored: bool = True, keeps_choices: bool = False
    ) -> None:
        """With `keeps_choices`, the batch size and the transform stay as they are."""
        with self.lock:
            mark, choices = self._checkpoints.restore(
                state, self.choices, lambda: self.ranks()[1], keeps_choices
            )
            self._jump_to(mark, is_restored)
            self.choices, self._is_new = choices, False

    def _top_of(self, epoch: int) -> Bookmark:
        if self.step and epoch > self.epoch:
            with contextlib.suppress(ShardError):  # Then only `progress` is less exact.
                return self._bookmark().next_epoch().top_of(epoch)
        return self._mark.top_of(epoch)

    def _refuse_within_update(self, changed: str) -> None:
        if update := self.update_under_way():
            raise StateError(
                f"{changed} can't change at step {self.step:,}, as balance={self._mark.balance} "
                f"has already dealt the rows of steps {update[0]:,} to {update[-1]:,}. Make the "
                "change between two updates."
            )

    def _state_at(self, mark: Bookmark, step: int, choices: Choices) -> dict[str, Any]:
        def save(mark: Bookmark, steps: int) -> dict[str, Any]:
            return self._checkpoints.save(mark, choices, lambda: self._guess_ranks()[1], steps)

        try:
            return save(mark.at_step(step), 0)
        except ShardError:
            # Moving the cursors needs a file that has failed, and that only other ranks have used
            # so far. So the state records how many steps the cursors are behind.
            here = mark.here if mark.here.step <= step else mark.anchor
            return save(replace(mark, here=here), step - here.step)

    def _bookmark(self) -> Bookmark:
        """Brings the cursors up to `step`."""
        while True:
            mark, step = self._mark, self.step
            moved = mark.after(step - mark.here.step)
            # A signal handler or another thread may have made the loader jump meanwhile.
            if self._mark is mark:
                self._mark = moved
                return moved

    def _anchored(self) -> Bookmark:
        """The current bookmark, with a new anchor here if the global batch size has changed."""
        return self._bookmark().under(self.batch_size, self.ranks()[1])

    def _rows_from(self, start: Start) -> tuple[_core.RowSource, _core.Slicing]:
        rank, world_size = self.ranks()
        _, _, global_batch, balance, ranks = start.leg
        batch_size = -(-global_batch // world_size)  # An earlier step may have had other ranks.
        slicing = _core.Slicing(batch_size, rank, world_size, self.stream.drop_last, start.steps)
        slicing.max_rows = global_batch
        if balance * global_batch > check.MAX_COUNTED_ROWS:
            raise ConfigError(
                f"balance x batch_size x world_size is {balance * global_batch:,}, over the limit "
                f"of {check.MAX_COUNTED_ROWS:,} rows in an update. Lower balance."
            )
        if balance:
            slicing.balance(balance, start.skipped, self.stream.order, ranks)
        return self.stream.rows_from(start.place, batch_size, world_size), slicing

    def _jump_to(self, mark: Bookmark, is_restored: bool = True) -> None:
        """A move that the user has asked for."""
        self._move_to(mark, is_restored)
        self.jumps += 1

    def _move_to(self, mark: Bookmark, is_restored: bool) -> None:
        with self.lock:
            self._on_move()
            self._mark, self.step, self.is_restored = mark, mark.here.step, is_restored
            self._first_step, self._ended = mark.here.step, None


class HasPosition(Protocol):
    _position: Position


def position_of(loader: HasPosition) -> Position:
    """For the adapters to frameworks, which need more than a Loader's public methods."""
    return loader._position
