"""`tokenfeed prepare`: from raw data to a dataset."""

import itertools
import time
from typing import Annotated

import typer

from tokenfeed._cli import display, options
from tokenfeed._tools.prepare.inputs import FORMATS, files_in
from tokenfeed._tools.prepare.job import Job
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.tasks import Task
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
    messages_key: Annotated[str | None, typer.Option(help="The column of chats.")] = None,
    chosen_key: Annotated[str | None, typer.Option(help="The column of better replies.")] = None,
    rejected_key: Annotated[str | None, typer.Option(help="The column of worse replies.")] = None,
    id_key: Annotated[str | None, typer.Option(help="The column of ids to keep.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Take string prompts and answers for turns of a chat.")
    ] = False,
    chat_template: Annotated[
        str | None, typer.Option(help="A Jinja file, in place of the tokenizer's template.")
    ] = None,
    eos_token: Annotated[
        str | None, typer.Option(help="The token that ends plain documents.")
    ] = None,
    split_special: Annotated[
        bool, typer.Option("--split-special", help="Keep special tokens in the data as text.")
    ] = False,
    gaps: Annotated[str | None, typer.Option(help="For alignments: keep or remove.")] = None,
    text_unit: Annotated[
        str, typer.Option(help="A document in a plain text file: line, paragraph or file.")
    ] = "line",
    input_format: Annotated[
        str | None,
        typer.Option("--from", help=f"{', '.join(FORMATS)}. Default: by content."),
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Read only this many records.")] = None,
    format: options.OutFormat = "megatron",
    shard_tokens: options.ShardTokens = DEFAULT_SHARD_TOKENS,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Skip and count bad records.")
    ] = False,
    fast: Annotated[
        bool, typer.Option("--fast", help="Encode plain text with a faster engine.")
    ] = False,
    workers: Annotated[int | None, typer.Option(help="Processes. Default: all cores.")] = None,
) -> None:
    """Tokenise text, chats, preference pairs or proteins. Run it again to continue after a kill."""
    chosen = Options.among(locals())
    task = Task.from_environment()
    skips = itertools.count()

    def on_skip(fault: str) -> None:
        if next(skips) < _SKIPS_SHOWN:
            display.complain("Skipped", fault)

    # The job's workers are forked first, because the progress bar starts a thread.
    with Job(files_in(inputs, out, chosen.reading()), out, chosen, task) as job:
        started = time.perf_counter()
        with display.progress("Tokenising", job.total_bytes or 1) as advance:
            job.run(advance, on_skip)
        seconds = time.perf_counter() - started

    if job.manifest is None:
        facts = {"task": f"{task.number} of {task.total} is done; the last to end finishes {out}"}
    else:
        facts = display.dataset_facts(out, job.manifest)
    facts |= job.facts()
    facts["time"] = f"{seconds:,.2f} s, {job.new_tokens / seconds:,.0f} tokens/s"
    display.print_facts(facts)
