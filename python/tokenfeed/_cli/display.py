"""Prints for the commands. Text may come from anyone's data, so it is never taken as markup.

Control codes in it are escaped too.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.text import Text

from tokenfeed._formats.manifest import Manifest


def escaped(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_facts(facts: Mapping[str, str]) -> None:
    width = max(map(len, facts)) + 2
    console = Console(soft_wrap=True)
    for label, value in facts.items():
        console.print(Text.assemble((label.ljust(width), "bold"), escaped(value)))


def complain(label: str, text: str) -> None:
    Console(stderr=True, soft_wrap=True).print(
        Text.assemble((f"{label}: ", "bold red"), escaped(text))
    )


@contextlib.contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Shows a bar, and gives a function to call with how much of `total` is done."""
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.update(task, completed=done)
        bar.update(task, total=1, completed=1)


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
    return facts
