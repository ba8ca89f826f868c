"""The options that several commands share."""

from dataclasses import fields
from typing import Annotated, Any

import typer

from tokenfeed._formats.opening import Options
from tokenfeed._formats.registry import PARSERS

Paths = Annotated[
    list[str], typer.Argument(help="Files, folders, globs or Megatron prefixes; or URLs of those.")
]
EosId = Annotated[int | None, typer.Option(help="The id that ends a document.")]
BosId = Annotated[int | None, typer.Option(help="The id that starts a document.")]
Dtype = Annotated[str | None, typer.Option(help="The type of headerless tokens.")]
VocabSize = Annotated[int | None, typer.Option(help="Every id must be below this.")]
_FORMAT_HELP = f"{', '.join(PARSERS)}. Default: recognised from content."
Format = Annotated[str | None, typer.Option(help=_FORMAT_HELP)]
FromFormat = Annotated[str | None, typer.Option("--from", help=_FORMAT_HELP)]
IndexDir = Annotated[str | None, typer.Option(help="The folder of the shards' indexes.")]
LabelMasks = Annotated[
    str | None, typer.Option(help="A glob of masks, one for each shard; for convert, '' says none.")
]
Lanes = Annotated[int | None, typer.Option(help="From how many places blocks are read at once.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

Out = Annotated[str, typer.Option(help="The folder for the new dataset.")]
OutFormat = Annotated[str, typer.Option(help="What to write: megatron, llmc or raw.")]
ShardTokens = Annotated[int, typer.Option(help="The most tokens in a shard.")]


def of_corpus(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of Corpus among those that a command was `given`."""
    return {each.name: given[each.name] for each in fields(Options) if each.name in given}
