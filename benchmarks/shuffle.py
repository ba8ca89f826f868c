"""Trains a tiny model on a corpus that is sorted by topic, under both shuffles and under none."""

from typing import Any

import numpy as np
import torch

from benchmarks.harness.data import Data
from benchmarks.harness.result import Result
from benchmarks.harness.sizes import scaled
from tokenfeed import Corpus, Loader

TOPICS, WORDS, VOCAB_SIZE, SEQ_LEN, BATCH_SIZE = 50, 40, 256, 32, 64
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


def curve(corpus: Corpus, shuffle: Any, seed: int) -> list[float]:
    """The loss on fresh text of all topics, after each of `STEPS`."""
    torch.manual_seed(seed)
    embed, head = torch.nn.Embedding(VOCAB_SIZE, 64), torch.nn.Linear(64, VOCAB_SIZE)
    recurrent = torch.nn.GRU(64, 64, batch_first=True)
    optimizer = torch.optim.Adam(torch.nn.ModuleList([embed, recurrent, head]).parameters(), 1e-2)

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        logits = head(recurrent(embed(ids[:, :-1]))[0])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    held_out, found = torch.from_numpy(text(1000, seed=2)).long(), []
    options: dict[str, Any] = dict(shuffle=shuffle, seed=seed, repeat=True, num_batches=STEPS[-1])
    for step, batch in enumerate(
        Loader(corpus, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, **options), 1
    ):
        optimizer.zero_grad()
        torch.autograd.backward(loss_of(batch["input_ids"]))
        optimizer.step()
        if step in STEPS:
            found.append(loss_of(held_out).item())
    return found


def losses(data: Data) -> Result:
    torch.set_num_threads(1)
    result = Result("The loss on sorted data, after so many steps", decimals=3)
    for rows in (1000, 20_000, 120_000, scaled(1_000_000, 150_000)):
        np.save(path := data.folder / f"{rows}.npy", text(rows, seed=1))
        curves = {}
        for shuffle in (True, "blocks", False):
            runs = [curve(Corpus(path), shuffle, seed) for seed in range(SEEDS)]
            curves[shuffle] = np.mean(runs, axis=0)
            figures = dict(zip(map(str, STEPS), curves[shuffle], strict=True))
            result.figures[f"{rows:,} rows, shuffle={shuffle!r}"] = figures
        gap = 100 * max(abs(curves["blocks"] / curves[True] - 1))
        result.expect(f"{rows:,} rows: the largest gap between the shuffles, %", gap, "under", 2)
    return result
