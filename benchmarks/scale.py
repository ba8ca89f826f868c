"""Fill, start-up, saving and resuming as the corpus grows. The page cache is warm."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.harness.data import Data, blend_of, corpus_of, loader_of
from benchmarks.harness.result import FIRST_BATCH, TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch, in_turn, milliseconds
from tokenfeed import Corpus

ROUNDS = 21
_packed = partial(loader_of, packing="best_fit")


def _first_batch(open_corpus: Callable[[], Corpus], packing: str, state: Any = None) -> Figures:
    """From before the files are opened."""
    watch = Stopwatch()
    with loader_of(open_corpus(), state, packing=packing) as loader:
        next(loader)
        return {FIRST_BATCH: watch.ms()}


def fill(data: Data) -> Result:
    loader = _packed(corpus_of(data.large_shards(), 250_000_000))
    for _ in loader:
        pass
    tokens, padding = loader.stats()["tokens"], loader.stats()["padding"]
    result = Result("best_fit's fill, 250M tokens", decimals=3)
    result.expect("slots filled, %", 100 * tokens / (tokens + padding), "at least", 99.9)
    result.expect("tokens lost", scaled(250_000_000) - tokens, "exactly", 0)
    return result


def first_batch(data: Data) -> Result:
    def sparse(tokens: int) -> Callable[[], Corpus]:
        return partial(Corpus, data.sparse(f"{tokens}.bin", tokens), dtype="uint16")

    def repeated(tokens: int) -> Callable[[], Corpus]:
        return partial(corpus_of, shards, tokens)

    shards, sizes = data.large_shards(), {"100M": 10**8, "10B": 10**10}
    result = Result("The first batch of 100M and of 10B tokens", decimals=1)
    for name, packing, opener in [
        ("best_fit, files of 50M", "best_fit", repeated),
        ("concat, one sparse file", "concat", sparse),
        # concat plans nothing, so this shows the cost of validating each file's header.
        ("concat, files of 50M", "concat", repeated),
    ]:
        trials = {
            f"{name}, {size}": partial(_first_batch, opener(tokens), packing)
            for size, tokens in sizes.items()
        }
        result.figures |= in_turn(trials, ROUNDS)
    for name in ("best_fit, files of 50M", "concat, one sparse file"):
        result.expect_ratio(f"{name}, 10B", f"{name}, 100M", "under", 2, FIRST_BATCH)
    few, many = (result.figures[f"concat, files of 50M, {size}"] for size in sizes)
    many["Each further file, µs"] = 1e3 * (many[FIRST_BATCH] - few[FIRST_BATCH]) / 198
    return result


def resume(data: Data) -> Result:
    def explain(step: int) -> Figures:
        loader = _packed(open_corpus(), states["step 600,000"])
        return {TIME: milliseconds(partial(loader.explain, step))}

    open_corpus, late = partial(corpus_of, data.large_shards(), 10**10), scaled(600_000)
    saver, states = _packed(open_corpus()), {}
    for name, step in [("step 10", 10), ("step 600,000", late)]:
        saver.seek(step)
        states[name] = saver.state_dict()
    starts = {n: partial(_first_batch, open_corpus, "best_fit", s) for n, s in states.items()}
    steps = {"explain at it": partial(explain, late), "explain before": partial(explain, late - 1)}
    figures = in_turn(starts, ROUNDS) | in_turn(steps, ROUNDS)
    result = Result("Resuming in 10B tokens, and explain at a resumed step", figures, decimals=1)
    result.expect_ratio("step 600,000", "step 10", "under", 1.1, FIRST_BATCH)
    result.expect_ratio("explain before", "explain at it", "under", 3, TIME)
    return result


def saving(data: Data) -> Result:
    """One rank of 1,024 has read few of a blend's sources, but its state has all their cursors."""
    shards, result = data.large_shards(), Result("Saving a blend's state, as one of 1,024 ranks")
    for count in (30, scaled(1000, 60)):
        blend, starts, saves, state = blend_of(shards, count), [], [], None
        for steps in (1, 300, 1, 30):  # Each leg resumes from the one before.
            with _packed(blend, state, rank=700, world_size=1024) as loader:
                starts.append(milliseconds(loader.__next__))
                for _ in range(scaled(steps) - 1):
                    next(loader)
                saves.append(milliseconds(loader.state_dict))
                state = loader.state_dict()
        result.figures[f"{count:,} sources"] = {
            "Slowest state_dict(), ms": max(saves),
            FIRST_BATCH: starts[0],
            "The same at step 301": starts[2],
        }
    result.expect_all("Slowest state_dict(), ms", "under", 50)
    return result
