"""Makes ALLaMo's batches of the samples of one or more files."""

import numpy as np
import numpy.typing as npt
import torch

from tokenfeed._base import ShardError
from tokenfeed._run import Batch, Feed, Filled, Run
from tokenfeed.compat._allamo.files import LOGPS_KEYS, NO_POSITION, PAIR_KEYS, Samples, Settings

_KEYS = ("input_ids", "target_ids", "target_weights", "attn_mask", "input_pos")
# The most rows in one run. Listing all of a large file's rows at once would take much memory.
_ROWS_PLANNED = 1 << 16


def gathered(samples: Samples, indices: npt.NDArray[np.int64]) -> Batch:
    return samples.finish(next(samples.run(indices, len(indices)))[0], indices)


def consecutive(feed: Feed[Filled], samples: Samples, first: int, count: int) -> Batch:
    """`count` samples from `first` on. The batches that would follow it are made ahead."""
    number, offset = divmod(first, count)
    lap, done = divmod(number, per_run := max(_ROWS_PLANNED // count, 1))
    rows = min((samples.count - first) // count, per_run - done) * count

    def start(_: int) -> Run:
        return samples.run(np.arange(first, first + rows), count)

    batch = feed.next(number, start, series=(samples, count, offset, lap))[0]
    return samples.finish(batch, np.arange(first, first + count))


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
    """`part[key]`, or a default for it if only the samples of other files have that key."""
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
    """The batch with all of the original's keys. Those that are unused are None."""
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
        # `firsts` is where each slot's sequence starts. A slot attends from there up to itself, and
        # a slot of padding only to itself.
        slots = torch.arange(positions.shape[1], device=positions.device)
        is_padding = positions == NO_POSITION
        firsts = (slots - positions).masked_fill(is_padding, 0).cummax(1).values
        batch["input_pos"] = slots - firsts
        earliest = torch.where(is_padding, slots, firsts)
        batch["attn_mask"] = (earliest[:, :, None] <= slots) & (slots <= slots[:, None])
    return {key: batch.get(key) for key in _KEYS}
