"""Runs a function over items in worker processes, in order and in bounded memory."""

import collections
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Generic, TypeVar

from tokenfeed._errors import TokenfeedError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Tag = TypeVar("_Tag")

_AHEAD = 4  # Items for each worker, so that one slow item doesn't leave the others idle.
_function: Callable[[Any], Any]


def _start_worker(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _call(item: Any) -> Any:
    return _function(item)


class Pool(Generic[_Item, _Result]):
    """The workers are forked at once, so they needn't load the tokenizer again."""

    def __init__(self, function: Callable[[_Item], _Result], workers: int) -> None:
        self._workers = workers
        self._executor = ProcessPoolExecutor(
            workers, multiprocessing.get_context("fork"), _start_worker, (function, os.getpid())
        )
        self._executor.submit(int)

    def map(self, tagged: Iterable[tuple[_Tag, _Item]]) -> Iterator[tuple[_Tag, _Result]]:
        """An error in `tagged` is raised after the results of the items before it."""
        pending: collections.deque[tuple[_Tag, Future[_Result]]] = collections.deque()
        items, failure = iter(tagged), None
        try:
            while True:
                while failure is None and len(pending) < _AHEAD * self._workers:
                    try:
                        tag, item = next(items)
                    except (StopIteration, TokenfeedError) as error:
                        failure = error
                    else:
                        pending.append((tag, self._executor.submit(_call, item)))
                if not pending:
                    break
                tag, future = pending.popleft()
                yield tag, future.result()
        except BrokenProcessPool:
            raise TokenfeedError(
                "a worker process died, perhaps for lack of memory. Run the same command again, "
                "with fewer --workers; it continues from the last finished shard."
            ) from None
        if isinstance(failure, TokenfeedError):
            raise failure

    def __enter__(self) -> "Pool[_Item, _Result]":
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)
