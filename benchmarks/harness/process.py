"""Runs a trial in a process of its own, and reads from /proc what processes use."""

import contextlib
import ctypes
import itertools
import logging
import multiprocessing
import os
import re
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

_Answer = TypeVar("_Answer")


class TrialError(Exception):
    """A child ended without an answer."""


def silence_libraries() -> None:
    os.environ.update(
        DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", LITDATA_DISABLE_VERSION_CHECK="1"
    )
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def _answer(trial: Callable[[], object], writer: Connection, fresh: bool) -> None:
    os.setpgid(0, 0)
    # A new interpreter would spawn its DataLoader's workers, and each would import torch again.
    multiprocessing.set_start_method("fork", force=True)
    silence_libraries()
    try:
        writer.send(trial())
    except Exception:
        traceback.print_exc()
    finally:
        if not fresh:
            os.killpg(0, signal.SIGKILL)


def isolated(trial: Callable[[], _Answer], *, fresh: bool = False) -> _Answer:
    """Runs it in a fork, and then ends whatever that started.

    With `fresh` it runs in a new interpreter, which shares no memory with this one, and which ends
    as any program does. The trial is then pickled.
    """
    context = multiprocessing.get_context("spawn") if fresh else multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(trial, writer, fresh))
    child.start()
    writer.close()
    try:
        answer: _Answer = reader.recv()
        return answer
    except EOFError:
        raise TrialError from None
    except KeyboardInterrupt:
        assert child.pid
        os.kill(child.pid, signal.SIGINT)  # The terminal's signal doesn't reach another group.
        raise
    finally:
        child.join()


def children(pid: int | str = "self") -> list[str]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += listing.read_text().split()
    return found


def descendants(pid: int | str = "self") -> list[str]:
    return [each for child in children(pid) for each in (child, *descendants(child))]


def counter(file: str, field: str, pids: list[str] | None = None) -> int:
    """A field of /proc/PID/`file`, summed over `pids`. By default it is this process's."""
    total = 0
    for pid in ["self"] if pids is None else pids:
        with contextlib.suppress(OSError):
            found = re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M)
            total += int(found[1]) if found else 0
    return total


def megabytes(field: str, pids: list[str] | None = None, file: str = "status") -> float:
    return counter(file, field, pids) * 1024 / 1e6


def kept_and_peak(make: Callable[[], object]) -> tuple[float, float]:
    """The anonymous megabytes that it adds to a fork: while its result lives, and at most.

    The kernel's peak counts the pages of mapped files too, so it is right only if `make` maps none.
    """

    def held() -> float:
        ctypes.CDLL(None).malloc_trim(0)  # Or else freed memory counts, and its reuse doesn't.
        return megabytes("RssAnon")

    def trial() -> tuple[float, float]:
        before = held()
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        _result = make()
        libraries = megabytes("RssFile")
        return held() - before, megabytes("VmHWM") - libraries - before

    return isolated(trial)


def peaks_by_part(
    batches: Iterable[object], count: int, field: str, *, parts: int, every: int
) -> list[float]:
    """Takes `count` batches. For each equal part of them, it gives the most megabytes held."""
    peaks = [0.0] * parts
    for step, _batch in enumerate(itertools.islice(batches, count)):
        if step % every == 0:
            part = parts * step // count
            peaks[part] = max(peaks[part], megabytes(field))
    return peaks


@contextlib.contextmanager
def watching_peaks(
    gauges: dict[str, Callable[[], float]], seconds: float
) -> Iterator[dict[str, float]]:
    """The highest reading of each gauge, which a thread takes every so many seconds."""

    def watch() -> None:
        while not done.wait(seconds):
            for name, gauge in gauges.items():
                peaks[name] = max(peaks[name], gauge())

    peaks, done = dict.fromkeys(gauges, 0.0), threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def cpu_seconds_of(pid: str) -> float:
    """Of its threads. It is 0 once the process is gone."""
    with contextlib.suppress(OSError):
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return 0


def cpu_seconds() -> float:
    """Of this process's threads, and of its workers."""
    return time.process_time() + sum(map(cpu_seconds_of, children()))
