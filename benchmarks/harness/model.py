"""Tiny causal models, for the benchmarks that ask what an order of rows does to the loss."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

VOCAB_SIZE = 256
Batch: TypeAlias = tuple[torch.Tensor, torch.Tensor]  # Inputs and targets.


def shifted(ids: torch.Tensor) -> Batch:
    return ids[:, :-1], ids[:, 1:]


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB_SIZE, 64), nn.Linear(64, VOCAB_SIZE)
        self.layer = nn.GRU(64, 64, batch_first=True)
        self.optimizer = torch.optim.Adam(self.parameters(), 1e-2)

    def forward(self, ids: torch.Tensor) -> Any:
        return self.head(self.layer(self.embed(ids))[0])


class Transformer(nn.Module):
    """It learns its positions, as GPT-2 does. So it can learn a row by heart."""

    def __init__(self, seq_len: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB_SIZE, 64), nn.Linear(64, VOCAB_SIZE)
        self.positions = nn.Parameter(torch.randn(seq_len, 64))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(64, 4, 256, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.mask = nn.Transformer.generate_square_subsequent_mask(seq_len)
        self.optimizer = torch.optim.Adam(self.parameters(), 3e-3)

    def forward(self, ids: torch.Tensor) -> Any:
        states = self.embed(ids) + self.positions
        for layer in self.layers:
            states = layer(states, self.mask, is_causal=True)
        return self.head(states)


def curve(
    make: Callable[[], Recurrent | Transformer],
    batches: Iterable[Batch],
    held_out: Batch,
    steps: Sequence[int],
    seed: int,
) -> list[float]:
    """Trains a new model. It gives the loss on `held_out` after each of `steps`."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    optimizer = (model := make()).optimizer

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    found = []
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        torch.autograd.backward(loss_of(*batch))
        optimizer.step()
        if step in steps:
            found.append(loss_of(*held_out).item())
    return found
