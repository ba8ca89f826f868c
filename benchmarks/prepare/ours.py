"""`tokenfeed prepare` as a contender."""

import contextlib
import importlib
import io
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks.harness.process import cpu_seconds_of, descendants
from benchmarks.harness.result import RATE, TIME, Figures
from benchmarks.prepare.running import EOS_TOKEN

# Each of these two works alone, however many cores there are.
SHARE, READER_SHARE = "Main process, % of CPU", "Reader, % of CPU"


@contextlib.contextmanager
def _measuring_shares() -> Iterator[Figures]:
    """Fills in the shares of all processes' CPU time, for as long as the progress bar is shown."""
    display = importlib.import_module("tokenfeed._display")
    pool = importlib.import_module("tokenfeed._tools.prepare.pool").Pool
    progress, be_the_reader = display.progress, pool._be_the_reader
    shares, reader_pid = Figures(), multiprocessing.RawValue("i")

    def reading(self: Any) -> None:
        reader_pid.value = os.getpid()
        be_the_reader(self)

    @contextlib.contextmanager
    def tokenising(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        before = {pid: cpu_seconds_of(pid) for pid in descendants()}
        started = time.process_time()
        with progress(*arguments, **keywords) as advance:
            yield advance
        own = time.process_time() - started
        others = {pid: cpu_seconds_of(pid) - before.get(pid, 0) for pid in descendants()}
        percent = 100 / (own + sum(others.values()))
        shares.update({SHARE: percent * own, READER_SHARE: percent * others[str(reader_pid.value)]})

    with (
        mock.patch.object(display, "progress", tokenising),
        mock.patch.object(pool, "_be_the_reader", reading),
    ):
        yield shares


def prepare(tokenizer: str, out: str, *arguments: str) -> Figures:
    """Runs the command in this process, and takes the rate from its summary."""
    options = ["--out", out, "--tokenizer", tokenizer, "--eos-token", EOS_TOKEN]
    sys.argv = ["tokenfeed", "prepare", *options, *arguments]
    with _measuring_shares() as shares, contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            importlib.import_module("tokenfeed._cli").main()
        except SystemExit as end:
            if end.code:
                raise
    summary = printed.getvalue().replace(",", "")
    [(seconds, rate)] = re.findall(r"([\d.]+) s (\d+) tokens/s", summary)
    return {RATE: int(rate) / 1e6, TIME: 1e3 * float(seconds)} | shares
