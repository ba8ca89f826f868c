"""Trains a tiny model on a corpus that is sorted by topic, under both shuffles and under none."""

from typing import Any

import numpy as np
import torch

from benchmarks.harness.data import Data
from benchmarks.harness.model import VOCAB_SIZE, Recurrent, curve, shifted
from benchmarks.harness.result import Result
from benchmarks.harness.sizes import scaled
from tokenfeed import Corpus, Loader

TOPICS, WORDS, SEQ_LEN, BATCH_SIZE = 50, 40, 32, 64
STEPS, SEEDS = [scaled(step, step // 25) for step in (25, 50, 100, 200, 400)], scaled(3)


def text(rows: int, seed: int) -> Any:
    """Each topic has its own words, and its own three likely successors of each."""
    rules, chance = np.random.default_rng(0), np.random.default_rng(seed)
    words = np.array([rules.choice(VOCAB_SIZE, WORDS, replace=False) for _ in range(TOPICS)])
    successors = rules.integers(WORDS, size=(TOPICS, WORDS, 3))
    topics = np.arange(rows) * TOPICS // rows
    columns = [chance.integers(WORDS, size=rows)]
    while len(columns) < SEQ_LEN:
        columns.append(successors[topics, columns[-1], chance.integers(3, size=rows)])
    return words[topics[:, None], np.column_stack(columns)].astype(np.uint8)


def curve_of(corpus: Corpus, shuffle: Any, seed: int) -> list[float]:
    """The loss on fresh text of all topics, after each of `STEPS`."""
    options: dict[str, Any] = dict(shuffle=shuffle, seed=seed, repeat=True, num_batches=STEPS[-1])
    loader = Loader(corpus, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, **options)
    held_out = shifted(torch.from_numpy(text(1000, seed=2)).long())
    return curve(
        Recurrent, (shifted(batch["input_ids"]) for batch in loader), held_out, STEPS, seed
    )


def losses(data: Data) -> Result:
    result = Result("The loss on sorted data, after so many steps", decimals=3)
    for rows in (1000, 20_000, 120_000, scaled(1_000_000, 150_000)):
        np.save(path := data.folder / f"{rows}.npy", text(rows, seed=1))
        curves = {}
        for shuffle in (True, "blocks", False):
            runs = [curve_of(Corpus(path), shuffle, seed) for seed in range(SEEDS)]
            curves[shuffle] = np.mean(runs, axis=0)
            figures = dict(zip(map(str, STEPS), curves[shuffle], strict=True))
            result.figures[f"{rows:,} rows, shuffle={shuffle!r}"] = figures
        gap = 100 * max(abs(curves["blocks"] / curves[True] - 1))
        result.expect(f"{rows:,} rows: the largest gap between the shuffles, %", gap, "under", 2)
    return result
