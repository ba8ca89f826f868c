"""A data loader for torchtitan 0.4. Copy this file, and use it in the function for your config:

    options = dict(eos_id=2, max_num_documents=256)  # And num_mtp_layers, if the model has any.
    blend = {"web": ("data/web_*.bin", 0.7), "code": ("data/code_*.bin", 0.3)}
    config.dataloader = TokenLoader.Config(paths=blend, **options)
    config.validator = Validator.Config(
        steps=20, dataloader=TokenLoader.Config(paths="data/validation_*.bin", **options)
    )

torchtitan's checkpoints then hold the position, and resume on any number of ranks. Its context
parallelism slices the rows itself, so the Loader gives whole ones.

CUDA graphs with varlen attention need `max_num_documents`, the most documents in a microbatch.
If you set it, each rank reads its share of the whole run before the first step. If the limit is
too low, the error gives the one that the run needs.
"""

import inspect
import logging
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts
from torchtitan.trainer import Trainer

import tokenfeed

logger = logging.getLogger(__name__)


class TokenLoader(BaseDataLoader):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        # A blend has paths and a weight for each name.
        paths: str | dict[str, tuple[str, float]] = field(repr=False)
        eos_id: int | None = None
        bos_id: int | None = None
        dtype: str | None = None  # For files without a header.
        storage_options: dict[str, Any] | None = field(default=None, repr=False)
        seed: int = 0
        repeat: bool = True  # The validator sets this.
        read_ahead: bool = True  # If false, too many documents are an error only when they come.

        def __post_init__(self) -> None:
            BaseDataLoader.Config.__post_init__(self)
            if isinstance(self.paths, dict) and not self.repeat:
                raise ValueError(
                    "a blend has no end. Leave repeat out, and give a validator its steps."
                )

        def to_dict(self) -> dict[str, Any]:
            """torchtitan writes this to its logs, so it must hold no keys, nor a signed URL."""
            logged: dict[str, Any] = BaseDataLoader.Config.to_dict(self)
            del logged["paths"], logged["storage_options"]
            return logged

        def open(self) -> tokenfeed.Corpus | tokenfeed.Blend:
            corpus = partial(
                tokenfeed.Corpus,
                eos_id=self.eos_id,
                bos_id=self.bos_id,
                dtype=self.dtype,
                storage_options=self.storage_options,
            )
            if not isinstance(self.paths, dict):
                return corpus(self.paths)
            return tokenfeed.Blend(
                {name: (corpus(paths), weight) for name, (paths, weight) in self.paths.items()}
            )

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
        self.config = config
        self.max_num_documents = config.max_num_documents
        self.make_loader = partial(
            tokenfeed.Loader,
            config.open(),
            seq_len=max_context_length,
            batch_size=rows,
            packing="dense",
            shuffle="blocks",
            seed=config.seed,
            repeat=config.repeat,
            rank=dp_rank,
            world_size=dp_world_size,
        )
        self.loader = self.make_loader(
            fields=("input_ids", "targets", "position_ids", "attention_mask", "cu_seqlens"),
            pin_memory=torch.cuda.is_available(),
        )

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        if self.max_num_documents and self.config.read_ahead and (left := self.microbatches_left()):
            self.check_limit(self.most_documents(left))
        for batch in self.loader:
            self.check_limit(count_documents(batch))
            # torchtitan takes one flat row, in which a document starts wherever a position is 0.
            ids, labels, positions, is_token, _ = (tensor.flatten() for tensor in batch.values())
            losses, routings = get_mtp_token_counts(
                target_mask=labels >= 0,
                positions=positions,
                padding_mask=~is_token,
                num_mtp_layers=self.config.num_mtp_layers,
            )
            yield TokenizedTrainingMicrobatch(
                input=ids,
                labels=labels,
                positions=positions,
                padding_mask=~is_token,
                loss_token_counts=losses if self.config.num_mtp_layers else losses[0],
                routing_token_counts=routings,
            )

    def microbatches_left(self) -> int:
        """torchtitan doesn't tell a loader how long the run is, so this asks the calling Trainer.

        For a validator's loader it is 0. That one gives the same microbatches every time, so too
        many documents show in the first validation.
        """
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            caller = frame.f_locals.get("self")
            if isinstance(caller, Trainer) and caller.dataloader is self:
                steps = caller.config.training.steps - caller.engine.num_completed_steps
                return int(steps * caller.gradient_accumulation_steps * caller.num_pp_microbatches)
        return 0

    def most_documents(self, microbatches: int) -> int:
        """The most that any rank has in one of its next microbatches."""
        logger.info(f"Reading {microbatches:,} microbatches ahead, to check max_num_documents")
        with self.make_loader(fields=("attention_mask", "cu_seqlens")) as ahead:
            ahead.load_state_dict(self.loader.state_dict())
            batches = zip(range(microbatches), ahead, strict=False)
            most = max((count_documents(batch) for _, batch in batches), default=0)
        of_ranks = [0] * dist.get_world_size()
        dist.all_gather_object(of_ranks, most)
        return max(of_ranks)

    def check_limit(self, documents: int) -> None:
        if self.max_num_documents and documents > self.max_num_documents:
            raise ValueError(
                f"a microbatch has {documents} documents. Raise max_num_documents from "
                f"{self.max_num_documents} to at least that; your checkpoints will still resume."
            )

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)

    def close(self) -> None:
        self.loader.close()


def count_documents(batch: dict[str, Any]) -> int:
    """The segments that are not padding."""
    starts = batch["cu_seqlens"].numpy()[:-1]
    return int(batch["attention_mask"].numpy().take(starts).sum())
