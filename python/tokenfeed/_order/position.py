"""Where a loader is in its stream, and every way of asking about that or moving it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from tokenfeed import _core
from tokenfeed._base import ShardError
from tokenfeed._base.forks import Locked
from tokenfeed._order.state import Checkpoints
from tokenfeed._order.stream import Bookmark, Place, Stream


class Position(Locked):
    """The point after the last batch handed out. Any thread may use it.

    Handing out a batch only adds 1 to `step`, with the lock held. Moving the cursors that far can
    take a while, so it is put off until something needs them.

    A thread holds the lock while it waits for a batch, which takes for ever if a mount has stalled.
    So `save` and `epoch`, which a signal handler may need just then, do without the lock.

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
        self.stream, self.batch_size, self.ranks = stream, batch_size, ranks
        self.is_endless = stream.order.repeat
        self.step = 0
        # Whether `load` or `seek` has set the position since the last batch. If so, the next loop
        # starts here, and not at the top of the epoch.
        self.is_restored = False
        self._mark = stream.top_of(0)  # The latest bookmark. It may lag behind `step`.
        self._on_move = on_move
        self._checkpoints = Checkpoints(stream)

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
            return self.stream.length(self._anchored())

    def is_at_end(self) -> bool:
        """Whether the current loop has no batch left."""
        with self.lock:
            if self.is_endless:
                return self.step == self.stream.num_batches
            return self.stream.end_step(self._anchored(), self.step + 1) <= self.step

    def rows_at(self, step: int) -> tuple[_core.RowSource, _core.Slicing]:
        """The rows of that one step, and this rank's share of them. The position does not move."""
        with self.lock:
            here = self.stream.at_step(self._anchored(), step, needs_batch=True).here
            return self._rows_from(here, 1)

    def rows_ahead(self) -> tuple[_core.RowSource, _core.Slicing]:
        """The rows from here to the end of the loop, and this rank's share of them."""
        with self.lock:
            mark = self._anchored()
            self._mark, self.step = mark, mark.here.step
            return self._rows_from(mark.here, self.stream.steps_left(mark.here))

    def restart(self, epoch: int) -> None:
        """Moves to the top of that epoch. An endless stream has no top, and stays where it is."""
        if not self.is_endless:
            self._move_to(self.stream.top_of(epoch), is_restored=False)

    def set_epoch(self, epoch: int) -> None:
        with self.lock:
            if not self.is_endless and epoch != self.epoch:
                self.restart(epoch)

    def seek(self, step: int) -> None:
        with self.lock:
            mark = self.stream.at_step(self._anchored(), step, needs_batch=False)
            self._move_to(mark, is_restored=True)

    def renumber(self, step: int) -> None:
        """Calls the current place `step`, as if the epoch had had today's batch size throughout."""
        with self.lock:
            if self.stream.order.version == 1:
                self.restart(self.epoch)
                return self.seek(step)
            # The epoch may have begun under other lanes, so its start can't be the anchor.
            here = replace(self._bookmark().here, step=step)
            self._move_to(Bookmark(here, here), is_restored=True)

    def set_batch_size(self, batch_size: int) -> None:
        with self.lock:
            if batch_size != self.batch_size:
                self._move_to(self._bookmark(), self.is_restored)
                self.batch_size = batch_size

    def save(self) -> dict[str, Any]:
        try:
            return self._checkpoints.save(self._bookmark())
        except ShardError:
            # Moving the cursors needs a file that has failed, and that only other ranks have used
            # so far. So the state records how many steps the cursors are behind.
            mark, step = self._mark, self.step
            return self._checkpoints.save(mark, step - mark.here.step)

    def save_later(self) -> Callable[[], dict[str, Any]]:
        """Returns a function that gives the state as of this call, however far the loader moves.

        The work of moving the cursors is done only if that function is called.
        """
        mark, steps = self._mark, self.step - self._mark.here.step
        return lambda: self._checkpoints.save(self.stream.after(mark, steps))

    def load(self, state: Mapping[str, Any], is_restored: bool = True) -> None:
        with self.lock:
            self._move_to(self._checkpoints.restore(state), is_restored)

    def _bookmark(self) -> Bookmark:
        """Brings the cursors up to `step`."""
        while True:
            mark, step = self._mark, self.step
            moved = self.stream.after(mark, step - mark.here.step)
            # A signal handler or another thread may have made the loader jump meanwhile.
            if self._mark is mark:
                self._mark = moved
                return moved

    def _anchored(self) -> Bookmark:
        """The current bookmark, with a new anchor here if the global batch size has changed."""
        return self._bookmark().under(self.batch_size * self.ranks()[1])

    def _rows_from(self, here: Place, steps: int) -> tuple[_core.RowSource, _core.Slicing]:
        rank, world_size = self.ranks()
        slicing = _core.Slicing(self.batch_size, rank, world_size, self.stream.drop_last, steps)
        return self.stream.rows_from(here, self.batch_size, world_size), slicing

    def _move_to(self, mark: Bookmark, is_restored: bool) -> None:
        with self.lock:
            self._on_move()
            self._mark, self.step, self.is_restored = mark, mark.here.step, is_restored


class HasPosition(Protocol):
    _position: Position


def position_of(loader: HasPosition) -> Position:
    """For the adapters to frameworks, which need more than a Loader's public methods."""
    return loader._position
