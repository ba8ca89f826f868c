"""Works on the next few items before they are wanted, in order and in bounded memory."""

import collections
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_ahead(
    start: Callable[[_Item], Callable[[], _Result]], items: Iterable[_Item], depth: int
) -> Iterator[_Result]:
    """Yields each item's result, in order, while up to `depth` items are being worked on.

    `start` sets an item going, and returns a function that waits for its result. Executor.map
    would read all the items at once. Here they are read as needed, on the caller's thread. If
    reading an item raises, the results of the earlier items are still yielded first.
    """
    pending: collections.deque[Callable[[], _Result]] = collections.deque()
    source, failure = iter(items), None
    while True:
        try:
            while failure is None and len(pending) < depth:
                pending.append(start(next(source)))
        except Exception as error:
            failure = error
        if not pending:
            break
        yield pending.popleft()()
    if failure is not None and not isinstance(failure, StopIteration):
        raise failure


def chain_ahead(
    streams: Iterable[Iterable[_Item]],
    width: Callable[[int], int],
    depth: int,
    wants_more: Callable[[int], bool] = lambda depth: False,
) -> Iterator[_Item]:
    """Like itertools.chain, but the streams are read at the same time, each by a thread.

    While stream i is in use, `width(i)` of them are open, and each holds up to `depth` items.
    Whenever the caller has to wait, the later ones may hold one more, if `wants_more(depth)`.
    """
    streams = iter(streams)
    opened: collections.deque[_Reading[_Item]] = collections.deque()
    try:
        for done in itertools.count():
            more = itertools.islice(streams, max(width(done) - len(opened), 0))
            opened.extend(_Reading(stream, depth) for stream in more)
            if not opened:
                return
            while True:
                if opened[0].items.empty():
                    opened[0].is_awaited.set()
                    if wants_more(depth):
                        depth += 1
                        for later in itertools.islice(opened, 1, None):
                            later.room.release()
                if isinstance(item := opened[0].items.get(), StopIteration):
                    break
                if isinstance(item, BaseException):
                    raise item
                opened[0].room.release()
                yield item
                del item  # It may be large, and the next may take long.
            opened.popleft()
    finally:
        for reading in opened:
            reading.is_wanted = False
            reading.room.release()
            reading.is_awaited.set()


def wait_until_needed() -> None:
    """Within a stream of `chain_ahead`, keeps a very large item from being made ahead of time."""
    if isinstance(thread := threading.current_thread(), _Reading):
        thread.is_awaited.wait()


class _Reading(threading.Thread, Generic[_Item]):
    """Puts a stream's items in `items`, and then the exception that ended it."""

    def __init__(self, stream: Iterable[_Item], depth: int) -> None:
        super().__init__(daemon=True)
        self.items: queue.SimpleQueue[_Item | BaseException] = queue.SimpleQueue()
        self.room, self.is_awaited = threading.Semaphore(depth), threading.Event()
        self.is_wanted, self._stream = True, iter(stream)
        self.start()

    def run(self) -> None:
        try:
            while self.room.acquire() and self.is_wanted:
                item = next(self._stream)
                self.is_awaited.clear()
                self.items.put(item)
                del item
        except BaseException as error:
            self.items.put(error)
