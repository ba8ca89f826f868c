"""`tokenfeed prepare` beside the bare tokenizer's batch call, and its memory at two input sizes."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from memory_use import family, megabytes
from report import Report

TOKENIZER = "openai-community/gpt2"
DOCUMENTS = 30_000
ROUNDS = 3


def make_texts(tokenizer: Any) -> list[str]:
    """Words of the vocabulary at Zipf's frequencies, in documents of log-normal length."""
    random = np.random.default_rng(0)
    words = np.array([tokenizer.decode([id]) for id in range(256, len(tokenizer) - 1)], object)
    chances = 1 / np.arange(10, len(words) + 10)
    lengths = random.lognormal(5.6, 1, DOCUMENTS).astype(int) + 1
    chosen = random.choice(words, int(lengths.sum()), p=chances / chances.sum())
    return ["".join(part) for part in np.split(chosen, np.cumsum(lengths)[:-1])]


def bare_rate(tokenizer: Any, texts: list[str]) -> float:
    """Its fastest call, on all cores, on text in memory; the ids aren't even fetched."""
    started, tokens = time.perf_counter(), 0
    for first in range(0, len(texts), 1000):
        batch = tokenizer.backend_tokenizer.encode_batch_fast(texts[first : first + 1000])
        tokens += sum(map(len, batch)) + len(batch)
    return tokens / (time.perf_counter() - started)


def prepare(path: Path, *, watch_memory: bool = False) -> tuple[float, float, float]:
    """Tokens/s from opening the input to the manifest, the seconds before that, and peak MB."""
    with tempfile.TemporaryDirectory() as out:
        program = Path(sys.executable).with_name("tokenfeed")
        command = [str(program), "prepare", str(path), "--out", out]
        started, peak = time.perf_counter(), 0.0
        with subprocess.Popen(
            [*command, "--tokenizer", TOKENIZER], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            while watch_memory and process.poll() is None:
                peak = max(peak, megabytes(family(process.pid), "Pss_Anon"))
                time.sleep(0.05)
            printed = process.communicate()[0].decode().replace(",", "")
    if (found := re.search(r"([\d.]+) s (\d+) tokens/s", printed)) is None:
        sys.exit(printed)
    return float(found[2]), time.perf_counter() - started - float(found[1]), peak


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    texts = make_texts(tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        lines = [json.dumps({"text": text}) + "\n" for text in texts]
        small.write_text("".join(lines[: DOCUMENTS // 10]))
        large.write_text("".join(lines))
        size = large.stat().st_size / 1e6
        runs = [(bare_rate(tokenizer, texts), *prepare(large)) for _ in range(ROUNDS)]
        peaks = [prepare(path, watch_memory=True)[2] for path in (small, large)]

    bare, ours, start, _ = map(statistics.median, zip(*runs, strict=True))
    report = Report()
    report.note("bare encode_batch_fast", f"{bare / 1e6:.2f}M tokens/s")
    report.note(f"prepare, {size:.0f} MB of JSON Lines", f"{ours / 1e6:.2f}M tokens/s")
    report.note("imports, loading the tokenizer and exit", f"{start:.1f} s")
    report.check("prepare / bare", f"{ours / bare:.2f}", "at least 0.85", ours >= 0.85 * bare)
    report.note("private memory at 1 and 10 times the input", "{:.0f} and {:.0f} MB".format(*peaks))
    report.check(
        "its growth", f"{peaks[1] / peaks[0]:.2f}", "at most 1.05", peaks[1] <= 1.05 * peaks[0]
    )
    report.finish()


if __name__ == "__main__":
    main()
