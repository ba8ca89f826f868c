"""Runs a function over items in worker processes, in order and in bounded memory."""

import collections
import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

from tokenfeed._base import TokenfeedError
from tokenfeed._base.ahead import map_ahead

_Item = TypeVar("_Item")

_AHEAD = 4  # Items queued for each worker, so that one slow item doesn't leave the others idle.
_function: Callable[[Any], Any]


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


def _start_worker(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        """Ends this worker if the main process is killed, which would leave it waiting for ever."""
        # Joining the parent would wait for the later workers too, as they inherit its pipe.
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _call(item: Any) -> Any:
    return _function(item)


class Pool(ProcessPoolExecutor):
    """Worker processes that run `function`.

    They are forked at once, and so inherit `function` and the tokenizer in it.
    """

    def __init__(self, function: Callable[[Any], Any], workers: int) -> None:
        context = multiprocessing.get_context("fork")
        self._depth = _AHEAD * workers
        # The items that `results` has taken, and that its caller has not finished with.
        self.under_way: collections.deque[Any] = collections.deque()
        try:
            super().__init__(workers, context, _start_worker, (function, os.getpid()))
            self.submit(int)  # A dummy task, as an executor forks only when it gets its first.
        except (OSError, RuntimeError) as error:
            self._kill_workers()
            raise TokenfeedError(
                f"the workers can't be started ({error}). They need small files in /dev/shm, so "
                "check that, and the limits on the size of files, memory and processes (ulimit -a)."
            ) from None

    def results(
        self, items: Iterable[_Item], argument: Callable[[_Item], Any]
    ) -> Iterator[tuple[_Item, Any]]:
        """Each item in turn, with `function(argument(item))`. Only the argument is pickled."""

        def start(item: _Item) -> Future[Any]:
            self.under_way.append(item)
            return self.submit(_call, argument(item))

        for result in map_ahead(start, items, self._depth):
            yield result
            self.under_way.popleft()

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            # After Ctrl-C or an error, don't wait for a busy worker. One that is killed may leave
            # half of a result in the pipe, and the wait for the rest ends only if we close our end.
            self._kill_workers()
            self._result_queue._writer.close()  # type: ignore[attr-defined]
        self.shutdown(cancel_futures=True)

    def _kill_workers(self) -> None:
        for process in list(getattr(self, "_processes", {}).values()):
            process.kill()
