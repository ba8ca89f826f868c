"""megatron-core's GPT samples, bit for bit."""

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

from tokenfeed import _core
from tokenfeed._base import ConfigError, check
from tokenfeed._run import Contents
from tokenfeed._settings import Device
from tokenfeed._torch import Delivery, Ranks
from tokenfeed.compat._feeding import settings_for
from tokenfeed.compat._megatron import order
from tokenfeed.compat._megatron.loader import Batching, SampleLoader, checked

__all__ = ["build_loaders"]

_KEYS = {
    "tokens": "input_ids",
    "labels": "targets",
    "loss_mask": "loss_weights",
    "position_ids": "position_ids",
}
_SURPLUS = 0.005


def build_loaders(
    data_path: Any,
    *,
    seq_len: int,
    batch_size: int,
    num_samples: Sequence[int | None],
    split: str,
    seed: int,
    consumed_samples: int = 0,
    eod_id: int | None = None,
    reset_position_ids: bool = False,
    eod_mask_loss: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    device: Device = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> tuple[SampleLoader | None, SampleLoader | None, SampleLoader | None]:
    """The training, validation and test loaders; None for a split with no share.

    Args:
        data_path: A prefix, a list of them, or a list in which each follows its weight.
        batch_size: The micro batch, on this rank.
        num_samples: For each split, how many are wanted over all ranks; None for one epoch.
        split: Shares of each source's sequences, such as "969,30,1".
        consumed_samples: How many training samples all ranks together have already had.
        eod_id: Needed for `reset_position_ids` and `eod_mask_loss`.
        rank: The data-parallel rank, given with `world_size`; by default from torch.distributed.
        cache_dir: Where built orders are kept. By default nothing is written.
    """
    settings = settings_for(seq_len, batch_size, rank=rank, world_size=world_size, device=device)
    rule = _end_of_document(eod_id, reset_position_ids, eod_mask_loss)
    contents = Contents(settings, (_KEYS,), (0,), end_of_document=rule)
    batching = Batching(contents, Ranks(settings).get, Delivery(settings))
    consumed_samples = check.integer("consumed_samples", consumed_samples, 0, check.MAX_COUNT)
    if not isinstance(num_samples, Sequence) or len(num_samples) != 3:
        raise ConfigError(f"num_samples must have one number for each split, not {num_samples!r}.")
    sizes = [check.optional_integer("each of num_samples", n, 0, 2**53) for n in num_samples]
    edges = itertools.pairwise(itertools.accumulate(order.parse_split(split), initial=0.0))
    prefixes, weights = order.parse_blend("data_path", data_path)
    builder = order.Builder(settings.seq_len, seed, cache_dir)

    loaders = []
    for name, size, (low, high) in zip(order.SPLITS, sizes, edges, strict=True):
        samples = (
            _samples(builder, name, prefixes, weights, size, low, high) if low < high else None
        )
        first = consumed_samples if name == order.SPLITS[0] else 0
        loaders.append(None if samples is None else _loader(samples, batching, first))
    return loaders[0], loaders[1], loaders[2]


def _loader(samples: order.Samples, batching: Batching, first: int) -> SampleLoader:
    checked(samples, first)
    return SampleLoader(lambda world_size: samples, batching, first)


def _end_of_document(eod_id: Any, resets: Any, masks: Any) -> _core.EndOfDocument | None:
    eod_id = check.optional_integer("eod_id", eod_id, 0, check.MAX_ID)
    resets, masks = check.flag("reset_position_ids", resets), check.flag("eod_mask_loss", masks)
    if not (resets or masks):
        return None
    if eod_id is None:
        raise ConfigError("reset_position_ids and eod_mask_loss need eod_id. Pass the tokenizer's.")
    return _core.EndOfDocument(eod_id, resets, masks)


def _samples(
    builder: order.Builder,
    name: str,
    prefixes: list[str],
    weights: list[float] | None,
    size: int | None,
    low: float,
    high: float,
) -> order.Samples | None:
    wanted = [size if len(prefixes) == 1 else None] * len(prefixes)
    if weights is not None:
        if size is None:
            raise ConfigError(f"num_samples must give a weighted blend's {name} split a number.")
        weights = order.normalised(weights)
        targets = [math.ceil(size * weight) for weight in weights]
        wanted, size = [math.ceil(target * (1 + _SURPLUS)) for target in targets], sum(targets)
    shares = [
        order.Share(source, round(low * len(source.lengths)), round(high * len(source.lengths)), n)
        for source, n in zip(map(builder.source, prefixes), wanted, strict=True)
    ]
    return builder.samples(name, shares, weights, size)
