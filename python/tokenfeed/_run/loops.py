"""Decides where each loop over a loader begins, and which loop gets the batches.

A loop is one `for` statement, or a series of calls to `next(loader)`. A peek is a loop that has
taken just one batch, as `next(iter(loader))` has.
"""

from dataclasses import dataclass
from typing import Any

from tokenfeed._base import ConfigError, warn
from tokenfeed._position.tracker import Snapshot
from tokenfeed._run.run import Batch
from tokenfeed._run.supply import Supply


@dataclass(eq=False, slots=True)
class Loop:
    taken: int = 0
    is_held: bool = True  # False once its iterator is gone.
    has_ended: bool = False
    start: Snapshot | None = None  # Where it took its first batch.
    left_at: Snapshot | None = None  # Where it was when another loop began.
    had_all: bool = False  # Whether it had no batch left then.


class Loops:
    """The loop that began last has the loader's position.

    Nothing tells a peek from the start of a long loop. So the loops that were under way wait, and
    can go on from where they were, until the new one takes a second batch. Any thread may call the
    methods, with the tracker's lock held.
    """

    def __init__(self, supply: Supply) -> None:
        self.supply, self._tracker = supply, supply.tracker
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
            if loop.taken == 1 and not self._tracker.is_endless:
                return None
            loop.is_held = True
        return loop

    def length(self) -> int:
        """Of the loop under way; or if that was left for good, of the next."""
        loop, tracker = self.current, self._tracker
        is_left = loop is not None and not loop.is_held and loop.taken > 1
        return tracker.length(is_left and not (tracker.is_endless or tracker.is_restored))

    def begin(self) -> Loop:
        tracker, last = self._tracker, self.current
        if tracker.is_endless:
            return self._begin_endless()
        self._count_peeks()
        if last and last.is_held:
            last.left_at, last.had_all = tracker.snapshot(), last.taken > 0 and tracker.is_at_end()
        self._is_doubtful &= not (tracker.is_settled or tracker.is_restored)
        peeked_at = last.start if last and last.taken == 1 else None
        if tracker.is_restored or (peeked_at and tracker.go_back(peeked_at)):
            tracker.begin_loop()
        else:
            tracker.begin_loop(self._epoch_after(last))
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
        if loop is self.current and loop.taken <= 1 and self._tracker.lock.acquire(blocking=False):
            try:
                if outer := [each for each in self._waiting if each.is_held]:
                    self._return_to(outer[-1])
            finally:
                self._tracker.lock.release()

    def to_pickle(self) -> dict[str, Any] | None:
        if (loop := self.current) is None:
            return None
        tracker, peeked_at = self._tracker, loop.start if loop.taken == 1 else None
        start = (
            tracker.save_at(peeked_at) if peeked_at and peeked_at.jumps == tracker.jumps else None
        )
        return dict(taken=loop.taken, is_held=loop.is_held, start=start)

    def unpickle(self, taken: int, is_held: bool, start: dict[str, Any] | None) -> None:
        """The reverse of `to_pickle`. The position must have been restored."""
        tracker, self.current = self._tracker, Loop(taken, is_held)
        if start is not None:
            here = tracker.snapshot()
            tracker.load(start, keeps_choices=True)
            self.current.start = tracker.snapshot()
            tracker.go_back(here._replace(jumps=tracker.jumps))

    def _begin_endless(self) -> Loop:
        """All loops over an endless loader are one."""
        tracker, end = self._tracker, self._tracker.settings.num_batches
        if end is not None and tracker.step >= end and not tracker.is_restored:
            raise ConfigError(
                f"this loop would get no batches, as the loader has given all its num_batches="
                f"{end:,}. Call seek(0) first to read the same batches again, as for validation."
            )
        tracker.begin_loop()
        self.current = self.current or Loop()
        return self.current

    def _epoch_after(self, last: Loop | None) -> int:
        """The epoch of a loop that follows `last`, which was no peek and didn't run out."""
        tracker, settings = self._tracker, self._tracker.settings
        is_broken_off = last is not None and last.taken > 1 and tracker.step > 0
        if not is_broken_off or tracker.is_settled or settings.num_batches is not None:
            return tracker.epoch
        if tracker.is_at_end() or self.are_joint:
            return tracker.epoch + 1
        if not settings.shuffle:
            return tracker.epoch
        if tracker.ranks()[1] == 1:
            return tracker.epoch + 1
        if last and not last.is_held:
            raise self._which_epoch()
        self._is_doubtful = True  # `last` may still be under way, around a peek.
        return tracker.epoch

    def _which_epoch(self) -> ConfigError:
        epoch = self._tracker.epoch
        return ConfigError(
            f"the last loop broke off within epoch {epoch}, and this rank can't know whether the "
            f"others did too. Before each loop, call set_epoch on every rank: with {epoch + 1} for "
            f"a new order, or with {epoch} for the same batches again."
        )

    def _note_early_batch(self, loop: Loop) -> None:
        tracker = self._tracker
        if loop.taken == 0:
            loop.start = tracker.snapshot()
        elif self._is_doubtful and not (tracker.is_settled or tracker.is_restored):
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
        self._tracker.go_back(loop.left_at)
        del self._waiting[self._waiting.index(loop) :]
        self.current, self._is_doubtful = loop, False

    def _end(self, loop: Loop) -> None:
        tracker = self._tracker
        if tracker.step == 0:
            raise tracker.stream.no_batches(tracker.batch_size * tracker.ranks()[1]) from None
        tracker.end_loop()
        self.current, self._waiting, loop.has_ended = None, [], True
        self._batches_before = -2

    def _count_peeks(self) -> None:
        tracker, batches = self._tracker, self.supply.batches
        is_chosen = tracker.is_settled or tracker.is_restored
        self._peeks = (
            self._peeks + 1 if batches == self._batches_before + 1 and not is_chosen else 0
        )
        self._batches_before = batches
        if self._peeks == 2 and tracker.settings.shuffle and not tracker.settings.num_batches:
            warn(
                "several iterators in a row have each taken just one batch, as "
                "next(iter(loader)) does, so all got the same one. For the next batch, call "
                "next(loader)."
            )
