"""Decides where each loop over a loader begins, and which loop gets the batches.

A loop is one `for` statement, or a series of calls to `next(loader)`. A peek is a loop that has
taken just one batch, as `next(iter(loader))` has.
"""

from dataclasses import dataclass
from typing import Any

from tokenfeed._base import ConfigError, warn
from tokenfeed._batches.run import Batch
from tokenfeed._batches.supply import Supply
from tokenfeed._order.position import Spot


@dataclass(eq=False, slots=True)
class Loop:
    taken: int = 0
    is_held: bool = True  # False once its iterator is gone.
    has_ended: bool = False
    start: Spot | None = None  # Where it took its first batch.
    left_at: Spot | None = None  # Where it was when another loop began.
    had_all: bool = False  # Whether it had no batch left then.


class Loops:
    """The loop that began last has the loader's position.

    Nothing tells a peek from the start of a long loop. So the loops that were under way wait, and
    can go on from where they were, until the new one takes a second batch. Any thread may call the
    methods, with the position's lock held.
    """

    def __init__(self, supply: Supply) -> None:
        self.supply, self._position = supply, supply.position
        self.current: Loop | None = None
        # Whether a framework runs the loops, so that all ranks break off if this one does.
        self.are_joint = False
        self._waiting: list[Loop] = []
        self._is_doubtful = False  # Whether the current loop may be a peek, but nothing more.
        self._peeks = 0  # In a row.
        self._batches_before = -2  # How many had been handed out when the last loop began.

    def to_continue(self) -> Loop | None:
        """The loop that `next(loader)` goes on with."""
        loop = self.current
        if loop is not None and not loop.is_held:
            if loop.taken == 1 and not self._position.is_endless:
                return None
            loop.is_held = True
        return loop

    def length(self) -> int:
        """Of the loop under way; or if that was left for good, of the next."""
        loop, position = self.current, self._position
        is_left = loop is not None and not loop.is_held and loop.taken > 1
        return position.length(is_left and not (position.is_endless or position.is_restored))

    def begin(self) -> Loop:
        position, last = self._position, self.current
        if position.is_endless:
            return self._begin_endless()
        self._count_peeks()
        if last and last.is_held:
            last.left_at, last.had_all = position.spot(), last.taken > 0 and position.is_at_end()
        self._is_doubtful &= not (position.is_settled or position.is_restored)
        peeked_at = last.start if last and last.taken == 1 else None
        if position.is_restored or (peeked_at and position.go_back(peeked_at)):
            position.begin_loop()
        else:
            position.begin_loop(self._epoch_after(last))
        self._waiting = [loop for loop in (*self._waiting, last) if loop and loop.is_held]
        self.current = Loop()
        return self.current

    def next_in(self, loop: Loop) -> Batch:
        """The next batch of a loop that `begin` has started."""
        if loop is not self.current:
            self._return_to(loop)
        if loop.taken < 2:
            self._note_early_batch(loop)
        try:
            batch = self.supply.next()
        except StopIteration:
            self._end(loop)
            raise
        loop.taken += 1
        return batch

    def drop(self, loop: Loop) -> None:
        """The loop's iterator is gone. After a peek, the loop around it has the position again."""
        loop.is_held = False
        if loop is self.current and loop.taken <= 1 and self._position.lock.acquire(blocking=False):
            try:
                if outer := [each for each in self._waiting if each.is_held]:
                    self._return_to(outer[-1])
            finally:
                self._position.lock.release()

    def to_pickle(self) -> dict[str, Any] | None:
        if (loop := self.current) is None:
            return None
        position, spot = self._position, loop.start if loop.taken == 1 else None
        start = position.save_at(spot) if spot and spot.jumps == position.jumps else None
        return dict(taken=loop.taken, is_held=loop.is_held, start=start)

    def unpickle(self, taken: int, is_held: bool, start: dict[str, Any] | None) -> None:
        """The reverse of `to_pickle`. The position must have been restored."""
        position, self.current = self._position, Loop(taken, is_held)
        if start is not None:
            here = position.spot()
            position.load(start, keeps_choices=True)
            self.current.start = position.spot()
            position.go_back(here._replace(jumps=position.jumps))

    def _begin_endless(self) -> Loop:
        """All loops over an endless loader are one."""
        position, end = self._position, self._position.stream.num_batches
        if end is not None and position.step >= end and not position.is_restored:
            raise ConfigError(
                f"this loop would get no batches, as the loader has given all its num_batches="
                f"{end:,}. Call seek(0) first to read the same batches again, as for validation."
            )
        position.begin_loop()
        self.current = self.current or Loop()
        return self.current

    def _epoch_after(self, last: Loop | None) -> int:
        """The epoch of a loop that follows `last`, which was no peek and didn't run out."""
        position, stream = self._position, self._position.stream
        is_broken_off = last is not None and last.taken > 1 and position.step > 0
        if not is_broken_off or position.is_settled or stream.num_batches is not None:
            return position.epoch
        if position.is_at_end() or self.are_joint:
            return position.epoch + 1
        if not stream.order.shuffle:
            return position.epoch
        if position.ranks()[1] == 1:
            return position.epoch + 1
        if last and not last.is_held:
            raise self._which_epoch()
        self._is_doubtful = True  # `last` may still be under way, around a peek.
        return position.epoch

    def _which_epoch(self) -> ConfigError:
        epoch = self._position.epoch
        return ConfigError(
            f"the last loop broke off within epoch {epoch}, and this rank can't know whether the "
            f"others did too. Before each loop, call set_epoch on every rank: with {epoch + 1} for "
            f"a new order, or with {epoch} for the same batches again."
        )

    def _note_early_batch(self, loop: Loop) -> None:
        position = self._position
        if loop.taken == 0:
            loop.start = position.spot()
        elif self._is_doubtful and not (position.is_settled or position.is_restored):
            raise self._which_epoch()
        else:
            self._waiting, self._is_doubtful = [], False

    def _return_to(self, loop: Loop) -> None:
        if loop.has_ended:
            raise StopIteration
        if loop not in self._waiting or loop.left_at is None:
            if loop.had_all:
                raise StopIteration
            raise ConfigError(
                "this loop can't go on, as another over the same loader has moved it since. For a "
                "loop within a loop, make a second Loader, or use batch_at(step)."
            )
        self._position.go_back(loop.left_at)
        del self._waiting[self._waiting.index(loop) :]
        self.current, self._is_doubtful = loop, False

    def _end(self, loop: Loop) -> None:
        position = self._position
        if position.step == 0:
            raise position.stream.no_batches(position.batch_size * position.ranks()[1]) from None
        position.end_loop()
        self.current, self._waiting, loop.has_ended = None, [], True
        self._batches_before = -2

    def _count_peeks(self) -> None:
        position, batches = self._position, self.supply.batches
        is_chosen = position.is_settled or position.is_restored
        self._peeks = (
            self._peeks + 1 if batches == self._batches_before + 1 and not is_chosen else 0
        )
        self._batches_before = batches
        if self._peeks == 2 and position.stream.order.shuffle and not position.stream.num_batches:
            warn(
                "several iterators in a row have each taken just one batch, as "
                "next(iter(loader)) does, so all got the same one. For the next batch, call "
                "next(loader)."
            )
