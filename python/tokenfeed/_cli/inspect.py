"""`tokenfeed inspect`: what a corpus holds, and how it would pack."""

import json
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import numpy as np
import typer

from tokenfeed import _arguments as check
from tokenfeed import _core, _scan, _tokenizers
from tokenfeed._blend import sources_of
from tokenfeed._cli import display, options
from tokenfeed._corpus import Corpus
from tokenfeed._documents import Documents, Tokens
from tokenfeed._errors import ConfigError
from tokenfeed._stream import Order, Stream

_TOKENS_SHOWN = 2048
_BAR_WIDTH = 40


def inspect(
    paths: options.Paths,
    eos_id: options.EosId = None,
    bos_id: options.BosId = None,
    dtype: options.Dtype = None,
    format: options.Format = None,
    label_masks: options.LabelMasks = None,
    index_dir: options.IndexDir = None,
    seq_len: Annotated[
        int | None, typer.Option(help="Compare the packings at this length.")
    ] = None,
    show: Annotated[int, typer.Option(help="Print this many documents.")] = 0,
    tokenizer: Annotated[
        str | None, typer.Option(help="Decodes what is shown. Default: the dataset's own.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show a corpus's format, size and document lengths, and what each packing would lose."""
    seq_len = check.optional_integer("--seq-len", seq_len, 1, check.MAX_SEQ_LEN)
    show = check.integer("--show", show, 0, check.MAX_COUNT)
    corpus = Corpus(
        paths,
        format=format,
        dtype=dtype,
        eos_id=eos_id,
        bos_id=bos_id,
        label_masks=label_masks,
        index_dir=index_dir,
    )
    native, manifest = corpus._native, corpus._files[0].manifest
    if native.has_documents and corpus.num_tokens:
        native.require_documents("inspect")
    own = manifest.tokenizer["name"] if manifest and manifest.tokenizer else None
    report: dict[str, Any] = {
        "format": ", ".join(dict.fromkeys(shard.format for shard in corpus.shards)),
        "dtype": native.dtype,
        "shards": len(corpus.shards),
        "tokens": corpus.num_tokens,
        "boundaries": native.boundary_rule,
        "loss_weights": native.has_weights,
        "pairs": native.has_pairs,
        "tokenizer": own,
        **(_lengths(native) if native.has_documents else {"documents": None}),
    }
    if seq_len is not None and corpus.num_tokens:
        report["seq_len"] = seq_len
        report["packings"] = list(_packings(corpus, seq_len))
    if show:
        report["shown"] = list(_shown(native, show, _decoder(tokenizer, own)))
    if as_json:
        print(json.dumps(report))
    else:
        _print(report)


def _lengths(corpus: _core.Corpus) -> dict[str, Any]:
    """Bucket b holds the lengths above 2^(b - 1), up to 2^b."""
    counts = np.zeros(64, np.int64)
    extremes: list[int] = []
    for edges in _scan.document_edges(corpus):
        lengths = np.diff(edges)
        counts += np.bincount(np.frexp(lengths - 1)[1], minlength=len(counts))
        extremes += int(lengths.min()), int(lengths.max())
        extremes = [min(extremes), max(extremes)]
    if not extremes:
        return {"documents": 0}
    first, *_, last = [*np.flatnonzero(counts).tolist()] * 2
    return {
        "documents": int(counts.sum()),
        "shortest": extremes[0],
        "longest": extremes[1],
        "histogram": [
            {"from": 2**b // 2 + 1, "to": 2**b, "documents": int(counts[b])}
            for b in range(first, last + 1)
        ],
    }


def _packings(corpus: Corpus, seq_len: int) -> Iterator[dict[str, Any]]:
    native = corpus._native
    choices = [("concat", "split")]
    if native.has_pairs:
        choices = [("single", "truncate"), ("single", "drop")]
    elif native.has_documents:
        packings, overflows = ("greedy", "best_fit", "single"), ("split", "truncate", "drop")
        choices += [(packing, overflow) for packing in packings for overflow in overflows]
    lossless = set()
    for packing, overflow in choices:
        if packing in lossless:  # No document is too long, so the overflow makes no difference.
            continue
        order = Order(seq_len, packing, overflow, shuffle=False, seed=0, repeat=False)
        [tally] = Stream(sources_of(corpus), order, False, None).audit().values()
        if overflow == "truncate" and tally["tokens"] == corpus.num_tokens:
            lossless.add(packing)
            if not native.has_pairs:
                continue
        fill = tally["tokens"] / max(tally["tokens"] + tally["padding"], 1)
        yield {"packing": packing, "overflow": overflow, "fill": fill, **tally}


def _decoder(named: str | None, own: str | None) -> Callable[[Tokens], str]:
    tokenizer = None
    try:
        tokenizer = _tokenizers.load(name) if (name := named or own) else None
    except ConfigError as error:
        if named:
            raise
        display.complain("Warning", f"ids are shown, as {error}")

    def decode(ids: Tokens) -> str:
        if tokenizer is None:
            return " ".join(map(str, ids.tolist()))
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < tokenizer.vocab_size:
            raise ConfigError(
                f"the ids run from {ids.min()} to {ids.max()}, but the tokenizer "
                f"{tokenizer.name!r} has only {tokenizer.vocab_size}. Name the one that made them."
            )
        return tokenizer.decode(ids)

    return decode


def _shown(
    corpus: _core.Corpus, count: int, decode: Callable[[Tokens], str]
) -> Iterator[list[dict[str, Any]]]:
    """Each document as its runs of tokens with and without loss."""
    start = 0
    for _ in range(count):
        if start == corpus.num_tokens:
            return
        stop = min(start + 64, corpus.num_tokens)
        if corpus.has_documents:
            stop = corpus.document_at(start)[1]
        shown = stop if corpus.has_pairs else min(stop, start + _TOKENS_SHOWN)
        document = _scan.documents_between(corpus, np.array([start, shown]))
        parts = [
            {"part": label, "tokens": len(ids), "text": decode(ids[:_TOKENS_SHOWN])}
            for label, ids in _parts(document)
        ]
        if shown < stop:
            parts.append({"part": "not shown", "tokens": stop - shown, "text": "..."})
        yield parts
        start = stop


def _parts(document: Documents) -> Iterator[tuple[str, Tokens]]:
    tokens = document.tokens
    if document.pairs is not None:
        prompt, middle = int(document.pairs["prompt"][0]), int(document.pairs["lengths"][0, 0])
        yield "prompt", tokens[:prompt]
        yield "chosen", tokens[prompt:middle]
        yield "rejected", tokens[middle + prompt :]
    elif document.weights is None:
        yield "text", tokens
    else:
        cuts = np.flatnonzero(np.diff(document.weights > 0)) + 1
        for first, ids in zip([0, *cuts], np.split(tokens, cuts), strict=True):
            yield "loss" if document.weights[first] else "no loss", ids


def _print(report: dict[str, Any]) -> None:
    unit = "pairs" if report["pairs"] else "documents"
    facts = {
        "format": report["format"],
        "dtype": report["dtype"],
        "shards": f"{report['shards']:,}",
        "tokens": f"{report['tokens']:,}" + (", with loss weights" * report["loss_weights"]),
        unit: "none; pass --eos-id or --bos-id if they have a delimiter",
    }
    if report["documents"] is not None:
        facts[unit] = f"{report['documents']:,}, boundaries: {report['boundaries']}"
    if report["documents"]:
        mean = report["tokens"] / report["documents"]
        facts["lengths"] = f"{report['shortest']:,} to {report['longest']:,}, mean {mean:,.1f}"
    if report["tokenizer"]:
        facts["tokenizer"] = str(report["tokenizer"])
    display.print_facts(facts)

    if buckets := report.get("histogram"):
        print(f"\n{'length':>19} {unit:>13}")
        most = max(bucket["documents"] for bucket in buckets)
        for bucket in buckets:
            span = "{from:,} to {to:,}".format(**bucket)
            bar = "#" * -(-_BAR_WIDTH * bucket["documents"] // most)
            print(f"{span:>19} {bucket['documents']:>13,}  {bar}".rstrip())
    if packings := report.get("packings"):
        print(
            f"\n{'packing':<9}{'overflow':<9}{'rows':>14}{'fill':>9}{'truncated':>17}{'dropped':>17}"
        )
        for row in packings:
            losses = "{truncated_tokens:>17,}{dropped_tokens:>17,}".format(**row)
            print("{packing:<9}{overflow:<9}{rows:>14,}{fill:>9.2%}".format(**row) + losses)
    for number, parts in enumerate(report.get("shown", ())):
        title = unit[:-1] if report["documents"] else "run of tokens"
        print(f"\n{title} {number}")
        for part in parts:
            label = f"{part['part']} ({part['tokens']:,}):"
            print(f"  {label:<16} {display.escaped(part['text'])}")
