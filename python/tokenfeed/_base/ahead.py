"""Keeps an executor busy with the next few items, in order and in bounded memory."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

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
