"""`tokenfeed prepare`: from raw data to a dataset."""

from typing import Annotated

import typer

from tokenfeed._cli import options
from tokenfeed._formats.trees import find_data
from tokenfeed._storage.storage import LOCAL
from tokenfeed._tools.prepare import reporting
from tokenfeed._tools.prepare.inputs import FORMATS
from tokenfeed._tools.prepare.options import ALLOWANCES, Options
from tokenfeed._tools.prepare.tasks import Task
from tokenfeed._write.series import DEFAULT_SHARD_TOKENS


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
    whole_chats: Annotated[
        bool, typer.Option("--whole-chats", help="Never make several documents of one chat.")
    ] = False,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A column, or a key of messages, to leave out.")
    ] = None,
    allow: Annotated[
        list[str] | None, typer.Option(help=f"What an error asks about: {', '.join(ALLOWANCES)}.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="A Jinja file, in place of the tokenizer's template.")
    ] = None,
    eos_token: Annotated[
        str | None, typer.Option(help="The token that ends plain documents.")
    ] = None,
    split_special: Annotated[
        bool | None,
        typer.Option(
            "--split-special/--no-split-special",
            help="Whether a special token that the data spells is text. Default: yes, unless the "
            "record is rendered already.",
        ),
    ] = None,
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
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress or summary.")] = False,
) -> None:
    """Tokenise text, chats, preference pairs or proteins. Run it again to continue after a kill."""
    chosen = Options.among(locals())
    reporting.run(find_data(LOCAL, "INPUTS", inputs), out, chosen, Task.from_environment())
