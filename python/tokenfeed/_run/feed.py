"""Keeps a run of batches going, and starts a new one after a jump, an error or a fork."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from tokenfeed._base.forks import Locked

_Item = TypeVar("_Item", covariant=True)


class Items(Protocol[_Item]):
    """A Run, or a generator that wraps one."""

    def __next__(self) -> _Item: ...
    def close(self) -> None: ...


class Feed(Locked, Generic[_Item]):
    """Holds the current run of batches, and replaces it whenever it can't give the one asked for.

    A run only goes forwards, and is of no use after an error or in a forked child. The caller need
    not track any of that: it says which batch it wants, and how to start a run at that batch.
    """

    def _renew(self) -> None:
        super()._renew()
        self._run: Items[_Item] | None = None
        self._upcoming: tuple[int, Any] | None = None

    def next(self, number: int, start: Callable[[int], Items[_Item]], series: Any = None) -> _Item:
        """Returns batch `number`, or raises StopIteration. `start(number)` starts a run there.

        A caller that reads several series of batches, such as one for each file, says which with
        `series`. A change of series starts a new run.

        `start` is not stored, as it usually refers to the feed's owner. With such a reference
        cycle, the threads would outlive the owner until Python's garbage collector next ran.
        """
        try:
            if (number, series) != self._upcoming:
                self.stop()
            while True:
                if (run := self._run) is None:
                    run = self._run = start(number)
                item = next(run, None)
                # Another thread or a signal handler may have stopped the run while we waited.
                if run is self._run:
                    break
            if item is None:
                raise StopIteration
        except BaseException:
            self.stop()
            raise
        self._upcoming = number + 1, series
        return item

    def stop(self) -> None:
        """Ends the threads, and drops the batches that they made ahead. Any thread may call it."""
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Feed, ()  # A copy starts its own run when it is first asked.
