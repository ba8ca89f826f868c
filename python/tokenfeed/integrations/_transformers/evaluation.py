"""One pass of Trainer's evaluation over a Loader, whose last batch may have filler rows."""

from collections.abc import Iterator
from typing import Any

import torch

from tokenfeed._base import ConfigError
from tokenfeed._loader import Loader
from tokenfeed._settings.fields import NUM_ITEMS


class Evaluation:
    """What Trainer iterates over in one pass of evaluation, with that pass's running totals."""

    def __init__(self, loader: Loader) -> None:
        if not loader._tracker.has_end:
            raise ConfigError(
                "an endless Loader can't be evaluated to its end. Give it num_batches."
            )
        self.loader = loader
        self.rows = 0  # The rows of this rank's latest batch, without filler.
        # For each row of the latest global batch, whether it is neither filler nor a copy.
        self.is_real = torch.zeros(0, dtype=torch.bool)
        self.rows_seen = 0
        self.totals = torch.zeros(2)  # The summed loss, and its number of tokens or pairs.

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(0)
        self.loader.seek(0)
        before = self.loader.stats()["rows"]
        for batch in self.loader.as_dataloader():
            self.rows = self.loader.stats()["rows"] - before
            before += self.rows
            batch.pop(NUM_ITEMS, None)  # Trainer has its own count.
            yield batch

    def count(self, accelerator: Any, loss: Any, weight: Any) -> None:
        """Adds the latest batch to the totals. Every rank must call it."""
        device = accelerator.device
        own = torch.arange(self.loader.batch_size, device=device) < self.rows
        # Under tensor or context parallelism several processes have the same rows.
        ranks = accelerator.gather(torch.tensor([self.loader.rank], device=device))
        is_first = ~(ranks[:, None] == ranks).tril(-1).any(1)
        self.is_real = accelerator.gather(own.int()).bool() & is_first.repeat_interleave(len(own))
        self.rows_seen += int(self.is_real.sum())
        if loss is not None and weight:
            self.totals += torch.tensor([float(loss), 1.0]) * int(weight)

    def without_filler(self, gathered: Any) -> Any:
        """Tensors of the latest global batch, perhaps in lists and dicts, less its filler rows."""
        from accelerate.utils import recursively_apply  # type: ignore[import-untyped]

        is_real = self.is_real

        def kept(rows: torch.Tensor) -> torch.Tensor:
            return rows[is_real.to(rows.device)] if rows.shape[:1] == is_real.shape else rows

        return recursively_apply(kept, gathered)
