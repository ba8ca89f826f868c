"""Keeps a running loader's position, and makes each move that is asked for."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from tokenfeed import _core
from tokenfeed._base import ShardError, StateError
from tokenfeed._base.forks import Locked
from tokenfeed._corpus.blend import reweighted
from tokenfeed._position.choices import BatchSize, Choices, Masking
from tokenfeed._position.position import Position, Start
from tokenfeed._position.progress import progress_at
from tokenfeed._position.resume import resume, save
from tokenfeed._position.stream import Stream
from tokenfeed._settings import rules


class Ranks(Protocol):
    """Both methods give this process's rank and the world size. Only `get` settles them."""

    def get(self) -> tuple[int, int]: ...
    def guess(self) -> tuple[int, int]: ...


class Snapshot(NamedTuple):
    """A copy of the members of a `Tracker` that say where it is."""

    position: Position
    step: int
    first_step: int
    is_restored: bool
    is_settled: bool
    jumps: int


class Tracker(Locked):
    """Holds the position after the last batch handed out. Any thread may use it.

    Handing out a batch only adds 1 to `step`, with the lock held. Moving the cursors that far can
    take a while, so it is put off until something needs them.

    A thread holds the lock while it waits for a batch, which takes for ever if a mount has stalled.
    So `save`, `progress` and `epoch`, which a signal handler may need just then, do without it.

    Args:
        on_move: Called before every move, so that the batches made ahead can be dropped.
    """

    def __init__(self, stream: Stream, ranks: Ranks, on_move: Callable[[], None]) -> None:
        super().__init__()
        self.settings = settings = stream.settings
        masking = settings.transform._arguments() if settings.transform else None
        self.choices = Choices(
            BatchSize(settings.batch_size, settings.batch_size), masking, masking
        )
        self.ranks, self._guess_ranks = ranks.get, ranks.guess
        self.is_endless = settings.repeat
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
        self._first = Position.first_of(stream)
        self._position = self._first  # It may lag behind `step`.
        self._first_step = 0  # Where the loop began, or last jumped or changed.
        # The end of a finite loop, until the next move. A caller that fetches ahead meets that end
        # before it has used the last batches.
        self._ended: Snapshot | None = None
        self._on_move = on_move

    @property
    def stream(self) -> Stream:
        return self._position.stream

    @property
    def batch_size(self) -> int:
        if (size := self.choices.size).loaded:
            self.choices = self.choices._replace(size=size.settled(self.ranks()[1]))
        return self.choices.size.now

    @property
    def epoch(self) -> int:
        return (self._now() if self.is_endless else self._position).epoch

    @property
    def has_end(self) -> bool:
        return not self.is_endless or self.settings.num_batches is not None

    def length(self, from_top: bool = False) -> int:
        """Of the current loop, or of one that would begin at the top of the epoch."""
        with self.lock:
            position = self._position.top_of(self.epoch) if from_top else self._now()
            return position.under(self.batch_size, self.ranks()[1]).length()

    def is_at_end(self) -> bool:
        """Whether the current loop has no batch left."""
        with self.lock:
            if self.is_endless:
                return self.step == self.settings.num_batches
            return self._anchored().end_step(self.step + 1) <= self.step

    def update_under_way(self) -> range | None:
        """With `balance`, the steps of the update that has begun, if it has any left."""
        position = self._now()
        return position.update_around(position.here.step)

    def progress(self, step: int | None) -> dict[str, dict[str, Any]]:
        return progress_at(self._now() if step is None else self._anchored(), step)

    def rows_at(self, step: int) -> tuple[_core.RowSource, _core.Slicing]:
        """The rows of that one step, and this rank's share of them. The position does not move."""
        with self.lock:
            return self._rows_from(self._anchored().looked_at(step))

    def masking_at(self, step: int) -> Masking | None:
        latest = self.choices.masking
        return latest and self._position.masking_at(step, latest)

    def rows_ahead(self) -> tuple[_core.RowSource, _core.Slicing]:
        """The rows from here to the end of the loop, and this rank's share of them."""
        with self.lock:
            position = self._anchored()
            self._position, self.step, self._is_new = position, position.here.step, False
            return self._rows_from(position.ahead())

    def snapshot(self) -> Snapshot:
        flags = self.is_restored, self.is_settled
        return Snapshot(self._position, self.step, self._first_step, *flags, self.jumps)

    def go_back(self, snapshot: Snapshot) -> bool:
        """Returns there, unless the user has moved the loader since. Says whether it did."""
        if snapshot.jumps != self.jumps:
            return False
        self._move_to(snapshot.position, snapshot.is_restored)
        _, self.step, self._first_step, _, self.is_settled, _ = snapshot
        return True

    def begin_loop(self, epoch: int | None = None) -> None:
        """Begins here, or at the top of a finite stream's `epoch`."""
        if epoch is not None:
            self._move_to(self._top_of(epoch), is_restored=False)
        self._first_step = self.step

    def end_loop(self) -> None:
        """Moves on to the next epoch, or with `num_batches` back to the top of the same one."""
        if not self.is_endless:
            ended = self.snapshot()
            self.begin_loop(self.epoch + (self.settings.num_batches is None))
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
            if not self.settings.num_lanes and not self.settings.balance:
                self.restart(self.epoch)
                return self.seek(step)
            # The epoch may have begun under other lanes or updates, so it can't be retraced.
            self._refuse_within_update("the numbers of the steps")
            position = self._now()
            self._jump_to(position.begun_at(position.here._replace(step=step)))

    def set_batch_size(self, batch_size: int) -> None:
        with self.lock:
            if batch_size != (size := self.choices.size).now:
                self._refuse_within_update("batch_size")
                self._move_to(self._now(), self.is_restored)
            size = size._replace(preset=batch_size) if self._is_new else size
            self.choices = self.choices._replace(size=size.changed_to(batch_size))

    def set_masking(self, masking: Masking) -> None:
        with self.lock:
            if (old := self.choices.masking) and masking != old:
                self._on_move()
                self._position = self._now().remasked(old)
                preset = masking if self._is_new else self.choices.preset_masking
                self.choices = self.choices._replace(masking=masking, preset_masking=preset)

    def set_weights(self, changes: Mapping[str, float]) -> None:
        with self.lock:
            data = reweighted(self.stream.data, changes)
            position = self._now().reweighted(data, self.stream.mix)
            if position.stream.mix.shares == self.stream.mix.shares:
                self._position = position  # The batches made ahead are still the right ones.
            else:
                self._refuse_within_update("the weights")
                self._move_to(position, self.is_restored)

    def save(self, unconsumed: int = 0) -> dict[str, Any]:
        """The state before the last `unconsumed` batches."""
        with contextlib.suppress(ShardError):
            self._now()
        return self.save_later(unconsumed)()

    def save_later(self, unconsumed: int = 0) -> Callable[[], dict[str, Any]]:
        """Returns a function that gives the state as of this call, however the loader changes.

        The work of moving the cursors is done only if that function is called.
        """
        position, step, first_step, *_ = (self._ended if unconsumed else None) or self.snapshot()
        if unconsumed > step - first_step:
            raise StateError(
                f"unconsumed is {unconsumed:,}, but only {step - first_step:,} batches have been "
                "handed out since this loop began, or since the last seek, load or change of the "
                "batch size or weights. Save before such a change, or once the earlier batches "
                "have been used."
            )
        return functools.partial(self._state_at, position, step - unconsumed, self.choices)

    def save_at(self, snapshot: Snapshot) -> dict[str, Any]:
        return self._state_at(snapshot.position, snapshot.step, self.choices)

    def load(
        self, state: Mapping[str, Any], *, is_restored: bool = True, keeps_choices: bool = False
    ) -> None:
        """With `keeps_choices`, the batch size and the transform stay as they are."""
        with self.lock:
            position, choices = resume(
                state, self._first, self.choices, lambda: self.ranks()[1], keeps_choices
            )
            self._jump_to(position, is_restored)
            self.choices, self._is_new = choices, False

    def _top_of(self, epoch: int) -> Position:
        if self.step and epoch > self.epoch:
            with contextlib.suppress(ShardError):  # Then only `progress` is less exact.
                return self._now().next_epoch().top_of(epoch)
        return self._position.top_of(epoch)

    def _refuse_within_update(self, changed: str) -> None:
        if update := self.update_under_way():
            raise StateError(
                f"{changed} can't change at step {self.step:,}, as balance={self.settings.balance} "
                f"has already dealt the rows of steps {update[0]:,} to {update[-1]:,}. Make the "
                "change between two updates."
            )

    def _state_at(self, position: Position, step: int, choices: Choices) -> dict[str, Any]:
        return save(position, step, choices, lambda: self._guess_ranks()[1])

    def _now(self) -> Position:
        """Brings the cursors up to `step`."""
        while True:
            position, step = self._position, self.step
            moved = position.after(step - position.here.step)
            # A signal handler or another thread may have made the loader jump meanwhile.
            if self._position is position:
                self._position = moved
                return moved

    def _anchored(self) -> Position:
        """The current position, with a new anchor here if the global batch size has changed."""
        return self._now().under(self.batch_size, self.ranks()[1])

    def _rows_from(self, start: Start) -> tuple[_core.RowSource, _core.Slicing]:
        rank, world_size = self.ranks()
        (_, global_batch, balance, ranks), first = start.change, start.place.step
        batch_size = -(-global_batch // world_size)  # An earlier step may have had other ranks.
        rules.check_size(self.settings, batch_size, world_size)
        steps = _core.UNLIMITED if start.end is None else max(start.end - first, 0)
        slicing = _core.Slicing(batch_size, rank, world_size, self.settings.drop_last, steps)
        slicing.max_rows = global_batch
        if balance:
            by_length = self.settings.trim is not None
            slicing.balance(balance, start.step - first, self.stream.order, ranks, by_length)
        return self.stream.rows_from(start.place, world_size), slicing

    def _jump_to(self, position: Position, is_restored: bool = True) -> None:
        """A move that the user has asked for."""
        self._move_to(position, is_restored)
        self.jumps += 1

    def _move_to(self, position: Position, is_restored: bool) -> None:
        with self.lock:
            self._on_move()
            self._position, self.step, self.is_restored = position, position.here.step, is_restored
            self._first_step, self._ended = position.here.step, None
