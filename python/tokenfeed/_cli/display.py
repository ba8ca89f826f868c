"""Prints text that may come from anyone's data, so never as markup or control codes."""

from collections.abc import Mapping

from rich import progress
from rich.console import Console
from rich.text import Text

from tokenfeed._manifest import Manifest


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


def progress_bar() -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
    )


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
