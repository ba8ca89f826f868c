"""A tiny causal model, for the benchmarks that ask what an order of rows does to the loss."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch

VOCAB_SIZE = 256
Batch: TypeAlias = tuple[torch.Tensor, torch.Tensor]  # Inputs and targets.


def shifted(ids: torch.Tensor) -> Batch:
    return ids[:, :-1], ids[:, 1:]


def curve(
    batches: Iterable[Batch], held_out: Batch, steps: Sequence[int], seed: int
) -> list[float]:
    """Trains a new model. It gives the loss on `held_out` after each of `steps`."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    embed, head = torch.nn.Embedding(VOCAB_SIZE, 64), torch.nn.Linear(64, VOCAB_SIZE)
    recurrent = torch.nn.GRU(64, 64, batch_first=True)
    optimizer = torch.optim.Adam(torch.nn.ModuleList([embed, recurrent, head]).parameters(), 1e-2)

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = head(recurrent(embed(inputs))[0])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    found = []
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        torch.autograd.backward(loss_of(*batch))
        optimizer.step()
        if step in steps:
            found.append(loss_of(*held_out).item())
    return found
