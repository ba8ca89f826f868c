"""`tokenfeed convert`: from other tools' tokens to a dataset."""

from typing import Annotated

import typer

from tokenfeed import _display as display
from tokenfeed._cli import options
from tokenfeed._tools import convert as tool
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
) -> None:
    """Rewrite tokens from any format that is read in place, or Arrow, Parquet or MDS."""
    template = tool.checked_template(format, shard_tokens, eos_id, bos_id, vocab_size)
    masks = () if label_masks == "" else label_masks
    reading = dict(format=input_format, dtype=dtype, bos_id=bos_id, label_masks=masks)
    source = tool.open_input(paths, template, tokens_key, recut, **reading)
    strays = display.facts_of_strays(tool.strays_in(paths))
    with display.progress("Converting", source.num_tokens) as advance:
        manifest = tool.convert(source, out, template, shard_tokens, advance)
    display.print_facts(display.dataset_facts(out, manifest) | strays)
