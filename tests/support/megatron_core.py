"""Builds the real megatron-core's datasets from the arguments of build_loaders."""

import importlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def build_datasets(
    data_path: list[Any],
    *,
    seq_len: int,
    num_samples: Any,
    split: str,
    seed: int,
    cache_dir: Path | None = None,
    eod_id: int | None = None,
    reset_position_ids: bool = False,
    eod_mask_loss: bool = False,
    **_: Any,
) -> Any:
    """It always writes a cache: in `cache_dir`, or else beside the data."""
    gpt, builder, utils = (
        importlib.import_module(f"megatron.core.datasets.{name}")
        for name in ("gpt_dataset", "blended_megatron_dataset_builder", "utils")
    )
    config = gpt.GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_len,
        blend=utils.get_blend_from_list(list(map(str, data_path))),
        split=split,
        path_to_cache=cache_dir and str(cache_dir),
        tokenizer=SimpleNamespace(eod=eod_id, vocab_size=None, unique_identifiers="none"),
        reset_position_ids=reset_position_ids,
        reset_attention_mask=False,
        eod_mask_loss=eod_mask_loss,
        create_attention_mask=False,
    )
    sizes = list(num_samples)
    return builder.BlendedMegatronDatasetBuilder(
        gpt.GPTDataset, sizes, lambda: True, config
    ).build()
