"""Runs a function over items in worker processes, in order and in bounded memory."""

import contextlib
import functools
import itertools
import os
import pickle
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from tokenfeed._base.ahead import map_ahead
from tokenfeed._tools.prepare.channel import Channel, Notice, slots_for
from tokenfeed._tools.prepare.processes import (
    DiedError,
    Failure,
    Processes,
    attempt,
    reuse_freed_memory,
    unless_failed,
)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_AHEAD = 3  # Items under way for each worker, so that one slow item doesn't leave the others idle.


@contextlib.contextmanager
def without_tokenizer_threads() -> Iterator[None]:
    """There is a worker process for each core, so the tokenizers need no threads of their own."""
    ours = {"TOKENIZERS_PARALLELISM": "false", "FASTOKENS_BPE_THREADS": "1"}
    theirs = {name: os.environ[name] for name in ours if name in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            os.environ.pop(name, None)
        os.environ.update(theirs)


def most_under_way(workers: int) -> int:
    return _AHEAD * workers


class Pool(Generic[_Item, _Result]):
    """`read` gives the items, and the workers run a function on each.

    After `fork_reader`, `read` runs in a process of its own, and no item passes through the
    caller's. An item and then its result use the same slot of shared memory.
    """

    def __init__(
        self, processes: Processes, read: Callable[..., Iterator[_Item]], workers: int
    ) -> None:
        self._processes, self._read, self._workers = processes, read, workers
        self._depth, self._has_reader = most_under_way(workers), False
        self._early: dict[int, Notice] = {}  # Of results that came before their turn.
        slots = slots_for(self._depth)
        self._items, self._results = Channel(slots, processes), Channel(slots, processes)
        # The reader is told its arguments, and then of each slot that is free again.
        self._told, self._telling = processes.pipe()

    def fork_reader(self, get_ready: Callable[[], Any]) -> None:
        """It calls `get_ready` at once, and `read` when results are asked for."""
        self._has_reader, self._get_ready = True, get_ready
        self._processes.fork(self._be_the_reader)

    def fork_workers(self, work: Callable[[_Item], _Result]) -> None:
        self._work = work
        for _ in range(self._workers):
            self._processes.fork(self._be_a_worker)

    def results(self, *arguments: Any) -> Iterator[_Result]:
        """The results for `read(*arguments)`. An error comes after the results that precede it.

        A result's arrays hold their values only until the next result is asked for.
        """
        if not self._has_reader:
            yield from self._results_read_here(self._read(*arguments))
            return
        self._telling.send(arguments)
        for number in itertools.count():
            if (result := self._result(number)) is None:
                return
            yield result
            self._telling.send_bytes(b"")
            del result  # It may be large, and the next may take long.

    def _results_read_here(self, items: Iterator[_Item]) -> Iterator[_Result]:
        unsent: queue.SimpleQueue[tuple[int, _Item] | None] = queue.SimpleQueue()

        def start(numbered: tuple[int, _Item]) -> Callable[[], _Result]:
            unsent.put(numbered)
            return functools.partial(self._result, numbered[0])

        # Sending a large item waits for a worker, and the workers may be waiting for us.
        threading.Thread(target=self._send_all, args=[iter(unsent.get, None)], daemon=True).start()
        self._processes.callback(unsent.put, None)
        return map_ahead(start, enumerate(items), self._depth)

    def _send_all(self, numbered: Iterator[tuple[int, _Item]]) -> None:
        with contextlib.suppress(OSError):  # The job has ended, and the channels are closed.
            for number, item in numbered:
                if isinstance(failure := attempt(self._items.send, number, item), Failure):
                    self._results.send(number, failure)

    def _result(self, number: int) -> Any:
        while number not in self._early:
            self._processes.wait_for(self._results.exit.fileno())
            notice = self._results.wait()
            self._early[notice.number] = notice
        try:
            result = self._results.item(self._early.pop(number))
        except (EOFError, pickle.UnpicklingError):
            raise DiedError from None
        return unless_failed(result)

    def _be_the_reader(self) -> None:
        reuse_freed_memory()
        attempt(self._get_ready)  # Any error comes again in `read`.
        items = self._read(*self._told.recv())
        for number in itertools.count():
            if number >= self._depth:
                self._told.recv_bytes()
            if (item := attempt(next, items, None)) is None or isinstance(item, Failure):
                self._results.send(number, item)
                threading.Event().wait()  # Ending would look like dying.
            self._items.send(number, item)
            del item

    def _be_a_worker(self) -> None:
        while True:
            notice = self._items.wait()
            self._results.send(notice.number, attempt(self._work_on, notice))

    def _work_on(self, notice: Notice) -> _Result:
        return self._work(self._items.item(notice))
