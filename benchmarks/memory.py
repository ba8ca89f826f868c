"""Memory over a long run, as the corpus grows, and in a large blend.

Private memory is the peak of anonymous memory. The kernel's page tables come on top: they grow to
0.2% of the mapped bytes that a process has touched, which is why the core limits what it maps.
"""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness.data import BATCH, EOS, VOCAB_SIZE, Data, corpus_of, loader_of
from benchmarks.harness.process import isolated, megabytes, peaks_by_part, watching_peaks
from benchmarks.harness.result import Figures, Result
from benchmarks.harness.sizes import scaled
from tokenfeed import Blend, Corpus, Loader


def _peaks_by_tenth(shards: list[Path], io: str, batches: int, field: str) -> list[float]:
    endless = Blend({"all": (Corpus(shards, eos_id=EOS, io=io), 1)})
    with loader_of(endless, packing="best_fit") as loader:
        return peaks_by_part(loader, batches, field, parts=10, every=100)


def growth(data: Data) -> Result:
    def peaks(paths: list[Path], io: str, batches: int, field: str) -> list[float]:
        return isolated(partial(_peaks_by_tenth, paths, io, scaled(batches), field), fresh=True)

    shards, result = data.large_shards(10), Result("Peak memory, in MB")
    for name, io, field in [("private", "mmap", "RssAnon"), ("resident", "pread", "VmRSS")]:
        small = max(peaks(shards[:1], io, 100_000, field))
        first, *_, last = peaks(shards, io, 1_000_000, field)
        row = f"{io}, {name}"
        result.figures[row] = {"50M tokens": small, "500M tokens": first, "1M batches on": last}
        result.expect(f"{row}: 500M / 50M tokens", first / small, "under", 1.05)
        result.expect(f"{row}: after / before a million batches", last / first, "under", 1.05)
    return result


def _gained(make: Callable[[], Loader], batches: int) -> float:
    """The most that a loader adds at any moment, also while it packs a window."""
    before = megabytes("RssAnon")
    gauge = {"gained": lambda: megabytes("RssAnon") - before}
    with watching_peaks(gauge, 0.005) as peaks, make() as loader:
        for _ in itertools.islice(loader, batches):
            pass
    return peaks["gained"]


def shapes(data: Data) -> Result:
    """The corpora that take the most: of many files, and of very short documents."""

    def of_length(tokens: int) -> list[Path]:
        document = np.array([*[VOCAB_SIZE - 1] * (tokens - 1), EOS], np.uint16)
        return data.llmc(f"of_{tokens}", [np.tile(document, data.size // tokens)])

    def loader(paths: list[Path], packing: str) -> Loader:
        # With a document in each row, it takes this many rows to get through as many tokens.
        options = {"seq_len": 1, "batch_size": BATCH} if packing == "single" else {}
        return loader_of(Corpus(paths, eos_id=EOS), packing=packing, repeat=True, **options)

    ones, shards = of_length(1), data.llmc("shards", np.array_split(data.mapped(), 1000))
    cases = {
        "one file": (data.llmc("whole", [data.mapped()]), "best_fit", 59),
        "1,000 files": (shards, "best_fit", 150),
        "documents of 10 tokens": (of_length(10), "best_fit", 100),
        **{f"documents of 1 token, {p}": (ones, p, 450) for p in ("greedy", "best_fit", "single")},
    }
    result = Result("The private memory that a loader adds over 70M tokens, in MB")
    for name, (paths, packing, bound) in cases.items():
        result.figures[name] = figures = {
            column: isolated(
                partial(_gained, partial(loader, times * paths, packing), scaled(4300))
            )
            for column, times in [("250M tokens", 1), ("2.5B tokens", 10)]
        }
        result.expect(name, max(figures.values()), "under", bound)
    return result


def _run_blend(shards: list[Path], io: str) -> Figures:
    before = peak = megabytes("RssAnon")
    sources = {
        f"source {i}": (Corpus(shards[i % len(shards)], eos_id=EOS, io=io), 1.0)
        for i in range(scaled(2000))
    }
    fields = ("input_ids", "targets", "source_ids")
    used = np.zeros(len(sources), int)
    with loader_of(Blend(sources), packing="best_fit", fields=fields) as loader:
        while used.min() < 20:
            np.add.at(used, next(loader)["source_ids"].numpy(), 1)
            peak = max(peak, megabytes("RssAnon"))
        loader.state_dict()
        return {
            "Private MB": max(peak, megabytes("RssAnon")),
            "Of which Python and torch": before,
            "Besides, the kernel's page tables": megabytes("VmPTE"),
        }


def blend(data: Data) -> Result:
    shards, result = data.large_shards(10), Result("A blend of 2,000 sources of 50M tokens")
    for io in ("mmap", "pread"):
        result.figures[io] = isolated(partial(_run_blend, shards, io), fresh=True)
    result.expect_all("Private MB", "under", 500)
    return result


def _added_page_tables(shards: list[Path]) -> dict[str, Figures]:
    before, grown = megabytes("VmPTE"), {}
    with loader_of(corpus_of(shards, scaled(1500 * 10**9))) as loader:
        for name, count in [("30,000 batches", 30_000), ("300,000 batches", 270_000)]:
            for _ in range(scaled(count)):
                next(loader)
            grown[name] = {"MiB": (megabytes("VmPTE") - before) * 1e6 / 2**20}
    return grown


def page_tables(data: Data) -> Result:
    figures = isolated(partial(_added_page_tables, data.large_shards(10)), fresh=True)
    result = Result("The page tables that a shuffled run over 1.5T tokens adds", figures)
    result.expect("MiB in the end", result.get("300,000 batches", "MiB"), "under", 257)
    return result
