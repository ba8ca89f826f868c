"""Makes ALLaMo's batches of the samples of one or more files."""

import numpy as np
import torch

from tokenfeed._errors import ShardError
from tokenfeed._feed import Batch, Feed
from tokenfeed.compat._allamo_files import (
    LOGPS_KEYS,
    NO_POSITION,
    PAIR_KEYS,
    Indices,
    Samples,
    Settings,
)

_KEYS = ("input_ids", "target_ids", "target_weights", "attn_mask", "input_pos")
_ROWS_PLANNED = 1 << 16


def gathered(samples: Samples, indices: Indices) -> Batch:
    filled = samples.feed(indices, len(indices)).next()
    assert filled is not None
    return samples.finish(filled[0], indices)


class Run:
    """Consecutive samples, made ahead for as long as each call starts where the last one ended."""

    def __init__(self) -> None:
        self._feed: Feed | None = None
        self._expected: tuple[Samples, int, int] | None = None

    def take(self, samples: Samples, first: int, count: int) -> Batch:
        feed, self._feed = self._feed, None
        fits = feed and not feed.is_inherited and self._expected == (samples, first, count)
        if feed is None or not fits or (filled := feed.next()) is None:
            batches = min(samples.count - first, max(_ROWS_PLANNED, count)) // count
            feed = samples.feed(np.arange(first, first + batches * count), count)
            filled = feed.next()
            assert filled is not None
        self._feed, self._expected = feed, (samples, first + count, count)
        return samples.finish(filled[0], np.arange(first, first + count))


def joined(parts: list[Batch], settings: Settings) -> Batch:
    if len(parts) == 1:
        return parts[0]
    batch: Batch = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        columns = [_column(part, key, settings) for part in parts]
        if key not in LOGPS_KEYS:
            width, pad = max(column.shape[1] for column in columns), settings.pad_for(key)
            columns = [
                torch.nn.functional.pad(c, (0, width - c.shape[1]), value=pad) for c in columns
            ]
        batch[key] = torch.cat(columns)
    return batch


def _column(part: Batch, key: str, settings: Settings) -> torch.Tensor:
    """Its usual value, if only the samples of other files have it."""
    column: torch.Tensor
    if key in part:
        column = part[key]
    elif key == "target_weights":
        column = (part["target_ids"] != settings.ignore_index).float()
    elif key == "input_pos":
        ids = part["input_ids"]
        column = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    else:
        column = torch.full((len(part[PAIR_KEYS[0]]),), torch.nan)
    return column


def completed(batch: Batch, settings: Settings, path: str) -> Batch:
    """With all of the original's keys, None where they are unused."""
    if settings.training_type == "dpo":
        for key in filter(batch.__contains__, LOGPS_KEYS):
            if batch[key].isnan().any():
                raise ShardError(
                    f"{path}: only some samples of a batch have reference log-probabilities. Store "
                    "them for all samples, or for none."
                )
            batch[key] = batch[key].to(batch[PAIR_KEYS[0]].device, non_blocking=True)
        return {key: batch.get(key) for key in (*PAIR_KEYS, *LOGPS_KEYS)}
    if (positions := batch.get("input_pos")) is not None:
        slots = torch.arange(positions.shape[1], device=positions.device)
        is_padding = positions == NO_POSITION
        firsts = (slots - positions).masked_fill(is_padding, 0).cummax(1).values
        batch["input_pos"] = slots - firsts
        earliest = torch.where(is_padding, slots, firsts)
        batch["attn_mask"] = (earliest[:, :, None] <= slots) & (slots <= slots[:, None])
    return {key: batch.get(key) for key in _KEYS}
