"""Feeds a loop in nanoGPT's style. To use it there, copy `Data` and the four numbered lines.

python examples/nanogpt.py
python examples/nanogpt.py --checkpoint run.pt  # Stop it at any time, and run it again.
python examples/nanogpt.py data/shakespeare_char --vocab-size 65  # With train.bin and val.bin.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import tokenfeed

Pair = tuple[torch.Tensor, torch.Tensor]


class Data:
    """Replaces `get_batch`. Make it after `init_process_group`, with one seed on all ranks."""

    def __init__(
        self,
        folder: str | Path,
        block_size: int,
        batch_size: int,
        device: str = "cpu",
        seed: int = 0,
    ) -> None:
        options: dict[str, Any] = dict(seq_len=block_size, batch_size=batch_size, device=device)
        # With the same rows in every epoch, a model would overfit sooner than under `get_batch`.
        options |= dict(shuffle=True, random_offset=True, repeat=True, ignore_index=-1)
        corpora = {
            s: tokenfeed.Corpus(Path(folder, f"{s}.bin"), dtype="uint16") for s in ("train", "val")
        }
        self.loader = tokenfeed.Loader(corpora["train"], seed=seed, **options)
        # Only rank 0 evaluates. If it took batches from `self.loader`, those would not be trained
        # on, and it would run ahead of the other ranks.
        self.samples = {
            split: tokenfeed.Loader(corpus, rank=0, world_size=1, seed=seed + 1, **options)
            for split, corpus in corpora.items()
        }

    def get_batch(self) -> Pair:
        batch = next(self.loader)
        return batch["input_ids"], batch["targets"]

    def sample(self, split: str, count: int) -> Iterator[Pair]:
        """For `estimate_loss`. It gives the same batches each time."""
        for batch in map(self.samples[split].batch_at, range(count)):
            yield batch["input_ids"], batch["targets"]

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict(unconsumed=1)  # The loop has fetched a batch ahead.


class Bigram(nn.Embedding):
    """Stands in for nanoGPT's model."""

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self(x).mT, y, ignore_index=-1)


def train(folder: Path, vocab_size: int, steps: int, checkpoint: Path | None) -> None:
    torch.manual_seed(0)
    model, first = Bigram(vocab_size, vocab_size), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    data = Data(folder, block_size=32, batch_size=8)
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        data.loader.load_state_dict(saved["data"])  # 1: resume.
        first = saved["step"]
    x, y = data.get_batch()
    for step in range(first, steps + 1):
        if step % 20 == 0:
            with torch.no_grad():
                losses = [model.loss(*pair) for pair in data.sample("val", 4)]  # 2: evaluate.
            print(f"step {step:3}  validation loss {np.mean(losses):.4f}")
            if checkpoint:
                saved = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), step=step)
                saved["data"] = data.state_dict()  # 3: save.
                torch.save(saved, draft := checkpoint.with_suffix(".draft"))
                draft.replace(checkpoint)
        loss = model.loss(x, y)
        x, y = data.get_batch()  # 4: fetch ahead.
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a tiny model as nanoGPT does.")
    parser.add_argument("folder", nargs="?", type=Path, help="by default, made-up data")
    parser.add_argument("--vocab-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--checkpoint", type=Path, help="saved to, and resumed from")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(("train.bin", "val.bin")):  # Each id is 1 or 2 above the last.
            ids = np.random.default_rng(seed).integers(1, 3, 50_000).cumsum() % options.vocab_size
            ids.astype("uint16").tofile(Path(folder, name))
        train(options.folder or Path(folder), options.vocab_size, options.steps, options.checkpoint)


if __name__ == "__main__":
    main()
