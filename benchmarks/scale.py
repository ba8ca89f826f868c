"""Fill, start-up, saving and resuming as the corpus grows. The page cache is warm."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from report import Report
from tokenfeed import Blend, Corpus, Loader
from tokenfeed._tools import synthetic

SHARD_TOKENS = 50_000_000
ROUNDS = 21


def write_shards(folder: str, count: int) -> list[Path]:
    return [
        synthetic.write_llmc(
            Path(folder, f"{seed}.bin"),
            synthetic.documents(SHARD_TOKENS, mean_length=700, vocab_size=50257, seed=seed),
        )
        for seed in range(count)
    ]


def corpus_of(shards: list[Path], tokens: int) -> Corpus:
    """Repeats the shards until there are that many tokens."""
    paths = itertools.islice(itertools.cycle(shards), tokens // SHARD_TOKENS)
    return Corpus(list(paths), eos_id=synthetic.EOS_ID)


def loader_of(data: Corpus | Blend, packing: str = "best_fit", **options: Any) -> Loader:
    return Loader(data, seq_len=2048, batch_size=8, packing=packing, shuffle=True, **options)


def first_batch_ms(open_corpus: Callable[[], Corpus], packing: str, state: Any = None) -> float:
    """From before the files are opened."""
    started = time.perf_counter()
    with loader_of(open_corpus(), packing) as loader:
        if state is not None:
            loader.load_state_dict(state)
        next(loader)
        return 1e3 * (time.perf_counter() - started)


def medians_in_turn(*trials: Callable[[], float]) -> list[float]:
    rounds = [[trial() for trial in trials] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def measure_fill(report: Report, shards: list[Path]) -> None:
    loader = loader_of(corpus_of(shards, 250_000_000))
    for _ in loader:
        pass
    stats = loader.stats()
    fill = stats["tokens"] / (stats["tokens"] + stats["padding"])
    report.check("best_fit's fill, 250M tokens", f"{fill:.3%}", "at least 99.9%", fill >= 0.999)
    lost = 250_000_000 - stats["tokens"]
    report.check("tokens lost", str(lost), "0", lost == 0)


def measure_start(report: Report, shards: list[Path]) -> None:
    def sparse(tokens: int) -> Callable[[], Corpus]:
        with (path := shards[0].with_name(f"sparse-{tokens}.bin")).open("xb") as file:
            file.truncate(2 * tokens)
        return partial(Corpus, path, dtype="uint16")

    repeated: list[Callable[[], Corpus]] = [partial(corpus_of, shards, n) for n in (10**8, 10**10)]
    for packing, files, corpora in [
        ("best_fit", "2 and 200 files", repeated),
        ("concat", "one sparse file", [sparse(10**8), sparse(10**10)]),
    ]:
        small, large = medians_in_turn(*(partial(first_batch_ms, c, packing) for c in corpora))
        report.note(f"first batch, {packing}, {files}", f"{small:.1f} and {large:.1f} ms")
        report.check("  10B / 100M tokens", f"{large / small:.2f}", "under 2", large < 2 * small)

    # concat plans nothing, so this shows the cost of validating each file's header.
    small, large = medians_in_turn(*(partial(first_batch_ms, c, "concat") for c in repeated))
    report.note("first batch, concat, 2 and 200 files", f"{small:.1f} and {large:.1f} ms")
    report.note("  each further file", f"{1e3 * (large - small) / 198:.0f} µs")


def measure_resume(report: Report, shards: list[Path]) -> None:
    open_corpus = partial(corpus_of, shards, 10**10)
    loader = loader_of(open_corpus())
    trials = []
    for step in (10, 600_000):
        loader.seek(step)
        trials.append(partial(first_batch_ms, open_corpus, "best_fit", loader.state_dict()))
    early, late = medians_in_turn(*trials)
    report.note("resume at steps 10 and 600,000 of 10B tokens", f"{early:.1f} and {late:.1f} ms")
    report.check("  late / early", f"{late / early:.2f}", "1, within 10%", late < 1.1 * early)


def milliseconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - started)


def measure_step_back(report: Report, shards: list[Path]) -> None:
    (saver := loader_of(corpus_of(shards, 10**10))).seek(600_000)

    def explain_ms(step: int) -> float:
        (loader := loader_of(corpus_of(shards, 10**10))).load_state_dict(saver.state_dict())
        return milliseconds(partial(loader.explain, step))

    here, back = medians_in_turn(partial(explain_ms, 600_000), partial(explain_ms, 599_999))
    report.note("explain at a resumed step and the one before", f"{here:.1f} and {back:.1f} ms")
    report.check("  before / at", f"{back / here:.2f}", "under 3", back < 3 * here)


def measure_saving(report: Report, shards: list[Path]) -> None:
    """One rank of 1,024 has read few of a blend's sources, but its state has all their cursors."""
    corpora = [corpus_of(shards, tokens) for tokens in (10**8, 10**9)]
    for count in (30, 1000):
        blend = Blend({str(i): (corpora[i % 2], 1 / (1 + i)) for i in range(count)})
        make = partial(loader_of, blend, rank=700, world_size=1024)
        starts, saves, state = [], [], None
        for steps in (1, 300, 1, 30):  # Each leg resumes from the one before.
            with make() as loader:
                if state is not None:
                    loader.load_state_dict(state)
                starts.append(milliseconds(loader.__next__))
                for _ in range(steps - 1):
                    next(loader)
                saves.append(milliseconds(loader.state_dict))
                state = loader.state_dict()
        label, slowest = f"slowest state_dict(), 1,024 ranks, {count:,} sources", max(saves)
        report.check(label, f"{slowest:.1f} ms", "under 50", slowest < 50)
        report.note("  first batch at steps 0 and 301", f"{starts[0]:.0f} and {starts[2]:.0f} ms")


def main() -> None:
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        shards = write_shards(folder, 5)
        measure_fill(report, shards)
        measure_start(report, shards)
        measure_resume(report, shards)
        measure_step_back(report, shards)
        measure_saving(report, shards)
    report.finish()


if __name__ == "__main__":
    main()
