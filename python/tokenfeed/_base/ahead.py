"""Works on the next few items before they are wanted, in order and in bounded memory."""

import collections
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_ahead(
    submit: Callable[[_Item], Future[_Result]], items: Iterable[_Item], depth: int
) -> Iterator[tuple[_Item, _Result]]:
    """Yields each item with its result, in order, while up to `depth` items are being worked on.

    Executor.map would read all the items at once. Here they are read as needed, on the caller's
    thread. If reading an item raises, the results of the earlier items are still yielded first.
    """
    pending: collections.deque[tuple[_Item, Future[_Result]]] = collections.deque()
    source, failure = iter(items), None
    while True:
        try:
            while failure is None and len(pending) < depth:
                pending.append((item := next(source), submit(item)))
        except Exception as error:
            failure = error
        if not pending:
            break
        item, future = pending.popleft()
        yield item, future.result()
    if failure is not None and not isinstance(failure, StopIteration):
        raise failure


def chain_ahead(
    streams: Iterable[Iterable[_Item]], width: Callable[[int], int], depth: int, most_depth: int = 0
) -> Iterator[_Item]:
    """Like itertools.chain, but the streams are read at the same time, each by a thread.

    While stream i is in use, `width(i)` of them are open, and each holds up to `depth` items.
    Whenever the caller has to wait, the later ones may hold one more, up to `most_depth`.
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
                if depth < most_depth and opened[0].items.empty():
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


class _Reading(Generic[_Item]):
    """A thread that puts a stream's items in `items`, and then the exception that ended it."""

    def __init__(self, stream: Iterable[_Item], depth: int) -> None:
        self.items: queue.SimpleQueue[_Item | BaseException] = queue.SimpleQueue()
        self.room, self.is_wanted = threading.Semaphore(depth), True
        threading.Thread(target=self._read, args=(iter(stream),), daemon=True).start()

    def _read(self, stream: Iterator[_Item]) -> None:
        try:
            while self.room.acquire() and self.is_wanted:
                self.items.put(next(stream))
        except BaseException as error:
            self.items.put(error)
