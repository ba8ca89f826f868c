"""Data for Megatron-LM's `--dataloader-type external`. Copy it, and in pretrain_gpt.py write:

    def train_valid_test_datasets_provider(sizes, vp_stage=None):
        train, validation = tokenfeed.Corpus("data/web_text_document").split(999, 1)
        return *external_loaders(train, validation, get_args()), None

Also pass `--no-create-attention-mask-in-dataloader`. Megatron's checkpoints then save the position,
and resume on any number of ranks. Its context parallelism slices the rows itself. Interleaved
(virtual) pipelines are not supported.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state

import tokenfeed


class ExternalLoader:
    def __init__(self, data: tokenfeed.Corpus | tokenfeed.Blend, args: Namespace) -> None:
        self.loader = tokenfeed.Loader(
            data,
            seq_len=args.seq_length,
            batch_size=args.micro_batch_size,
            shuffle="blocks",
            seed=args.seed,
            repeat=True,
            fields=("input_ids", "targets", "loss_weights", "position_ids"),
            # Without the ranks of context parallelism, as those must get the same rows.
            process_group=parallel_state.get_data_parallel_group(with_context_parallel=False),
            pin_memory=torch.cuda.is_available(),
        )

    def __iter__(self) -> "ExternalLoader":
        return self

    def __next__(self) -> dict[str, torch.Tensor]:
        batch = next(self.loader)
        return {
            "tokens": batch["input_ids"],
            "labels": batch["targets"].clamp_(min=0),  # Megatron goes by the mask alone.
            "loss_mask": batch["loss_weights"],
            "position_ids": batch["position_ids"],
        }

    def save_state(self) -> dict[str, Any]:
        return self.loader.state_dict()


def external_loaders(
    train: tokenfeed.Corpus | tokenfeed.Blend, validation: tokenfeed.Corpus, args: Namespace
) -> tuple[ExternalLoader, ExternalLoader]:
    """Megatron has loaded its checkpoint by now, so `args` says how far the run has come."""
    if getattr(args, "virtual_pipeline_model_parallel_size", None):
        raise ValueError("Megatron can't save an external loader's state with virtual pipelines.")
    training, validating = ExternalLoader(train, args), ExternalLoader(validation, args)
    if args.save:
        args.dataloader_save = str(Path(args.save, "data"))  # This makes Megatron call save_state.
    if args.iteration:
        # Each data-parallel rank has saved the same state, so rank 0's serves them all.
        folder = Path(args.load, "data", f"iter_{args.iteration:07d}")
        paths = sorted(folder.rglob("train_dataloader_dprank000.pt"))
        if not paths:
            raise FileNotFoundError(f"{folder} has no state of the data for this checkpoint.")
        training.loader.load_state_dict(torch.load(paths[0])["dataloader_state_dict"])
    loader = validating.loader
    loader.seek(args.consumed_valid_samples // (loader.batch_size * loader.world_size))
    return training, validating
