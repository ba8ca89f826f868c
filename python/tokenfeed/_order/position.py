"""Where a loader is in its stream, and every way of asking about that or moving it."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError, StateError, check
from tokenfeed._base.forks import Locked
from tokenfeed._order.bookmark import Bookmark, Start
from tokenfeed._order.progress import progress_at
from tokenfeed._order.state import Checkpoints
from tokenfeed._order.stream import Stream


class Position(Locked):
    """The point after the last batch handed out. Any thread may use it.

    Handing out a batch only adds 1 to `step`, with the lock held. Moving the cursors that far can
    take a while, so it is put off until something needs them.

    A thread holds the lock while it waits for a batch, which takes for ever if a mount has stalled.
    So `save`, `progress` and `epoch`, which a signal handler may need just then, do without it.

    Args:
        ranks: Gives this process's rank, and the world size.
        on_move: Called before every jump, so that the batches made ahead can be dropped.
    """

    def __init__(
        self,
        stream: Stream,
        batch_size: int,
        ranks: Callable[[], tuple[int, int]],
        on_move: Callable[[], None],
    ) -> None:
        super().__init__()
        self.batch_size, self.ranks = batch_size, ranks
        self.is_endless = stream.order.repeat
        self.step = 0
        # Whether `load` or `seek` has set the position since the last batch. If so, the next loop
        # starts here, and not at the top of the epoch.
        self.is_restored = False
        self._mark = Bookmark.at_top(stream)  # The latest bookmark. It may lag behind `step`.
        self._first_step = 0  # Where the loop began, or last jumped or changed.
        # `_mark`, `step` and `_first_step` at the end of a finite loop, until the next move. A
        # caller that fetches ahead meets that end before it has used the last batches.
        self._ended: tuple[Bookmark, int, int] | None = None
        self._on_move = on_move
        self._checkpoints = Checkpoints(stream)

    @property
    def stream(self) -> Stream:
        return self._mark.stream

    @property
    def epoch(self) -> int:
        if not self.is_endless:
            return self._mark.here.epoch
        cursors = zip(self._bookmark().here.cursors, self.stream.sources, strict=True)
        return min(cursor[0] for cursor, source in cursors if source.weight)

    @property
    def has_end(self) -> bool:
        return not self.is_endless or self.stream.num_batches is not None

    def length(self) -> int:
        with self.lock:
            return self._anchored().length()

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

    def rows_ahead(self) -> tuple[_core.RowSource, _core.Slicing]:
        """The rows from here to the end of the loop, and this rank's share of them."""
        with self.lock:
            mark = self._anchored()
            self._mark, self.step = mark, mark.here.step
            return self._rows_from(mark.ahead())

    def begin_loop(self) -> None:
        if not self.is_restored:
            self.restart(self._mark.here.epoch)
        self._first_step = self.step

    def end_loop(self) -> None:
        """Moves on to the next epoch, or with `num_batches` back to the top of the same one."""
        if not self.is_endless:
            ended = self._mark, self.step, self._first_step
            self.restart(self.epoch + (self.stream.num_batches is None))
            self._ended = ended
        self.is_restored = False

    def restart(self, epoch: int) -> None:
        """Moves to the top of that epoch. An endless stream has no top, and stays where it is."""
        if self.is_endless:
            return
        top = self._mark.top_of(epoch)
        if self.step and epoch == self.epoch + 1:
            with contextlib.suppress(ShardError):  # Then only `progress` is less exact.
                top = self._bookmark().next_epoch()
        self._move_to(top, is_restored=False)

    def set_epoch(self, epoch: int) -> None:
        with self.lock:
            if not self.is_endless and epoch != self.epoch:
                self.restart(epoch)

    def seek(self, step: int) -> None:
        with self.lock:
            self._move_to(self._anchored().sought(step), is_restored=True)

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
            self._move_to(mark.from_here(), is_restored=True)

    def set_batch_size(self, batch_size: int) -> None:
        with self.lock:
            if batch_size != self.batch_size:
                self._refuse_within_update("batch_size")
                self._move_to(self._bookmark(), self.is_restored)
                self.batch_size = batch_size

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
        return functools.partial(self._state_at, mark, step - unconsumed, self.batch_size)

    def load(self, state: Mapping[str, Any], is_restored: bool = True) -> None:
        with self.lock:
            mark = self._checkpoints.restore(state, lambda: (self.batch_size, self.ranks()[1]))
            self._move_to(mark, is_restored)

    def _refuse_within_update(self, changed: str) -> None:
        if update := self.update_under_way():
            raise StateError(
                f"{changed} can't change at step {self.step:,}, as balance={self._mark.balance} "
                f"has already dealt the rows of steps {update[0]:,} to {update[-1]:,}. Make the "
                "change between two updates."
            )

    def _state_at(self, mark: Bookmark, step: int, batch_size: int) -> dict[str, Any]:
        try:
            return self._checkpoints.save(mark.at_step(step), batch_size)
        except ShardError:
            # Moving the cursors needs a file that has failed, and that only other ranks have used
            # so far. So the state records how many steps the cursors are behind.
            here = mark.here if mark.here.step <= step else mark.anchor
            return self._checkpoints.save(replace(mark, here=here), batch_size, step - here.step)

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
        return self._bookmark().under(self.batch_size * self.ranks()[1])

    def _rows_from(self, start: Start) -> tuple[_core.RowSource, _core.Slicing]:
        rank, world_size = self.ranks()
        _, _, global_batch, balance = start.leg
        batch_size = -(-global_batch // world_size)  # An earlier step may have had other ranks.
        slicing = _core.Slicing(batch_size, rank, world_size, self.stream.drop_last, start.steps)
        slicing.max_rows = global_batch
        if balance * global_batch > check.MAX_COUNTED_ROWS:
            raise ConfigError(
                f"balance x batch_size x world_size is {balance * global_batch:,}, over the limit "
                f"of {check.MAX_COUNTED_ROWS:,} rows in an update. Lower balance."
            )
        if balance:
            slicing.balance(balance, start.skipped, self.stream.order)
        return self.stream.rows_from(start.place, batch_size, world_size), slicing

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
