"""For torchrun on two ranks, which share each row."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support import shards
from support.helpers import plain, written
from tokenfeed import ConfigError, ContextParallel, Loader

FIELDS = ("input_ids", "targets", "position_ids", "segment_ids")


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts, dim=1)


class Model(nn.Module):
    """Two layers of attention. `gather` brings in the keys that other ranks have."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(200, 16), nn.Embedding(16, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 48) for _ in range(2))
        self.head = nn.Linear(16, 200)

    def forward(self, batch, gather=lambda tensor: tensor):
        segments, positions = batch["segment_ids"], batch["position_ids"]
        visible = segments[:, :, None] == gather(segments)[:, None]
        visible &= positions[:, :, None] >= gather(positions)[:, None]
        hidden = self.tokens(batch["input_ids"]) + self.positions(positions)
        for layer in self.layers:
            q, k, v = layer(hidden).chunk(3, dim=-1)
            hidden += nn.functional.scaled_dot_product_attention(q, gather(k), gather(v), visible)
        return nn.functional.cross_entropy(self.head(hidden).mT, batch["targets"], reduction="sum")


def check_losses(make, model):
    for layout in ("contiguous", "zigzag", "zigzag_segments"):
        part = ContextParallel(dist.group.WORLD, layout=layout)
        loader = make(packing="best_fit", pad_segments_to=4, context_parallel=part)
        dist.all_reduce(total := sum(model(batch, gathered) for batch in loader))
        # Whole rows, and then each document in a row of its own.
        for options in dict(packing="best_fit", pad_segments_to=4), dict(packing="single"):
            assert total.item() == pytest.approx(sum(map(model, make(**options))).item(), rel=1e-9)


def check_against_megatron(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.utils import get_batch_on_this_cp_rank

    for packing in ("concat", "dense", "greedy", "best_fit", "single"):
        sliced = make(packing=packing, context_parallel=ContextParallel(dist.group.WORLD))
        for whole, batch in zip(make(packing=packing), sliced, strict=True):
            assert plain(get_batch_on_this_cp_rank(whole, dist.group.WORLD)) == plain(batch)


def main(folder):
    dist.init_process_group("gloo")
    own_group, _ = dist.new_subgroups(1)
    documents = shards.counting_documents([3, 9, 16, 1, 5, 40, 7, 2, 12])
    corpus = written(folder / str(dist.get_rank()), *documents)

    def make(process_group=own_group, **options):
        options |= dict(seq_len=16, batch_size=2, fields=FIELDS, shuffle=True, overflow="split")
        return Loader(corpus, process_group=process_group, **options)

    torch.manual_seed(0)
    check_losses(make, Model().double().requires_grad_(False))
    check_against_megatron(make)
    with pytest.raises(ConfigError, match="same data-parallel rank"):
        make(dist.group.WORLD, context_parallel=ContextParallel(dist.group.WORLD))
    dist.destroy_process_group()
    print("checked")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
