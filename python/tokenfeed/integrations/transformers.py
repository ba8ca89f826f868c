"""Makes transformers' Trainer use, save and resume a Loader, and checks models for packed rows."""

import copy
import os
from collections.abc import Iterable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from tokenfeed._base import ConfigError
from tokenfeed._loader import Loader
from tokenfeed._settings.fields import IGNORE
from tokenfeed.integrations._transformers import checks, isolation, sample, weights
from tokenfeed.integrations._transformers.evaluation import Evaluation
from tokenfeed.integrations._transformers.stand_ins import StandIns
from tokenfeed.integrations._transformers.training import Training, no_replay, own_names

__all__ = ["Trainer", "TrainerMixin", "check_isolation"]

_FLOAT32 = (
    weights.WEIGHTS,
    "reference_logps",
    "reference_chosen_logps",
    "reference_rejected_logps",
)


def check_isolation(
    model: torch.nn.Module, *, fields: str | Iterable[str] = "transformers", first_position: int = 0
) -> None:
    """Raises `ConfigError` unless each document of a packed batch gets the logits it gets alone.

    The batch has two short rows made with these arguments of Loader. The model's mode, weights
    and gradients, and the random generators, stay as they were.
    """
    fields = list(fields) if isinstance(fields, Iterator) else fields
    if fault := isolation.fault_of(model, sample.Trial(sample.PACKED, fields, first_position)):
        raise ConfigError(fault)


class TrainerMixin(StandIns):
    """Lets a `Loader` be any dataset of a class that derives from transformers' Trainer.

    Write `class Mine(TrainerMixin, TheirTrainer)`.
    """

    _before_search: dict[str, Any] | None = None  # The loader's state.
    _training: Training | None = None
    _evaluation: Evaluation | None = None
    _tried: frozenset[sample.Trial] = frozenset()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        checks.check_versions(type(self))
        super().__init__(*arguments, **options)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        checks.check_bases(cls, TrainerMixin, transformers.Trainer)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().train(resume_from_checkpoint, *arguments, **options)
        checks.check_loader(self, loader)
        self._check_fields(loader, needs_labels=True)
        checks.check_arguments(self.args, loader)
        # A hyperparameter search trains several times, and each must start at the same row.
        is_trial = (arguments[0] if arguments else options.get("trial")) is not None
        if is_trial and self._before_search:
            loader.load_state_dict(self._before_search)
        self._before_search = loader.state_dict() if is_trial else None
        loader._tracker.restart(epoch=0)  # An endless loader stays where it is.
        folder = resume_from_checkpoint
        folder = get_last_checkpoint(self.args.output_dir) if folder is True else folder  # type: ignore[no-untyped-call]
        self._training = Training(loader, self.args)
        if folder and not self.args.ignore_data_skip:
            self._training.restore(folder)
        checks.check_start(loader, self.args, is_resumed=bool(folder))
        with (
            no_replay(),
            weights.in_batches(loader),
            # Or else Trainer would warn at a resume that its checkpoint has another batch size.
            patch.object(self.args, "per_device_train_batch_size", loader.batch_size),
        ):
            return super().train(resume_from_checkpoint, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        if (training := self._current_training()) is None:
            return super().get_train_dataloader()
        self._train_batch_size = training.loader.batch_size
        return training

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, Training):
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader.skip(num_batches)

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        if (training := self._current_training()) is not None:
            self._try_model(training.loader)
            training.begin_update(self.state.global_step)
        return super().get_batch_samples(*arguments, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not isinstance(data, Loader):
            return super().get_eval_dataloader(eval_dataset)
        return self.get_test_dataloader(data)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        checks.check_loader(self, test_dataset)
        self._check_fields(test_dataset, needs_labels=False)
        is_shared = test_dataset is self.train_dataset
        return Evaluation(copy.copy(test_dataset) if is_shared else test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *arguments, **options)
        args, gather = self.args, self.gather_function
        with (
            patch.object(args, "per_device_eval_batch_size", dataloader.loader.batch_size),
            # With this off, every model returns the mean loss of this rank's own tokens.
            patch.object(args, "average_tokens_across_devices", False),
            patch.object(self, "_evaluation", dataloader),
            patch.object(self, "gather_function", lambda x: dataloader.without_filler(gather(x))),
            weights.in_batches(dataloader.loader),
        ):
            output = super().evaluation_loop(dataloader, *arguments, **options)
        loss, weight = self.accelerator.reduce(dataloader.totals.to(args.device)).tolist()
        if weight:
            output.metrics[f"{options.get('metric_key_prefix', 'eval')}_loss"] = loss / weight
        return output._replace(num_samples=dataloader.rows_seen)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if (evaluation := self._evaluation) is None:
            return super().prediction_step(model, inputs, *arguments, **options)
        self._try_model(evaluation.loader)
        weight = self._weight_of(inputs)  # First, as Trainer may take the labels out.
        loss, *rest = super().prediction_step(model, inputs, *arguments, **options)
        evaluation.count(self.accelerator, loss, weight)
        return loss, *rest

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if weights.WEIGHTS in inputs and checks.stock_loss_of(type(self), after=TrainerMixin):
            inputs = dict(inputs)
            count = options.get("num_items_in_batch")
            model = weights.weighing(model, inputs.pop(weights.WEIGHTS), count, self.model.config)
        return super().compute_loss(model, inputs, *arguments, **options)

    def _get_num_items_in_batch(self, batch_samples: Any, device: Any) -> Any:
        count = super()._get_num_items_in_batch(batch_samples, device)
        if count is None or self._evaluation is None:
            return count
        # Trainer divides its count among the ranks that share rows, though it has not summed it.
        # That is right only where each has a slice of them, as in transformers 5 with cp_size.
        slices = self.get_cp_size() if hasattr(self, "get_cp_size") else 1
        return self._weight_of(batch_samples[0]).to(device) / slices

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Under DeepSpeed, Trainer would round every float to the model's type."""
        exact = {key: inputs[key].to(self.args.device) for key in _FLOAT32 if key in inputs}
        prepared = super()._prepare_inputs(inputs)
        return prepared | exact if exact else prepared

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **options: Any) -> Any:
        state, epoch = self.state, self.state.epoch
        if (training := self._current_training()) is not None and self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
            folder = os.path.join(self._get_output_dir(trial), name)
            training.save(folder, state, ends_epoch=self.control.should_epoch_stop)
        try:
            with own_names():
                return super()._save_checkpoint(model, trial, *arguments, **options)
        finally:
            state.epoch = epoch

    def _load_callback_state(self) -> None:
        """Trainer calls this in a resume, just before it works out where to go on."""
        super()._load_callback_state()
        if (training := self._current_training()) is not None:
            training.steer(self.state)

    def _check_fields(self, loader: Loader, *, needs_labels: bool) -> None:
        checks.check_fields(type(self), loader._supply.contents, needs_labels=needs_labels)

    def _weight_of(self, batch: Any) -> Any:
        """The number of things over which the batch's loss is a mean."""
        return (batch["labels"] != IGNORE).sum() if "labels" in batch else 0

    def _current_training(self) -> Training | None:
        if not isinstance(loader := self.train_dataset, Loader):
            return None
        if self._training is None or self._training.loader is not loader:
            self._training = Training(loader, self.args)
        return self._training

    def _try_model(self, loader: Loader) -> None:
        """Not before the first batch, as only then has the model its device and its precision."""
        if (trial := checks.trial_for(loader)) is not None and trial not in self._tried:
            checks.check_model(self, trial)
            self._tried |= {trial}


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' Trainer, which also takes a `Loader` as any of its datasets."""
