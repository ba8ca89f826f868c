"""Memory over a long run, as the corpus grows, and in a large blend."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from memory_use import megabytes
from report import Report
from scale import corpus_of, loader_of, write_shards
from tokenfeed import Blend, Corpus, Loader
from tokenfeed._tools import synthetic


def held(field: str) -> float:
    return megabytes([os.getpid()], field, "status")


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def peaks_by_tenth(shards: list[Path], io: str, batches: int, field: str) -> list[float]:
    corpus = Corpus(shards, eos_id=synthetic.EOS_ID, io=io)
    peaks = [0.0] * 10
    with loader_of(Blend({"all": (corpus, 1)})) as loader:
        for step in range(batches):
            next(loader)
            if step % 100 == 0:
                peaks[10 * step // batches] = max(peaks[10 * step // batches], held(field))
    return peaks


def measure_growth(report: Report, shards: list[Path]) -> None:
    for io, field, what in [("mmap", "RssAnon", "private"), ("pread", "VmRSS", "resident")]:
        small = max(in_fresh_process(peaks_by_tenth, shards[:1], io, 100_000, field))
        first, *_, last = in_fresh_process(peaks_by_tenth, shards, io, 1_000_000, field)
        for label, before, after in [
            ("at 50M and 500M tokens", small, first),
            ("over a million batches", first, last),
        ]:
            figure = f"{before:.0f}, {after:.0f} MB"
            report.check(f"{what} memory {label}, {io}", figure, "within 5%", after < 1.05 * before)


def run_blend(shards: list[Path], io: str) -> tuple[float, float, float]:
    """Private memory before a blend of 2,000 and at its peak, then the page tables."""
    before = peak = held("RssAnon")
    sources = {
        f"source {i}": (Corpus(shards[i % len(shards)], eos_id=synthetic.EOS_ID, io=io), 1.0)
        for i in range(2000)
    }
    fields = ("input_ids", "targets", "source_ids")
    used = np.zeros(len(sources), int)
    with Loader(
        Blend(sources), seq_len=2048, batch_size=8, packing="best_fit", shuffle=True, fields=fields
    ) as loader:
        while used.min() < 20:
            np.add.at(used, next(loader)["source_ids"].numpy(), 1)
            peak = max(peak, held("RssAnon"))
        loader.state_dict()
        return before, max(peak, held("RssAnon")), held("VmPTE")


def measure_blend(report: Report, shards: list[Path]) -> None:
    for io in ("mmap", "pread"):
        before, peak, tables = in_fresh_process(run_blend, shards, io)
        label = f"private memory, blend of 2,000 x 50M tokens, {io}"
        report.check(label, f"{peak:,.0f} MB", "under 500", peak < 500)
        report.note("  of which Python and torch", f"{before:,.0f} MB")
        report.note("  besides, the kernel's page tables", f"{tables:,.0f} MB")


def page_tables_by_batches(shards: list[Path]) -> list[float]:
    """What a shuffled run over 1.5T tokens has added after 30,000 batches, and after 300,000."""
    before, grown = held("VmPTE"), []
    with loader_of(corpus_of(shards, 1500 * 10**9), "concat") as loader:
        for count in (30_000, 270_000):
            for _ in range(count):
                next(loader)
            grown.append((held("VmPTE") - before) * 1e6 / 2**20)
    return grown


def measure_page_tables(report: Report, shards: list[Path]) -> None:
    early, late = in_fresh_process(page_tables_by_batches, shards)
    label = "page tables, 1.5T tokens, 30,000 and 300,000 batches"
    report.check(label, f"{early:.0f}, {late:.0f} MiB", "under 257", late < 257)


def main() -> None:
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        shards = write_shards(folder, 10)
        measure_growth(report, shards)
        measure_blend(report, shards)
        measure_page_tables(report, shards)
    report.finish()


if __name__ == "__main__":
    main()
