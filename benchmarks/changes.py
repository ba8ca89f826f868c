"""What it costs to ask about a run, and to change it. The page cache is warm."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from report import Report
from scale import corpus_of, medians_in_turn, milliseconds, write_shards
from tokenfeed import Blend, Corpus, Loader

ORDERS: dict[str, dict[str, Any]] = {
    "concat": dict(packing="concat", shuffle=True),
    "best_fit": dict(packing="best_fit", shuffle=True),
    "dense": dict(packing="dense", shuffle="blocks"),
}


def loader_of(data: Corpus | Blend, order: str, state: Any = None, **options: Any) -> Loader:
    loader = Loader(data, seq_len=2048, batch_size=8, **ORDERS[order], **options)
    if state is not None:
        loader.load_state_dict(state)
    return loader


def blend_of(shards: list[Path], count: int) -> Blend:
    corpora = [corpus_of(shards, tokens) for tokens in (10**8, 10**9)]
    return Blend({str(i): (corpora[i % 2], 1 / (1 + i)) for i in range(count)})


def measure_progress(report: Report, blend: Blend, order: str) -> None:
    """Each step has a new loader, so nothing is left from an earlier call."""
    firsts, laters = [], []
    for step in (1, 100, 10_000, 1_000_000):
        (saver := loader_of(blend, order, rank=0, world_size=8)).seek(step)
        with loader_of(blend, order, saver.state_dict(), rank=0, world_size=8) as loader:
            next(loader)
            firsts.append(milliseconds(loader.progress))
            forecast = partial(loader.progress, 10 * step + 1)
            laters += medians_in_turn(
                *(partial(milliseconds, c) for c in (loader.progress, forecast))
            )
    slowest = max(firsts)
    report.check(
        f"first progress(), 100 sources, {order}", f"{slowest:.1f} ms", "under 10", slowest < 10
    )
    report.check(
        "  later calls, and forecasts", f"{max(laters):.1f} ms", "under 10", max(laters) < 10
    )


def measure_set_weights(report: Report, blend: Blend, order: str) -> None:
    """Both times run up to the next batch. Making the loader that resumes is not counted."""
    (saver := loader_of(blend, order)).seek(1000)
    old = saver.state_dict()
    saver.set_weights({"0": 2})
    new = saver.state_dict()

    def until_a_batch(is_resume: bool) -> float:
        with loader_of(blend, order, None if is_resume else old) as loader:
            if is_resume:
                took = milliseconds(partial(loader.load_state_dict, new))
            else:
                next(loader)
                took = milliseconds(partial(loader.set_weights, {"0": 2}))
            return took + milliseconds(loader.__next__)

    change, resume = medians_in_turn(partial(until_a_batch, False), partial(until_a_batch, True))
    report.note(
        f"set_weights and a resume, 100 sources, {order}", f"{change:.1f} and {resume:.1f} ms"
    )
    report.check("  set_weights / resume", f"{change / resume:.2f}", "at most 1", change <= resume)


def measure_exclusions(report: Report, whole: Corpus, rest: Corpus, order: str) -> None:
    def run_ms(corpus: Corpus) -> float:
        fields = ("input_ids", "targets") if order == "concat" else "transformers"
        with loader_of(corpus, order, fields=fields, num_batches=10_000) as loader:
            return milliseconds(lambda: sum(1 for _ in loader))

    plain, without = medians_in_turn(partial(run_ms, whole), partial(run_ms, rest))
    report.note(
        f"10,000 batches, {order}, with all and without", f"{plain:.0f} and {without:.0f} ms"
    )
    report.check("  without / all", f"{without / plain:.3f}", "under 1.1", without < 1.1 * plain)


def measure_state(report: Report, blend: Blend) -> None:
    sizes = []
    with loader_of(blend, "dense") as loader:
        for step in range(1, 3001):
            loader.set_weights({"0": 1 + step / 1024})
            next(loader)
            if step in (300, 3000):
                sizes.append(len(json.dumps(loader.state_dict())))
    early, late = sizes
    report.note("state after 300 and 3,000 changes, 10 sources", f"{early:,} and {late:,} bytes")
    report.check("  late / early", f"{late / early:.3f}", "1, but for digits", late < 1.05 * early)


def main() -> None:
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        shards = write_shards(folder, 5)
        for measure in (measure_progress, measure_set_weights):
            for order in ORDERS:
                measure(report, blend_of(shards, 100), order)
        whole = corpus_of(shards, 10**10)
        numbers = np.random.default_rng(0).choice(whole.num_documents, 10**6, replace=False)
        took = milliseconds(partial(whole.without, numbers))
        report.note(f"without() of 1M of {whole.num_documents:,} documents", f"{took:,.0f} ms")
        for order in ORDERS:
            measure_exclusions(report, whole, whole.without(numbers), order)
        measure_state(report, blend_of(shards, 10))
    report.finish()


if __name__ == "__main__":
    main()
