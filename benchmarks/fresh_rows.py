"""Trains tiny models for many epochs on a short text, with and without new rows in each."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks import SAMPLES
from benchmarks.harness.data import Data
from benchmarks.harness.model import Batch, Recurrent, Transformer, curve, shifted
from benchmarks.harness.result import Result
from benchmarks.harness.sizes import scaled
from benchmarks.prepare.running import TOKENIZER
from tokenfeed import Corpus, Loader

SHAKESPEARE = SAMPLES / "shards" / "tiny_shakespeare_train.bin"  # In GPT-2's tokens.
CHARACTERS = 50_000  # To train on. As many after them are held out.
SEQ_LEN, BATCH_SIZE, SEEDS = 64, 12, 2  # The shape is that of nanoGPT's run for CPUs.
STEPS = [scaled(step) for step in (250, 500, 1000, 2000)]


def rows(path: Path, seed: int, *, random_offset: bool) -> Iterator[Batch]:
    options: dict[str, Any] = dict(seq_len=SEQ_LEN, batch_size=BATCH_SIZE, num_batches=STEPS[-1])
    options |= dict(shuffle=True, seed=seed, repeat=True, random_offset=random_offset)
    for batch in Loader(Corpus(path), fields=("input_ids", "targets"), **options):
        yield batch["input_ids"], batch["targets"]


def windows(path: Path, seed: int) -> Iterator[Batch]:
    text, chance = torch.from_numpy(np.load(path)).long(), torch.Generator().manual_seed(seed)
    for _ in range(STEPS[-1]):
        starts = torch.randint(len(text) - SEQ_LEN, (BATCH_SIZE, 1), generator=chance)
        yield shifted(text[starts + torch.arange(SEQ_LEN + 1)])


def losses(data: Data) -> Result:
    if not SHAKESPEARE.exists():
        return Result(f"Fresh rows: skipped, as there is no {SHAKESPEARE}")
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            TOKENIZER, local_files_only=True
        )
    except OSError:
        return Result(f"Fresh rows: skipped, as there is no local copy of {TOKENIZER}'s tokenizer")
    ids = np.fromfile(SHAKESPEARE, np.uint16).tolist()
    text = np.frombuffer(tokenizer.decode(ids).encode(), np.uint8)
    np.save(path := data.folder / "train.npy", text[:CHARACTERS])
    rest = torch.tensor(text[CHARACTERS : 2 * CHARACTERS]).long()
    held_out = shifted(rest.unfold(0, SEQ_LEN + 1, SEQ_LEN))
    orders = {
        "the same rows": partial(rows, random_offset=False),
        "random_offset": partial(rows, random_offset=True),
        "random windows": partial(windows),
    }
    epochs = [f"{step * BATCH_SIZE * SEQ_LEN / CHARACTERS:.1f}" for step in STEPS]
    result = Result("The validation loss on 50,000 characters, after so many epochs", decimals=3)
    models: dict[str, Any] = {"transformer": partial(Transformer, SEQ_LEN), "GRU": Recurrent}
    for model, name, seed in itertools.product(models, orders, range(SEEDS)):
        found = curve(models[model], orders[name](path, seed), held_out, STEPS, seed)
        result.figures[f"{model}, {name} (seed {seed})"] = dict(zip(epochs, found, strict=True))
    return result
