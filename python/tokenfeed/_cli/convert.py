"""`tokenfeed convert`: from other tools' tokens to a dataset."""

from typing import Annotated

import typer

from tokenfeed import _arguments as check
from tokenfeed._cli import display, options
from tokenfeed._convert import job
from tokenfeed._corpus import Corpus
from tokenfeed._manifest import Manifest
from tokenfeed._paths import absolute, as_path
from tokenfeed._write.series import DEFAULT_SHARD_TOKENS, checked_shard_tokens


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
    checked_shard_tokens(shard_tokens, format, "uint16")
    vocab_size = check.optional_integer("vocab_size", vocab_size, 1, 2**32)
    eos_id = check.optional_integer("eos_id", eos_id, 0, (vocab_size or 2**32) - 1)
    dtype = dtype and check.token_dtype(dtype)
    in_place = input_format or label_masks
    source = None if in_place else job.row_source(paths, tokens_key, dtype)
    source = source or job.corpus_source(
        Corpus(
            paths,
            format=input_format,
            dtype=dtype,
            eos_id=eos_id,
            bos_id=bos_id,
            label_masks=label_masks,
        )
    )
    if recut:
        source = job.recut(source, eos_id, bos_id)
    with display.progress_bar() as bar:
        task = bar.add_task("Converting", total=source.num_tokens)
        manifest = job.convert(
            source,
            absolute(as_path("--out", out)),
            Manifest(format, "uint16", eos_id, vocab_size),
            shard_tokens,
            lambda done: bar.update(task, completed=done),
        )
        bar.update(task, total=1, completed=1)
    display.print_facts(display.dataset_facts(out, manifest))
