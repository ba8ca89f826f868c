"""Makes TRL's DPOTrainer use, save and resume a Loader of preference pairs, packed or not."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import trl

from tokenfeed._base import ConfigError
from tokenfeed._loader import Loader, contents_of
from tokenfeed.integrations._transformers import checks, stacking
from tokenfeed.integrations._transformers.stand_ins import are_loaders, loader_behind
from tokenfeed.integrations.transformers import TrainerMixin

__all__ = ["DPOMixin"]

_OLDEST = (1, 20)
_NO_LOGITS = (
    "DPOMixin gives no logits. Leave compute_metrics out, and call evaluate() in place of "
    "predict(): it reports the loss and the rewards."
)


class DPOMixin(TrainerMixin):
    """Lets a `Loader` be any of DPOTrainer's datasets. Write `class Mine(DPOMixin, DPOTrainer)`.

    The loss is TRL's own, averaged over all the pairs of an update.
    """

    precompute_ref_logps: bool

    def __init_subclass__(cls, **options: Any) -> None:
        checks.check_subclass(cls, DPOMixin, trl.DPOTrainer, trl, _OLDEST)
        super().__init_subclass__(**options)

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        batches, num_items = super().get_batch_samples(*arguments, **options)
        if self._current_training() is None:
            return batches, num_items
        own = torch.tensor(sum(map(stacking.count_pairs, batches)), device=self.accelerator.device)
        return batches, self.accelerator.reduce(own)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """In training, `num_items_in_batch` is the number of pairs in the update."""
        if not stacking.is_from_loader(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if return_outputs:
            raise ConfigError(_NO_LOGITS)
        stack = stacking.Stack(inputs)
        reference = stack.stored_logps
        if not self.args.precompute_ref_log_probs or reference is None:
            frozen = self.model if self.ref_model is None else self.ref_model
            reference = self.compute_ref_log_probs(stack.through(frozen), stack.inputs)
        stacked = stack.inputs | {"ref_chosen_logps": reference[0]}
        stacked["ref_rejected_logps"] = reference[1]
        with self._precomputed(True), stacking.uneven_gathers(self.accelerator, stack.num_pairs):
            loss = super().compute_loss(stack.through(model), stacked)
        if not stack.num_pairs:
            return 0 * loss.nan_to_num()
        if num_items_in_batch is None:
            return loss
        # Trainer averages over the update's batches and the ranks, which hold unequal shares.
        shares = self.current_gradient_accumulation_steps * self.accelerator.num_processes
        return loss * (stack.num_pairs * shares / num_items_in_batch)

    def evaluate(self, eval_dataset: Any = None, *arguments: Any, **options: Any) -> Any:
        # TRL would refuse new data once the reference model is gone. A Loader's pairs need none.
        with self._precomputed(self.precompute_ref_logps and not all(are_loaders(eval_dataset))):
            return super().evaluate(eval_dataset, *arguments, **options)

    @contextlib.contextmanager
    def _precomputed(self, value: bool) -> Iterator[None]:
        """Sets whether TRL takes the reference's log-probabilities from the batch."""
        before, self.precompute_ref_logps = self.precompute_ref_logps, value
        try:
            yield
        finally:
            self.precompute_ref_logps = before

    def _precompute_ref_logps(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(loader := loader_behind(dataset), Loader):
            return super()._precompute_ref_logps(dataset, *arguments, **options)
        self._check_fields(loader, needs_labels=True)
        return dataset

    def _check_fields(self, loader: Loader, *, needs_labels: bool) -> None:
        checks.check_pairs(contents_of(loader), self.args)
        if self.compute_metrics is not None and any(are_loaders(self.eval_dataset)):
            raise ConfigError(_NO_LOGITS)

    def _weight_of(self, batch: Any) -> Any:
        return stacking.count_pairs(batch)
