"""`tokenfeed inspect`: what a corpus holds, and how it would pack."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError, warn
from tokenfeed._corpus import Corpus, TolerantCorpus, scan
from tokenfeed._formats import names
from tokenfeed._formats.documents import Documents, Tokens
from tokenfeed._position.stream import Stream
from tokenfeed._settings import Settings
from tokenfeed._storage.remote import Remote
from tokenfeed._storage.storage import Storage
from tokenfeed._tools import tokenizers

_TOKENS_SHOWN = 2048
_TOKENS_AT_AN_EDGE = 32
_RAW_DATA = ("json", "jsonl", "ndjson", "txt", "csv", "tsv", "fa", "faa", "fasta", "a3m", "parquet")


def opened(paths: list[str], **options: Any) -> Corpus:
    try:
        return TolerantCorpus(paths, **options)
    except ShardError as error:
        ending = names.ENDING.search(paths[0].lower())
        is_raw = ending and ending[1] in _RAW_DATA and os.path.isfile(paths[0])
        if not is_raw or "`tokenfeed prepare`" in str(error):
            raise
        raise ShardError(
            f"{paths[0]}: this holds no tokens. For raw data, run `tokenfeed prepare` first."
        ) from None


def report_on(
    corpus: Corpus, seq_len: int | None, lanes: int | None, show: int, tokenizer: str | None
) -> dict[str, Any]:
    """The report that `--json` prints. `show` is how many documents to decode with `tokenizer`."""
    native, manifest = corpus._native, corpus._files[0].manifest
    scan.check_delimiter(native, "inspect")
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
    if kept := corpus._view.metadata.column_names():
        report["columns"] = kept
    if native.has_pairs:
        report["sides"] = _sides(native)
    if seq_len is not None and corpus.num_tokens:
        report["seq_len"] = seq_len
        report["packings"] = list(_packings(corpus, seq_len, lanes))
    if show:
        report["shown"] = list(_shown(native, show, _decoder(tokenizer, own)))
    return report


def _lengths(corpus: _core.Corpus) -> dict[str, Any]:
    """The number of documents, the shortest and longest, and a histogram of their lengths.

    The buckets are 1, 2, 3 to 4, 5 to 8 and so on: bucket b ends at 2^b.
    """
    counts = np.zeros(64, np.int64)
    extremes: list[int] = []
    for edges in scan.document_edges(corpus):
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


def _sides(corpus: _core.Corpus) -> dict[str, dict[str, float]]:
    """The lengths of the pairs' prompts, and of their two sequences, which include the prompt."""
    parts = []
    for edges in scan.document_edges(corpus):
        pairs = corpus.pairs(int(edges[0]), int(edges[-1]))
        lengths = np.column_stack((pairs["prompt_length"], pairs["lengths"])).astype(np.int64)
        parts.append((lengths.min(0), lengths.max(0), lengths.sum(0), [len(pairs)] * 3))
    lows, highs, sums, counts = np.array(parts).reshape(-1, 4, 3).transpose(1, 2, 0)
    return {
        name: {
            "shortest": int(lows[i].min()),
            "longest": int(highs[i].max()),
            "mean": float(sums[i].sum() / counts[i].sum()),
        }
        for i, name in enumerate(("prompt", "chosen", "rejected") if parts else ())
    }


def _packings(corpus: Corpus, seq_len: int, lanes: int | None) -> Iterator[dict[str, Any]]:
    native = corpus._native
    choices = [("concat", "split")]
    if native.has_pairs:
        choices = [
            (each, overflow) for each in ("single", "best_fit") for overflow in ("truncate", "drop")
        ]
    elif native.has_documents:
        packings, overflows = ("greedy", "best_fit", "single"), ("split", "truncate", "drop")
        choices += [(packing, overflow) for packing in packings for overflow in overflows]
        choices.append(("dense", "split"))
    lossless = set()
    for packing, overflow in choices:
        if packing in lossless:  # No document is too long, so the overflow makes no difference.
            continue
        settings = Settings(
            corpus,
            seq_len=seq_len,
            batch_size=1,
            packing=packing,
            overflow=overflow,
            shuffle=packing == "dense",
            lanes=lanes if packing == "dense" else None,
        )
        [tally] = Stream(settings).audit().values()
        if overflow == "truncate" and tally["tokens"] == corpus.num_tokens:
            lossless.add(packing)
            if not native.has_pairs:
                continue
        fill = tally["tokens"] / max(tally["tokens"] + tally["padding"], 1)
        yield {"packing": packing, "overflow": overflow, "fill": fill, **tally}


def _decoder(named: str | None, own: str | None) -> Callable[[Tokens], str]:
    tokenizer = None
    try:
        tokenizer = tokenizers.load(name, Storage(Remote())) if (name := named or own) else None
    except ConfigError as error:
        if named:
            raise
        warn(f"ids are shown, as {error}")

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
    """Yields the first `count` documents, each as labelled parts such as "loss" and "no loss"."""
    start = 0
    for _ in range(count):
        if start == corpus.num_tokens:
            return
        stop = min(start + 64, corpus.num_tokens)
        if corpus.has_documents:
            stop = corpus.document_at(start)[1]
        shown = stop if corpus.has_pairs else min(stop, start + _TOKENS_SHOWN)
        document = scan.documents_between(corpus, np.array([start, shown]))
        parts = [
            {"part": label, "tokens": len(ids), "text": decode(ids[:_TOKENS_SHOWN])}
            for label, ids in _parts(document)
        ]
        if shown < stop:
            parts.append({"part": "not shown", "tokens": stop - shown, "text": "..."})
        yield parts
        start = stop


def first_document(corpus: Corpus, decode: Callable[[Tokens], str]) -> str:
    """The first document in one line, with « and » around what has loss."""

    def shortened(ids: Tokens) -> str:
        if len(ids) <= 3 * _TOKENS_AT_AN_EDGE:
            return decode(ids)
        return f"{decode(ids[:_TOKENS_AT_AN_EDGE])} … {decode(ids[-_TOKENS_AT_AN_EDGE:])}"

    edges = np.array(corpus._native.document_at(0))
    forms = {"prompt": "{}", "no loss": "{}", "rejected": " or «{}»"}
    texts = [
        forms.get(label, "«{}»").format(shortened(ids))
        for label, ids in itertools.islice(_parts(scan.documents_between(corpus._native, edges)), 9)
    ]
    return "".join(texts[:8]) + " …" * (len(texts) > 8)


def _parts(document: Documents) -> Iterator[tuple[str, Tokens]]:
    tokens = document.tokens
    if document.pairs is not None:
        prompt, middle = (
            int(document.pairs["prompt_length"][0]),
            int(document.pairs["lengths"][0, 0]),
        )
        yield "prompt", tokens[:prompt]
        yield "chosen", tokens[prompt:middle]
        yield "rejected", tokens[middle + prompt :]
    elif document.weights is None:
        yield "text", tokens
    else:
        cuts = np.flatnonzero(np.diff(document.weights > 0)) + 1
        for first, ids in zip([0, *cuts], np.split(tokens, cuts), strict=True):
            yield "loss" if document.weights[first] else "no loss", ids
