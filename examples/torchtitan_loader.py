"""A data loader for torchtitan 0.4. Copy this file, and use it in the function for your config:

    options = dict(eos_id=2, max_num_documents=256)  # And num_mtp_layers, if the model has any.
    config.dataloader = TokenLoader.Config(paths="data/train_*.bin", **options)
    config.validator = Validator.Config(
        steps=20, dataloader=TokenLoader.Config(paths="data/validation_*.bin", **options)
    )

CUDA graphs with varlen attention need `max_num_documents`, the most documents in a microbatch.
torchtitan's own packers close a row at that limit. This one raises, so leave plenty of room.

torchtitan's checkpoints then hold the position, and resume on any number of ranks. Its context
parallelism slices the rows itself, so the Loader gives whole ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

import tokenfeed


class TokenLoader(BaseDataLoader):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        paths: str
        eos_id: int | None = None
        dtype: str | None = None  # For files without a header.
        seed: int = 0
        repeat: bool = True  # The validator sets this.

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        rows, spare = divmod(num_tokens_per_microbatch, max_context_length)
        if spare:
            raise ValueError("a microbatch's tokens must be a multiple of max_context_length.")
        self.max_num_documents = config.max_num_documents
        self.num_mtp_layers = config.num_mtp_layers
        self.loader = tokenfeed.Loader(
            tokenfeed.Corpus(config.paths, eos_id=config.eos_id, dtype=config.dtype),
            seq_len=max_context_length,
            batch_size=rows,
            packing="dense",
            shuffle="blocks",
            seed=config.seed,
            repeat=config.repeat,
            fields=("input_ids", "targets", "position_ids", "attention_mask"),
            rank=dp_rank,
            world_size=dp_world_size,
            pin_memory=torch.cuda.is_available(),
        )

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        for batch in self.loader:
            # torchtitan takes one flat row, in which a document starts wherever a position is 0.
            ids, labels, positions, is_token = (tensor.flatten() for tensor in batch.values())
            documents = int((is_token & (positions == 0)).sum())
            if documents > (self.max_num_documents or documents):
                raise ValueError(
                    f"a microbatch has {documents} documents. Raise max_num_documents from "
                    f"{self.max_num_documents}; your checkpoints will still resume."
                )
            losses, routings = get_mtp_token_counts(
                target_mask=labels >= 0,
                positions=positions,
                padding_mask=~is_token,
                num_mtp_layers=self.num_mtp_layers,
            )
            yield TokenizedTrainingMicrobatch(
                input=ids,
                labels=labels,
                positions=positions,
                padding_mask=~is_token,
                loss_token_counts=losses if self.num_mtp_layers else losses[0],
                routing_token_counts=routings,
            )

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)

    def close(self) -> None:
        self.loader.close()
