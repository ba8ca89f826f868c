"""The padded ESM drop-in beside the original, on 100M protein-like tokens in rows of 65,536."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from originals import ESM, inside, load_esm
from report import Report
from tokenfeed import _synthetic as synthetic
from tokenfeed.compat.esm import DistributedPaddedDataLoader

CLS, PAD, EOS = 0, 1, 2
ARGUMENTS = ("proteins.bin", 65_536, 0, 1, CLS, EOS, PAD)
ROUNDS = 5


def seconds_for_one_pass(make: Callable[..., Any]) -> float:
    """From before the loader is made to its end signal."""
    started = time.perf_counter()
    loader = make(*ARGUMENTS)
    while loader.next_batch().numel():
        pass
    return time.perf_counter() - started


def tokens_in_one_pass(make: Callable[..., Any]) -> int:
    loader, tokens = make(*ARGUMENTS), 0
    while (row := loader.next_batch()).numel():
        tokens += int((row.numpy() != PAD).sum())
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--original", type=Path, default=ESM, help="its dataloading.py")
    original = parser.parse_args().original
    contenders: dict[str, Callable[..., Any]] = {
        "drop-in": partial(DistributedPaddedDataLoader, device="cpu"),
        "drop-in, exact=True": partial(DistributedPaddedDataLoader, device="cpu", exact=True),
    }
    if original.exists():
        contenders["original"] = load_esm(original).DistributedPaddedDataLoader

    with tempfile.TemporaryDirectory() as folder, inside(folder):
        proteins = synthetic.documents(100_000_000, mean_length=310, sigma=0.6, vocab_size=30)
        synthetic.write_llmc(Path(ARGUMENTS[0]), proteins)
        tokens = {name: tokens_in_one_pass(make) for name, make in contenders.items()}
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, make in contenders.items():
                rates[name].append(tokens[name] / seconds_for_one_pass(make) / 1e6)

    report = Report()
    medians = {name: statistics.median(runs) for name, runs in rates.items()}
    for name, runs in rates.items():
        spread = f"({min(runs):,.1f} to {max(runs):,.1f})"
        report.note(f"{name}, {tokens[name]:,} tokens", f"{medians[name]:,.1f}M tokens/s {spread}")
    if "original" in medians:
        ratio = medians["drop-in"] / medians["original"]
        report.check("drop-in / original", f"{ratio:,.0f}", "at least 100", ratio >= 100)
    else:
        print("To compare, pass --original with the path of the speedrun's dataloading.py.")
    report.finish()


if __name__ == "__main__":
    main()
