"""Shows a batch of pairs to TRL's loss in the form that it expects, whatever the batch's own.

TRL wants one row for each side, with the chosen sides first, and no filler. Two pairs, A and B:

    the packed row    Ac Ac Ar Ar Ar Bc Br Br        the stack    Ac Ac .
                                                                  Bc .  .
                                                                  Ar Ar Ar
                                                                  Br Br .

The model still runs on the packed row. Only its outputs, a few numbers a token, are stacked.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.functional import pad

from tokenfeed._run import Batch
from tokenfeed._settings.fields import IGNORE, TRANSFORMERS

_SIDES = ("chosen", "rejected")


def is_from_loader(batch: Batch) -> bool:
    return "pair_ids" in batch or "chosen_labels" in batch


def count_pairs(batch: Batch) -> int:
    """Those of this rank."""
    if "pair_ids" in batch:
        return (int(batch["pair_ids"].max()) + 1) // 2
    return int(_has_pair(batch).sum())


def counts_of(batch: Batch) -> torch.Tensor:
    """This rank's pairs, the tokens with loss on their chosen sides, and those on the rejected."""
    if "pair_ids" in batch:
        sides = [batch["labels"][batch["pair_ids"] % 2 == side] for side in (0, 1)]
    else:
        sides = [batch[f"{side}_labels"] for side in _SIDES]
    return torch.tensor([count_pairs(batch), *(int((each != IGNORE).sum()) for each in sides)])


def _has_pair(batch: Batch) -> torch.Tensor:
    """For each row of pairs that are not packed. Filler and excluded pairs have no labels."""
    return (torch.cat([batch[f"{side}_labels"] for side in _SIDES], 1) != IGNORE).any(1)


def _joined(batch: Batch) -> Batch:
    """Pairs that are not packed, as one batch with `pair_ids` and without needless padding."""
    has_pair = _has_pair(batch)
    rows = has_pair.nonzero()[:, 0] if has_pair.any() else [0]

    def both(name: str) -> torch.Tensor:
        return torch.stack([batch[name.format(side)][rows] for side in _SIDES], 1)

    labels = both("{}_labels").flatten(0, 1)
    is_token = (labels != IGNORE).flip(1).cumsum(1).flip(1) > 0  # Up to the last label.
    width = max(int(is_token.sum(1).max()), 2)
    numbers = torch.arange(len(labels), device=labels.device)[:, None]
    joined = {
        "input_ids": both("{}_input_ids").flatten(0, 1)[:, :width].long(),
        "labels": labels[:, :width],
        "pair_ids": numbers.where(is_token[:, :width], -1),
        # Some attention kernels fail on a row that attends to nothing.
        "padding_mask": pad(is_token[:, 1:width], (1, 0), value=True).long(),
    }
    if "reference_chosen_logps" in batch:
        joined["reference_logps"] = both("reference_{}_logps")
    return joined


class Stack:
    """`inputs` is what TRL's collator would have made of the batch's pairs.

    A batch without pairs gives one empty pair, as every rank must take part in every step.
    """

    def __init__(self, batch: Batch) -> None:
        self.num_pairs = count_pairs(batch)
        batch = batch if "pair_ids" in batch else _joined(batch)
        self._rows = {key: batch[key] for key in (*TRANSFORMERS, "seq_idx") if key in batch}
        if "padding_mask" in batch:
            self._rows["attention_mask"] = batch["padding_mask"]
        sides = batch["pair_ids"].flatten()
        # The slots of side 0, then those of side 1, and so on.
        taken = (sides >= 0).nonzero()[:, 0]
        lengths = sides[taken].bincount(minlength=2 * max(self.num_pairs, 1))
        starts = pad(taken, (0, 1))[lengths.cumsum(0) - lengths]
        lengths, starts = (values.view(-1, 2).T.reshape(-1, 1) for values in (lengths, starts))
        columns = torch.arange(max(int(lengths.max()), 2), device=sides.device)
        is_token = columns < lengths
        self._slots = (starts + columns).where(is_token, 0)
        self._has_loss = is_token & (self._stacked(batch["labels"]) != IGNORE)
        self.inputs = {
            "input_ids": self._stacked(batch["input_ids"]).long(),
            "attention_mask": is_token.long(),
            "completion_mask": self._has_loss.long(),
        }
        stored = batch.get("reference_logps")
        self.stored_logps = None if stored is None else pad(stored, (0, 0, 0, not len(stored))).T

    def _stacked(self, values: torch.Tensor) -> torch.Tensor:
        return values.flatten()[self._slots]

    def through(self, model: Any) -> Callable[..., Any]:
        """A stand-in for `model`. Asked about the stack, it runs the batch's own rows."""

        def run(*, input_ids: Any, attention_mask: Any, **options: Any) -> Any:
            outputs = model(**options | self._rows)
            width = self._rows["labels"].shape[1]
            for name, values in list(outputs.items()):
                # TRL's outputs have a value for each slot but the first: that of its label.
                # Prompt tuning puts those of its virtual tokens before them.
                if values.ndim == 2:
                    stacked = self._stacked(pad(values[:, 1 - width :], (1, 0)))
                    outputs[name] = stacked.masked_fill(~self._has_loss, 0)[:, 1:]
            return outputs

        return run


def uneven_gathers(accelerator: Any, num_pairs: int) -> AbstractContextManager[Any]:
    """TRL gathers a value for each pair for its logs, which needs as many pairs on every rank."""
    gather = accelerator.gather
    counts = gather(torch.tensor([num_pairs], device=accelerator.device))
    most = max(int(counts.max()), 1)
    is_pair = (torch.arange(most, device=counts.device) < counts[:, None]).flatten()

    def gather_pairs(values: torch.Tensor) -> Any:
        if values.ndim == 0:
            return gather(values)
        gathered = gather(pad(values, (0, most - len(values))))
        return gathered[is_pair] if is_pair.any() else gathered

    return patch.object(accelerator, "gather", gather_pairs)
