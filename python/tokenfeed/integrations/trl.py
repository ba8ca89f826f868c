"""Makes TRL's SFTTrainer and DPOTrainer use, save and resume a Loader."""

from collections.abc import Iterable
from typing import Any
from unittest.mock import patch

import torch
import trl

from tokenfeed._base import ConfigError
from tokenfeed._loader import Loader
from tokenfeed.integrations._transformers import checks, stacking
from tokenfeed.integrations._transformers.evaluation import Evaluation
from tokenfeed.integrations._transformers.stand_ins import are_loaders, loader_behind
from tokenfeed.integrations.transformers import TrainerMixin

__all__ = ["DPOMixin", "DPOTrainer", "SFTTrainer"]

_NO_LOGITS = (
    "with a Loader, DPOTrainer gives no logits. Leave compute_metrics out, and call evaluate() in "
    "place of predict(): it reports the loss and the rewards."
)
# How the names of TRL's logs start, and what each is a mean over: its factors for the pairs, the
# chosen tokens and the rejected tokens.
_MEANS = {
    "rewards/": (1, 0, 0),
    "logps/": (1, 0, 0),
    "entropy": (0, 1, 1),
    "logits/chosen": (0, 1, 0),
    "logits/rejected": (0, 0, 1),
    "mean_token_accuracy": (0, 1, 0),
}


class DPOMixin(TrainerMixin):
    """Lets a `Loader` of pairs be any dataset of a class that derives from TRL's DPOTrainer.

    Write `class Mine(DPOMixin, TheirTrainer)`. The loss is TRL's own, averaged over all the pairs
    of an update; its "sft" term, over their chosen tokens.
    """

    _tokens_per_pair = 1.0  # The chosen ones, in the update or the evaluation under way.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # In training and in evaluation, the `counts_of` each global batch since the last log.
        self._counts: dict[bool, list[torch.Tensor]] = {True: [], False: []}
        super().__init__(*arguments, **options)

    def __init_subclass__(cls, **options: Any) -> None:
        checks.check_bases(cls, DPOMixin, trl.DPOTrainer)
        super().__init_subclass__(**options)

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        batches, num_items = super().get_batch_samples(*arguments, **options)
        if self._current_training() is None:
            return batches, num_items
        return batches, self._begin_mean(batches)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(dataloader, Evaluation) and "sft" in self.loss_types:
            self._begin_mean(dataloader)
        return super().evaluation_loop(dataloader, *arguments, **options)

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        """TRL would take the plain mean of the batches' means, which hold unequal numbers."""
        is_training = self.model.training
        counts, self._counts[is_training] = self._counts[is_training], []
        for name, means in self._metrics["train" if is_training else "eval"].items():
            factors = next((f for start, f in _MEANS.items() if name.startswith(start)), None)
            if factors and counts and len(means) == len(counts):
                sizes = (torch.stack(counts) * torch.tensor(factors)).sum(1).double()
                means[:] = [float(torch.tensor(means).double() @ sizes / sizes.sum().clamp(min=1))]
        super().log(logs, *arguments, **options)

    def _summed(self, counts: torch.Tensor) -> torch.Tensor:
        total: torch.Tensor = self.accelerator.reduce(counts.to(self.accelerator.device))
        return total

    def _begin_mean(self, batches: Iterable[Any]) -> torch.Tensor:
        """Counts what the loss of all ranks' `batches` is a mean over. Returns their pairs."""
        total = self._summed(sum(map(stacking.counts_of, batches), torch.zeros(3).long()))
        self._tokens_per_pair = max(int(total[1]), 1) / max(int(total[0]), 1)
        return total[0]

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
        pairs, tokens, _ = counts = stacking.counts_of(inputs)
        self._counts[self.model.training].append(self._summed(counts).cpu())
        # The batch is weighed by its pairs below. This makes that its tokens, for the one term.
        share = int(tokens) / max(int(pairs), 1) / self._tokens_per_pair
        terms = zip(self.loss_types, self.loss_weights, strict=True)
        weights = [weight * share if name == "sft" else weight for name, weight in terms]
        with (
            patch.multiple(self, precompute_ref_logps=True, loss_weights=weights),
            stacking.uneven_gathers(self.accelerator, stack.num_pairs),
        ):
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
        is_precomputed = self.precompute_ref_logps and not all(are_loaders(eval_dataset))
        with patch.multiple(self, precompute_ref_logps=is_precomputed):
            return super().evaluate(eval_dataset, *arguments, **options)

    def _precompute_ref_logps(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(loader := loader_behind(dataset), Loader):
            return super()._precompute_ref_logps(dataset, *arguments, **options)
        self._check_fields(loader, needs_labels=True)
        return dataset

    def _check_fields(self, loader: Loader, *, needs_labels: bool) -> None:
        checks.check_pairs(loader._supply.contents, self.args)
        if self.compute_metrics is not None and any(are_loaders(self.eval_dataset)):
            raise ConfigError(_NO_LOGITS)

    def _weight_of(self, batch: Any) -> Any:
        return stacking.count_pairs(batch)


class DPOTrainer(DPOMixin, trl.DPOTrainer):
    """TRL's DPOTrainer, which also takes a `Loader` of preference pairs as any of its datasets."""


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    """TRL's SFTTrainer, which also takes a `Loader` as any of its datasets."""
