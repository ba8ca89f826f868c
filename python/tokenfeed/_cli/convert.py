"""`tokenfeed convert`: from other tools' tokens to a dataset."""

from typing import Annotated, Any

import typer

from tokenfeed._cli import options
from tokenfeed._tools.convert.api import Conversion
from tokenfeed._write.series import DEFAULT_SHARD_TOKENS


def convert(
    paths: options.Paths,
    out: options.Out,
    format: options.OutFormat = "megatron",
    shard_tokens: options.ShardTokens = DEFAULT_SHARD_TOKENS,
    input_format: options.FromFormat = None,
    dtype: options.Dtype = None,
    eos_id: options.EosId = None,
    bos_id: options.BosId = None,
    vocab_size: options.VocabSize = None,
    label_masks: options.LabelMasks = None,
    tokens_key: Annotated[
        str | None, typer.Option(help="A table's column of ids. Default: input_ids or tokens.")
    ] = None,
    recut: Annotated[
        bool, typer.Option("--recut", help="Join the stored rows, and cut at the delimiter.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress or summary.")] = False,
) -> None:
    """Rewrite tokens from any format that is read in place, or Arrow, Parquet or MDS."""
    given: dict[str, Any] = locals() | {"label_masks": () if label_masks == "" else label_masks}
    Conversion(given.pop("paths"), **given).run(is_command=True)
