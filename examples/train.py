"""Trains a tiny language model in a plain loop, alone or under torchrun.

python examples/train.py
python examples/train.py --checkpoint run.pt  # Stop it at any time, and run it again.
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train.py
python examples/train.py 'shards/*.bin' --eos-id 2 --vocab-size 33
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import tokenfeed

SEQ_LEN = 64


class TinyModel(nn.Module):
    """One transformer layer, in which a token sees only the earlier ones of its own document."""

    def __init__(self, vocab_size: int, width: int = 64) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(SEQ_LEN, width)
        self.layer = nn.TransformerEncoderLayer(width, 1, 2 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        segments = batch["segment_ids"]
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        logits: torch.Tensor = self.head(self.layer(hidden, ~visible))
        return logits


def write_counting_shard(folder: str, eos_id: int) -> Path:
    """Documents that count upwards from a random id: something that is quick to learn."""
    random = np.random.default_rng(0)
    starts, lengths = random.integers(3, 30, 5000), random.integers(3, 34, 5000)
    documents = [[*range(s, s + n), eos_id] for s, n in zip(starts, lengths, strict=True)]
    np.save(path := Path(folder, "counting.npy"), np.concatenate(documents).astype("uint8"))
    return path


def train(corpus: tokenfeed.Corpus, vocab_size: int, steps: int, checkpoint: Path | None) -> None:
    torch.manual_seed(0)
    network = TinyModel(vocab_size)
    model = nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = tokenfeed.Loader(
        corpus,
        seq_len=SEQ_LEN,
        batch_size=16 // int(os.environ.get("WORLD_SIZE", 1)),
        packing="best_fit",
        shuffle=True,
        repeat=True,
        num_batches=steps,
        fields=("input_ids", "targets", "position_ids", "segment_ids", "num_targets"),
    )
    parts: dict[str, Any] = {"network": network, "optimizer": optimizer, "loader": loader}
    if checkpoint and checkpoint.exists():  # Under any number of ranks.
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    for batch in loader:
        logits, targets = model(batch).flatten(0, 1), batch["targets"].flatten()
        # This rank's part of the mean over the global batch.
        loss = nn.functional.cross_entropy(logits, targets, reduction="sum") / batch["num_targets"]
        optimizer.zero_grad()
        (loss * loader.world_size).backward()  # DDP divides gradients by the world size.
        optimizer.step()
        if loader.step == 1 or loader.step % 10 == 0:
            total = loss.detach()
            if dist.is_initialized():
                dist.all_reduce(total)
            if loader.rank == 0:
                print(f"step {loader.step:3}  loss {total:.3f}")
            if loader.rank == 0 and checkpoint:
                draft = checkpoint.with_suffix(".draft")
                torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
                draft.replace(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a tiny language model.")
    parser.add_argument("paths", nargs="*", help="shards; by default, made-up data")
    parser.add_argument("--eos-id", type=int, default=2)
    parser.add_argument("--vocab-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--checkpoint", type=Path, help="saved to, and resumed from")
    options = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        paths = options.paths or write_counting_shard(folder, options.eos_id)
        corpus = tokenfeed.Corpus(paths, eos_id=options.eos_id, vocab_size=options.vocab_size)
        train(corpus, options.vocab_size, options.steps, options.checkpoint)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
