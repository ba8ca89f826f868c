"""examples/megatron_loader.py under megatron-core's own classes, for torchrun on two ranks.

Megatron-LM's training loop is not in that package, and needs a GPU. So `save` restates where that
loop puts an external loader's state.
"""

import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator, initialize_rerun_state_machine
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from megatron.core.utils import get_batch_on_this_cp_rank

from support import shards
from support.helpers import rows_of, take, written
from tokenfeed import Loader

sys.path.append(str(shards.ROOT / "examples"))
from megatron_loader import external_loaders


def start(corpora, folder, context_ranks, iteration=0, validated=0):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(context_parallel_size=context_ranks)
    sizes = dict(seq_length=16, micro_batch_size=2 * context_ranks)  # A global batch is 4 rows.
    args = Namespace(seed=3, save=folder, load=folder, iteration=iteration, **sizes)
    args.consumed_valid_samples = validated
    return args, *(RerunDataIterator(iter(each)) for each in external_loaders(*corpora, args))


def save(args, iterator, iteration):
    folder = Path(args.dataloader_save, f"iter_{iteration:07d}", "mp_rank_00")
    folder.mkdir(parents=True, exist_ok=True)
    name = f"train_dataloader_dprank{parallel_state.get_data_parallel_rank():03d}.pt"
    torch.save({"dataloader_state_dict": iterator.iterable.save_state()}, folder / name)
    dist.barrier()


def check(iterator, reference, steps):
    """Over both ranks, each step has the loss of the reference's whole batch."""
    torch.manual_seed(0)
    model = torch.nn.Embedding(1000, 1000).requires_grad_(False)
    for whole in take(reference, steps):
        batch = get_batch_on_this_cp_rank(next(iterator))
        losses = vocab_parallel_cross_entropy(model(batch["tokens"]), batch["labels"])
        dist.all_reduce(total := (losses * batch["loss_mask"]).sum())
        logits = model(whole["input_ids"]).mT
        expected = torch.nn.functional.cross_entropy(logits, whole["targets"], reduction="sum")
        assert total.item() == pytest.approx(expected.item(), rel=1e-5), rows_of([whole])


def main(folder):
    dist.init_process_group("gloo")
    initialize_rerun_state_machine(mode="disabled")
    documents = shards.counting_documents([30, 9, 61, 14, 5, 40, 77, 2, 12, 90])
    corpora = written(folder / str(dist.get_rank()), *documents).split(3, 1)
    options = dict(seq_len=16, batch_size=4, shuffle="blocks", seed=3, repeat=True)
    references = [Loader(corpus, rank=0, world_size=1, **options) for corpus in corpora]
    args, *iterators = start(corpora, folder, context_ranks=1)
    for iterator, reference in zip(iterators, references, strict=True):
        check(iterator, reference, 5)
    save(args, iterators[0], 5)
    _, *iterators = start(corpora, folder, context_ranks=2, iteration=5, validated=20)
    for iterator, reference in zip(iterators, references, strict=True):
        check(iterator, reference, 5)
    with pytest.raises(FileNotFoundError, match="iter_0000006"):
        start(corpora, folder, context_ranks=1, iteration=6)
    dist.destroy_process_group()
    print("checked")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
