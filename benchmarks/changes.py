"""What it costs to ask about a run, and to change it. The page cache is warm."""

import json
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.data import Data, blend_of, corpus_of, loader_of
from benchmarks.harness.result import TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import in_turn, medians, milliseconds, time_to_drain
from benchmarks.scale import ROUNDS
from tokenfeed import Blend, Corpus, Loader

ORDERS: dict[str, dict[str, Any]] = {
    "concat": dict(packing="concat"),
    "best_fit": dict(packing="best_fit"),
    "dense": dict(packing="dense", shuffle="blocks"),
}
SOURCES = scaled(100, 4)


def progress(data: Data) -> Result:
    def now_and_forecast(loader: Loader, step: int) -> Figures:
        forecast = partial(loader.progress, 10 * step + 1)
        return {"now": milliseconds(loader.progress), "forecast": milliseconds(forecast)}

    shards, result = data.large_shards(), Result("progress() of 100 sources, at its slowest")
    for order, options in ORDERS.items():
        make = partial(loader_of, blend_of(shards, SOURCES), rank=0, world_size=8, **options)
        firsts, laters = [], list[float]()
        # Each step has a new loader, so nothing is left from an earlier call.
        for step in (1, 100, 10_000, scaled(1_000_000)):
            (saver := make()).seek(step)
            with make(state=saver.state_dict()) as loader:
                next(loader)
                firsts.append(milliseconds(loader.progress))
                laters += medians(partial(now_and_forecast, loader, step), ROUNDS).values()
        result.figures[order] = {"First call, ms": max(firsts), "Later calls, ms": max(laters)}
    result.expect_all("First call, ms", "under", 10)
    result.expect_all("Later calls, ms", "under", 10)
    return result


def set_weights(data: Data) -> Result:
    """Both times run up to the next batch. Making the loader that resumes is not counted."""

    def change(blend: Blend, order: str, old: Any) -> Figures:
        with loader_of(blend, old, **ORDERS[order]) as loader:
            next(loader)
            took = milliseconds(partial(loader.set_weights, {"0": 2}))
            return {TIME: took + milliseconds(loader.__next__)}

    def resume(blend: Blend, order: str, new: Any) -> Figures:
        with loader_of(blend, **ORDERS[order]) as loader:
            took = milliseconds(partial(loader.load_state_dict, new))
            return {TIME: took + milliseconds(loader.__next__)}

    shards, result = data.large_shards(), Result("set_weights beside a resume, 100 sources")
    for order, options in ORDERS.items():
        blend = blend_of(shards, SOURCES)
        (saver := loader_of(blend, **options)).seek(1000)
        trials = {f"{order}, set_weights": partial(change, blend, order, saver.state_dict())}
        saver.set_weights({"0": 2})
        trials[f"{order}, resume"] = partial(resume, blend, order, saver.state_dict())
        result.figures |= in_turn(trials, ROUNDS)
        result.expect_ratio(f"{order}, set_weights", f"{order}, resume", "at most", 1, TIME)
    return result


def without(data: Data) -> Result:
    def run(corpus: Corpus, order: str) -> Figures:
        fields = ("input_ids", "targets") if order == "concat" else "transformers"
        with loader_of(
            corpus, fields=fields, num_batches=scaled(10_000), **ORDERS[order]
        ) as loader:
            return time_to_drain(loader)

    whole = corpus_of(data.large_shards(), 10**10)
    numbers = np.random.default_rng(0).choice(whole.num_documents, scaled(10**6), replace=False)
    result = Result(f"10,000 batches without 1M of {whole.num_documents:,} documents")
    result.figures["without()"] = {TIME: milliseconds(partial(whole.without, numbers))}
    for order in ORDERS:
        corpora = {f"{order}, all": whole, f"{order}, without": whole.without(numbers)}
        result.figures |= in_turn({n: partial(run, c, order) for n, c in corpora.items()}, ROUNDS)
        result.expect_ratio(f"{order}, without", f"{order}, all", "under", 1.1, TIME)
    return result


def state_size(data: Data) -> Result:
    result = Result("The state of 10 sources, with new weights at every step", decimals=3)
    names = {scaled(300): "300 changes", scaled(3000): "3,000 changes"}
    with loader_of(blend_of(data.large_shards(), 10), **ORDERS["dense"]) as loader:
        for step in range(1, max(names) + 1):
            loader.set_weights({"0": 1 + step / 1024})
            next(loader)
            if step in names:
                result.figures[names[step]] = {"Bytes": len(json.dumps(loader.state_dict()))}
    # It grows only as its numbers gain digits.
    result.expect_ratio("3,000 changes", "300 changes", "under", 1.05, "Bytes")
    return result
