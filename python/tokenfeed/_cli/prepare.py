"""`tokenfeed prepare`: from raw data to a dataset."""

import itertools
import os
import time
from typing import Annotated

import typer

from tokenfeed import _arguments as check
from tokenfeed._cli import display, options
from tokenfeed._errors import ConfigError, ShardError
from tokenfeed._manifest import OWN_FILE
from tokenfeed._paths import absolute, as_path, find_files
from tokenfeed._prepare import inputs as reading
from tokenfeed._prepare.job import Job, Settings
from tokenfeed._prepare.records import Keys
from tokenfeed._prepare.tasks import Task, default_workers
from tokenfeed._write.series import DEFAULT_SHARD_TOKENS, checked_shard_tokens

_SKIPS_SHOWN = 10


def prepare(
    inputs: Annotated[
        list[str],
        typer.Argument(help="JSON Lines, JSON, text, CSV, Parquet or FASTA files; folders; globs."),
    ],
    out: options.Out,
    tokenizer: Annotated[str, typer.Option(help="A Hugging Face name or folder, bytes or esm2.")],
    text_key: Annotated[str | None, typer.Option(help="The column of plain text.")] = None,
    prompt_key: Annotated[str | None, typer.Option(help="The column of prompts.")] = None,
    completion_key: Annotated[str | None, typer.Option(help="The column of completions.")] = None,
    text_unit: Annotated[
        str, typer.Option(help="A document in a plain text file: line, paragraph or file.")
    ] = "line",
    input_format: Annotated[
        str | None,
        typer.Option("--from", help=f"{', '.join(reading.FORMATS)}. Default: by content."),
    ] = None,
    format: options.OutFormat = "megatron",
    shard_tokens: options.ShardTokens = DEFAULT_SHARD_TOKENS,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Skip and count bad records.")
    ] = False,
    workers: Annotated[int | None, typer.Option(help="Processes. Default: all cores.")] = None,
) -> None:
    """Tokenise text, chats, preference pairs or proteins. Run it again to continue after a kill."""
    if text_key and (prompt_key or completion_key):
        raise ConfigError("give either --text-key, or --prompt-key and --completion-key.")
    check.choice("--text-unit", text_unit, reading.TEXT_UNITS)
    if input_format is not None:
        check.choice("--from", input_format, dict.fromkeys(reading.FORMATS))
    checked_shard_tokens(shard_tokens, format, "uint16")
    task = Task.from_environment()
    folder = absolute(as_path("--out", out))
    job = Job(
        Settings(
            _inputs_outside(folder, inputs),
            folder,
            tokenizer,
            reading.Reading(Keys(text_key, prompt_key, completion_key), input_format, text_unit),
            format,
            shard_tokens,
            skip_bad,
            check.optional_integer("--workers", workers, 1, 4096) or default_workers(),
            task,
        )
    )
    skips = itertools.count()

    def on_skip(fault: str) -> None:
        if next(skips) < _SKIPS_SHOWN:
            display.complain("Skipped", fault)

    started = time.perf_counter()
    with job.workers() as pool, display.progress_bar() as bar:
        bar_task = bar.add_task("Tokenising", total=job.total_bytes or 1)
        manifest = job.run(pool, lambda done: bar.update(bar_task, completed=done), on_skip)
        bar.update(bar_task, completed=job.total_bytes or 1)
    seconds = time.perf_counter() - started

    if manifest is None:
        facts = {"task": f"{task.number} of {task.total} is done; the last to end finishes {out}"}
    else:
        facts = display.dataset_facts(out, manifest)
        counts = manifest.prepare or {}
        facts["skipped"] = f"{counts['skipped']:,} bad records, {counts['empty']:,} empty ones"
    if job.formats:
        facts["read"] = ", ".join(f"{n:,} file(s) as {kind}" for kind, n in job.formats.items())
    if job.reused_shards:
        facts["reused"] = f"{job.reused_shards:,} shards, from an earlier run"
    facts["time"] = f"{seconds:,.2f} s, {job.new_tokens / seconds:,.0f} tokens/s"
    display.print_facts(facts)


def _inputs_outside(folder: str, inputs: list[str]) -> list[str]:
    """The output may lie among the inputs, and must not become one when the command is repeated."""
    real = os.path.realpath(folder)
    paths = [
        path
        for path in find_files("INPUTS", inputs)
        if not OWN_FILE.fullmatch(os.path.basename(path))
        or os.path.realpath(os.path.dirname(path)) != real
    ]
    if not paths:
        raise ShardError(f"{inputs[0]}: this is the dataset itself. Name the raw data.")
    return paths
