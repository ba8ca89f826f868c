"""`tokenfeed bench`: how fast the loader delivers these files on this machine."""

import json
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import tokenfeed
from tokenfeed import _arguments as check
from tokenfeed import _core
from tokenfeed import _synthetic as synthetic
from tokenfeed._cli import display, options
from tokenfeed._corpus import Corpus

_BUILT_IN_TOKENS = 64_000_000


def bench(
    paths: Annotated[
        list[str] | None,
        typer.Argument(help="Files, folders, globs or Megatron prefixes. Default: built-in data."),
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
            help="concat, greedy, best_fit or single. Default: best_fit if there are documents."
        ),
    ] = None,
    shuffle: Annotated[bool, typer.Option(help="Shuffle the rows.")] = True,
    fields: Annotated[str, typer.Option(help="Names, with commas between.")] = "input_ids,targets",
    num_threads: Annotated[int | None, typer.Option(help="Threads that fill batches.")] = None,
    device: Annotated[str | None, typer.Option(help="Where batches are delivered.")] = None,
    seconds: Annotated[float, typer.Option(help="How long to stream.")] = 2.0,
    as_json: options.Json = False,
) -> None:
    """Stream a corpus through the loader, and report tokens per second and row fill."""
    seconds = check.amount("seconds", seconds)
    make_loader = tokenfeed.Loader  # This imports torch, which is not to be timed.
    with tempfile.TemporaryDirectory(prefix="tokenfeed-") as folder:
        if not paths:
            tokens = synthetic.documents(_BUILT_IN_TOKENS, mean_length=700, vocab_size=50257)
            built_in = [str(synthetic.write_llmc(Path(folder, "built-in.bin"), tokens))]
            if eos_id is None and bos_id is None:
                eos_id = synthetic.EOS_ID

        started = time.perf_counter()
        corpus = Corpus(
            paths or built_in,
            format=format,
            dtype=dtype,
            eos_id=eos_id,
            bos_id=bos_id,
            io=io,
            index_dir=index_dir,
        )
        packing = packing or _default_packing(corpus._native)
        names = [name.strip() for name in fields.split(",")]
        with make_loader(
            corpus,
            seq_len=seq_len,
            batch_size=batch_size,
            packing=packing,
            shuffle=shuffle,
            repeat=True,
            fields=names,
            rank=0,
            world_size=1,
            device=device,
            num_threads=num_threads,
        ) as loader:
            figures = _measure(loader, started, seconds)

    report = {
        "data": " ".join(paths or ["built-in"]),
        "shards": len(corpus.shards),
        "corpus_tokens": corpus.num_tokens,
        "dtype": corpus.dtype.name,
        "packing": packing,
        "shuffle": shuffle,
        "seq_len": seq_len,
        "batch_size": batch_size,
        "fields": names,
        "simd": _core.simd_path(),
        **figures,
    }
    if as_json:
        print(json.dumps(report))
    else:
        display.print_facts(_facts(report))


def _default_packing(corpus: _core.Corpus) -> str:
    if corpus.has_pairs:
        return "single"
    return "best_fit" if corpus.has_documents else "concat"


def _measure(loader: "tokenfeed.Loader", started: float, seconds: float) -> dict[str, Any]:
    """The rate counts tokens that are not padding, over all the time since `started`."""
    batches = iter(loader)
    next(batches)
    first_batch = time.perf_counter() - started
    while (elapsed := time.perf_counter() - started) < first_batch + seconds:
        next(batches)
    stats = loader.stats()
    return {
        "batches": stats["batches"],
        "tokens": stats["tokens"],
        "seconds": elapsed,
        "first_batch_seconds": first_batch,
        "tokens_per_second": stats["tokens"] / elapsed,
        "row_fill": stats["tokens"] / (stats["tokens"] + stats["padding"]),
    }


def _facts(report: dict[str, Any]) -> dict[str, str]:
    order = "shuffled" if report["shuffle"] else "in order"
    lines = {
        "data": "{data}",
        "corpus": "{corpus_tokens:,} {dtype} tokens in {shards:,} shard(s)",
        "batches": f"{{batch_size}} x {{seq_len}}, {{packing}}, {order}: "
        + ", ".join(report["fields"]),
        "SIMD path": "{simd}",
        "first batch": f"{report['first_batch_seconds'] * 1e3:,.1f} ms",
        "row fill": "{row_fill:.2%}",
        "speed": "{tokens_per_second:,.0f} tokens/s",
    }
    return {label: template.format(**report) for label, template in lines.items()}
