"""`tokenfeed prepare` as a contender."""

import contextlib
import importlib
import io
import os
import re
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness.process import descendants
from benchmarks.harness.result import RATE, TIME, Figures
from benchmarks.prepare.running import EOS_TOKEN

SHARE = "Main process, % of CPU"


def _cpu_seconds() -> tuple[float, float]:
    """Of this process, and of all that it has started, whether or not they have ended."""
    ticks = 0
    for pid in descendants():
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:15]))
    ended = os.times().children_user + os.times().children_system
    return time.process_time(), ended + ticks / os.sysconf("SC_CLK_TCK")


def prepare(tokenizer: str, out: str, *arguments: str) -> Figures:
    """The command, in this process. Tokenising starts when its progress bar does."""
    display, starts = importlib.import_module("tokenfeed._display"), []
    progress = display.progress

    def noting(*arguments: Any, **keywords: Any) -> Any:
        starts.append(_cpu_seconds())
        return progress(*arguments, **keywords)

    options = ["--out", out, "--tokenizer", tokenizer, "--eos-token", EOS_TOKEN]
    sys.argv = ["tokenfeed", "prepare", *options, *arguments]
    with (
        mock.patch.object(display, "progress", noting),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            importlib.import_module("tokenfeed._cli").main()
        except SystemExit as end:
            if end.code:
                raise
    own, others = (now - then for now, then in zip(_cpu_seconds(), starts[0], strict=True))
    [(seconds, rate)] = re.findall(
        r"([\d.]+) s (\d+) tokens/s", printed.getvalue().replace(",", "")
    )
    return {RATE: int(rate) / 1e6, TIME: 1e3 * float(seconds), SHARE: 100 * own / (own + others)}
