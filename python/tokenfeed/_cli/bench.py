"""`tokenfeed bench`: how fast the loader delivers these files on this machine."""

import json
from typing import Annotated, Any

import typer

from tokenfeed import _display as display
from tokenfeed._base import ConfigError
from tokenfeed._cli import options
from tokenfeed._tools.bench import measure


def bench(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            help="Files, folders, globs, Megatron prefixes or URLs. Default: built-in data."
        ),
    ] = None,
    eos_id: options.EosId = None,
    bos_id: options.BosId = None,
    dtype: options.Dtype = None,
    format: options.Format = None,
    index_dir: options.IndexDir = None,
    io: Annotated[str, typer.Option(help="auto, mmap or pread.")] = "auto",
    seq_len: Annotated[int, typer.Option(help="Slots in a row.")] = 2048,
    batch_size: Annotated[int, typer.Option(help="Rows in a batch.")] = 8,
    packing: Annotated[
        str | None,
        typer.Option(
            help="concat, dense, greedy, best_fit or single. Default: best_fit if there are "
            "documents, or dense with --blocks."
        ),
    ] = None,
    shuffle: Annotated[bool, typer.Option(help="Shuffle the rows.")] = True,
    fields: Annotated[str, typer.Option(help="Names, with commas between.")] = "input_ids,targets",
    num_threads: Annotated[int | None, typer.Option(help="Threads that fill batches.")] = None,
    device: Annotated[str | None, typer.Option(help="Where batches are delivered.")] = None,
    seconds: Annotated[float, typer.Option(help="How long to stream.")] = 2.0,
    as_json: options.Json = False,
    blocks: Annotated[
        bool,
        typer.Option("--blocks", help='Shuffle by blocks: shuffle="blocks". --lanes implies it.'),
    ] = False,
    lanes: options.Lanes = None,
    world_size: Annotated[int, typer.Option(help="Stream as rank 0 of so many.")] = 1,
) -> None:
    """Stream a corpus through the loader, and report tokens per second and row fill."""
    reading = options.of_corpus(locals())
    batches: dict[str, Any] = dict(packing=packing, seq_len=seq_len, batch_size=batch_size)
    blocks = blocks or lanes is not None
    if blocks and not shuffle:
        raise ConfigError("--blocks and --lanes shuffle, so they can't go with --no-shuffle.")
    batches |= dict(shuffle="blocks" if blocks else shuffle, lanes=lanes, world_size=world_size)
    batches["fields"] = [name.strip() for name in fields.split(",")]
    report = measure(paths or [], reading, batches, seconds, device=device, num_threads=num_threads)
    if as_json:
        print(json.dumps(report))
    else:
        display.print_facts(_facts(report))


def _facts(report: dict[str, Any]) -> dict[str, str]:
    order = {False: "in order", True: "shuffled", "blocks": "shuffled by blocks"}[report["shuffle"]]
    if report["world_size"] > 1:
        order += ", as rank 0 of {world_size:,}".format(**report)
    shape = "{batch_size} x {seq_len}, {packing}".format(**report)
    return {
        "data": report["data"],
        "corpus": "{corpus_tokens:,} {dtype} tokens in {shards:,} shard(s)".format(**report),
        "batches": f"{shape}, {order}: {', '.join(report['fields'])}",
        "SIMD path": report["simd"],
        "first batch": f"{report['first_batch_seconds'] * 1e3:,.1f} ms",
        "row fill": f"{report['row_fill']:.2%}",
        "speed": f"{report['tokens_per_second']:,.0f} tokens/s",
    }
