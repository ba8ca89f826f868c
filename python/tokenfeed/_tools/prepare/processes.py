"""The processes that a job forks. None has anything to save, so they are simply killed."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tokenfeed._base import TokenfeedError
from tokenfeed._write.checksums import Checksums

_WAIT_MS = 100


class DiedError(Exception):
    """One of the processes has died."""


class Failure(NamedTuple):
    """An error in another process, which comes in the place of a result."""

    error: Exception
    trace: str


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return Failure(error, traceback.format_exc())


def unless_failed(result: Any) -> Any:
    if isinstance(result, Failure):
        is_ours = isinstance(result.error, TokenfeedError)
        raise result.error from None if is_ours else RuntimeError(result.trace)
    return result


class Processes(contextlib.ExitStack):
    """Within this, processes can be forked. They inherit all that exists, such as a tokenizer."""

    def __init__(self) -> None:
        super().__init__()
        self._events = select.poll()

    def fork(self, target: Callable[[], None]) -> None:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=_run, args=(target, os.getpid()))
        process.start()
        self.callback(_end, process)
        self._events.register(process.sentinel, select.POLLIN)

    def pipe(self) -> tuple[Connection, Connection]:
        """Its end for reading, and that for writing."""
        reading, writing = multiprocessing.Pipe(duplex=False)
        return self.enter_context(reading), self.enter_context(writing)

    def wait_for(self, descriptor: int) -> None:
        """Returns once it can be read. Raises if any of the processes has died."""
        self._events.register(descriptor, select.POLLIN)
        # A Ctrl-C that comes just before the wait, or to another thread, is raised only after it.
        while not (events := self._events.poll(_WAIT_MS)):
            pass
        self._events.unregister(descriptor)
        if any(each != descriptor for each, _ in events):
            raise DiedError


@contextlib.contextmanager
def starting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TokenfeedError(
            f"the workers can't be started ({error}). Pass fewer --workers, or raise the limits on "
            "memory, open files and processes (ulimit -a)."
        ) from None


class ChecksumsApart(Checksums):
    """Takes the checksums in another process, as they would be a third of the main one's work."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        (self._asked, self._asking), (self._answers, self._answering) = (
            processes.pipe(),
            processes.pipe(),
        )
        processes.fork(self._serve)

    def follow(self, path: str) -> None:
        self._asking.send((path, False))

    def sha256_of(self, path: str) -> str:
        self._asking.send((path, True))
        self._processes.wait_for(self._answers.fileno())
        return str(unless_failed(self._answers.recv()))

    def _serve(self) -> None:
        checksums = Checksums()
        while True:
            path, is_complete = self._asked.recv()
            if is_complete:
                self._answering.send(attempt(checksums.sha256_of, path))
            else:
                attempt(checksums.follow, path)  # An error comes again at the file's end.


def reuse_freed_memory() -> None:
    """Has malloc keep large blocks, for any thread. Getting fresh pages slows the reader down."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # As glibc numbers them.
    for setting, value in ((trim_threshold, 1 << 26), (mmap_threshold, 1 << 25), (arena_max, 1)):
        ctypes.CDLL(None).mallopt(setting, value)


def _end(process: Any) -> None:
    process.kill()
    process.join()
    with contextlib.suppress(ValueError):  # A program that ignores SIGCHLD never learns of its end.
        process.close()


def _run(target: Callable[[], None], parent: int) -> None:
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
