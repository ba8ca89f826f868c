"""Prints for the commands, and for `prepare`.

Text may come from anyone's data, so it is never taken as markup, and its control codes are escaped.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from tokenfeed._formats.manifest import Manifest

_SECONDS_BETWEEN_LINES = 30
_STRAYS_SHOWN = 20


def escaped(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_facts(facts: Mapping[str, str], *, stderr: bool = False) -> None:
    width = max(map(len, facts)) + 2
    console = Console(stderr=stderr, soft_wrap=True)
    for label, value in facts.items():
        console.print(Text.assemble((label.ljust(width), "bold"), escaped(value)))


def complain(label: str, text: str) -> None:
    Console(stderr=True, soft_wrap=True).print(
        Text.assemble((f"{label}: ", "bold red"), escaped(text))
    )


@contextlib.contextmanager
def progress(
    description: str, total: int | None, *, is_shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with how much of `total` is done.

    A terminal shows a bar, and a log file gets a line now and then.
    """
    if not is_shown:
        yield lambda done: None
        return
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _logger(description, total)
        return
    columns = (*Progress.get_default_columns(), TextColumn("left, after"), TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=4) as bar:
        task = bar.add_task(description, total=total or None)
        yield lambda done: bar.update(task, completed=done)
        bar.update(task, total=1, completed=1)


def _logger(description: str, total: int | None) -> Callable[[int], None]:
    started = last = time.monotonic()
    first: tuple[float, int] | None = None  # A job that continues has much done at its first call.

    def advance(done: int) -> None:
        nonlocal last, first
        now = time.monotonic()
        first = first or (now, done)
        if now - last < _SECONDS_BETWEEN_LINES:
            return
        last, amount = now, f"{done / total:.1%}" if total else f"{done:,}"
        line = f"{description}: {amount} after {timedelta(seconds=round(now - started))}"
        if total and first[1] < done < total:
            left = (now - first[0]) * (total - done) / (done - first[1])
            line += f", about {timedelta(seconds=round(left))} left"
        print(line, file=sys.stderr, flush=True)

    return advance


def dataset_facts(folder: str, manifest: Manifest) -> dict[str, str]:
    suffixes = {suffix for shard in manifest.shards for suffix in shard.files}
    counts = manifest.counts
    facts = {
        "dataset": folder,
        "shards": f"{len(manifest.shards):,}, {manifest.format}",
        "tokens": f"{counts['num_tokens']:,}, {manifest.dtype}"
        + (", with loss weights" if suffixes & {".loss", ".weights"} else ""),
    }
    if manifest.has_documents:
        facts["pairs" if ".pairs" in suffixes else "documents"] = f"{counts['num_documents']:,}"
    if names := dict.fromkeys(name for shard in manifest.shards for name in shard.columns):
        facts["columns"] = ", ".join(names)
    return facts


def facts_of_strays(paths: list[str]) -> dict[str, str]:
    names = ", ".join(map(os.path.basename, paths[:_STRAYS_SHOWN]))
    more = f", and {len(paths) - _STRAYS_SHOWN:,} more" * (len(paths) > _STRAYS_SHOWN)
    return {"left out": f"{len(paths):,} file(s) that are no data: {names}{more}"} if paths else {}
