"""`tokenfeed prepare`: from raw data to a dataset."""

import itertools
import time
from typing import Annotated

import typer

from tokenfeed._cli import display, options
from tokenfeed._tools.prepare.inputs import FORMATS, Reading
from tokenfeed._tools.prepare.job import Job
from tokenfeed._tools.prepare.records import Keys
from tokenfeed._write.series import DEFAULT_SHARD_TOKENS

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
        typer.Option("--from", help=f"{', '.join(FORMATS)}. Default: by content."),
    ] = None,
    format: options.OutFormat = "megatron",
    shard_tokens: options.ShardTokens = DEFAULT_SHARD_TOKENS,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Skip and count bad records.")
    ] = False,
    workers: Annotated[int | None, typer.Option(help="Processes. Default: all cores.")] = None,
) -> None:
    """Tokenise text, chats, preference pairs or proteins. Run it again to continue after a kill."""
    reading = Reading(Keys(text_key, prompt_key, completion_key), input_format, text_unit)
    job = Job(inputs, out, tokenizer, reading, format, shard_tokens, skip_bad, workers)
    skips = itertools.count()

    def on_skip(fault: str) -> None:
        if next(skips) < _SKIPS_SHOWN:
            display.complain("Skipped", fault)

    started = time.perf_counter()
    # The workers are forked first, because the progress bar starts a thread.
    with job.workers() as pool, display.progress("Tokenising", job.total_bytes or 1) as advance:
        manifest = job.run(pool, advance, on_skip)
    seconds = time.perf_counter() - started

    if manifest is None:
        number, total = job.task
        facts = {"task": f"{number} of {total} is done; the last to end finishes {out}"}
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
