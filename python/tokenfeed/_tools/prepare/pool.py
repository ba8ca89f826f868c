"""Runs a function over items in worker processes, in order and in bounded memory."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

from tokenfeed._base import TokenfeedError
from tokenfeed._base.ahead import map_ahead
from tokenfeed._tools.prepare.channel import Channel, Notice, slots_for

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_AHEAD = 4  # Items under way for each worker, so that one slow item doesn't leave the others idle.


class DiedError(Exception):
    """One of the processes has died."""


class _Failure(NamedTuple):
    """Comes in the place of a result."""

    error: Exception
    trace: str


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
    """`read` gives the items, and the workers run `work` on each.

    With `reads_apart`, `read` runs in a process of its own, the reader, and no item passes through
    the caller's. All are forked at once, and so inherit both functions and the tokenizer.
    """

    def __init__(
        self,
        read: Callable[..., Iterator[_Item]],
        work: Callable[[_Item], _Result],
        workers: int,
        *,
        reads_apart: bool,
    ) -> None:
        self._read, self._work, self._reads_apart = read, work, reads_apart
        self._depth, self._early = most_under_way(workers), dict[int, Notice]()
        self._events, self._stack = select.poll(), contextlib.ExitStack()
        self._sender = self._stack.enter_context(ThreadPoolExecutor(1))
        try:
            slots = [self._stack.enter_context(slot) for slot in slots_for(self._depth)]
            self._items, self._results = (self._closed_later(Channel(slots)) for _ in range(2))
            # The reader is told its arguments, and then of each slot that is free again.
            self._told, self._telling = map(self._closed_later, multiprocessing.Pipe(duplex=False))
            self._events.register(self._results.exit, select.POLLIN)
            for target in [self._be_a_worker] * workers + [self._be_the_reader] * reads_apart:
                self._fork(target)
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError):
                raise
            raise TokenfeedError(
                f"the workers can't be started ({error}). Pass fewer --workers, or raise the "
                "limits on memory, open files and processes (ulimit -a)."
            ) from None

    def results(self, *arguments: Any) -> Iterator[_Result]:
        """The results for `read(*arguments)`. An error comes after the results that precede it."""
        if not self._reads_apart:
            yield from self._results_read_here(self._read(*arguments))
            return
        self._telling.send(arguments)
        for number in itertools.count():
            if (result := self._result(number)) is None:
                return
            self._telling.send_bytes(b"")
            yield result
            del result  # It may be large, and the next may take long.

    def close(self) -> None:
        """Doesn't wait for a busy process, as none has anything to save."""
        self._stack.close()
        for descriptor in (d for notice in self._early.values() for d in notice.descriptors):
            os.close(descriptor)

    def _closed_later(self, opened: Any) -> Any:
        self._stack.callback(opened.close)
        return opened

    def _fork(self, target: Callable[[], None]) -> None:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=_run_forked, args=(target, os.getpid()))
        process.start()
        for step in (process.close, process.join, process.kill):  # They run from last to first.
            self._stack.callback(step)
        self._events.register(process.sentinel, select.POLLIN)

    def _results_read_here(self, items: Iterator[_Item]) -> Iterator[_Result]:
        def start(numbered: tuple[int, _Item]) -> Future[Any]:
            # Sending a large item waits for a worker, and the workers may be waiting for us.
            return self._sender.submit(self._items.send, *numbered)

        for (number, _), _ in map_ahead(start, enumerate(items), self._depth):
            yield self._result(number)

    def _result(self, number: int) -> Any:
        while number not in self._early:
            if any(each != self._results.exit.fileno() for each, _ in self._events.poll()):
                raise DiedError
            notice = self._results.wait()
            self._early[notice.number] = notice
        try:
            result = self._results.item(self._early.pop(number))
        except (EOFError, pickle.UnpicklingError):
            raise DiedError from None
        if isinstance(result, _Failure):
            is_ours = isinstance(result.error, TokenfeedError)
            raise result.error from None if is_ours else RuntimeError(result.trace)
        return result

    def _be_the_reader(self) -> None:
        items = self._read(*self._told.recv())
        for number in itertools.count():
            if number >= self._depth:
                self._told.recv_bytes()
            if (item := _attempt(next, items, None)) is None or isinstance(item, _Failure):
                self._results.send(number, item)
                threading.Event().wait()  # Ending would look like dying.
            self._items.send(number, item)
            del item

    def _be_a_worker(self) -> None:
        while True:
            notice = self._items.wait()
            self._results.send(notice.number, _attempt(self._work_on, notice))

    def _work_on(self, notice: Notice) -> _Result:
        return self._work(self._items.item(notice))


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return _Failure(error, traceback.format_exc())


def _run_forked(target: Callable[[], None], parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # Otherwise each full collection would go through all that has been imported.

    def follow_parent() -> None:
        """Ends this process if the main one is killed, which would leave it waiting for ever."""
        # Joining the parent would wait for the later workers too, as they inherit its pipe.
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    with contextlib.suppress(ConnectionError):  # Another has died, which the main process reports.
        target()
