"""Makes transformers' Trainer use, save and resume a Loader."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from tokenfeed._base import ConfigError, ShardError, StateError
from tokenfeed._batches import TRANSFORMERS
from tokenfeed._loader import Loader, contents_of
from tokenfeed._order.position import position_of
from tokenfeed._storage import disk
from tokenfeed.integrations._transformers import isolation, sample

__all__ = ["TrainerMixin", "check_isolation"]

_STATE_FILE = "tokenfeed_state.json"
_VERSION = 1

# A base of type Any, so that mypy accepts the mixin's calls to Trainer's methods.
_Base: Any = object


def check_isolation(
    model: torch.nn.Module, *, fields: str | Iterable[str] = "transformers"
) -> None:
    """Raises `ConfigError` unless each document of a packed batch gets the logits it gets alone.

    The batch has two short rows with these `fields`. The model's mode, weights and gradients, and
    the random generators, stay as they were.
    """
    fields = list(fields) if isinstance(fields, Iterator) else fields
    if fault := isolation.fault_of(model, sample.PACKED, fields=fields):
        raise ConfigError(fault)


class TrainerMixin(_Base):  # type: ignore[misc]
    """Lets a `Loader` be any of Trainer's datasets. Write `class Mine(TrainerMixin, Trainer)`."""

    _first_state: dict[str, Any] | None = None
    _evaluation: "_Evaluation | None" = None
    # The number of the latest update, and a function that gives the loader's state at its start.
    _update: tuple[int, Callable[[], dict[str, Any]]] | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        order = cls.__mro__
        if transformers.Trainer not in order:
            return
        if order.index(transformers.Trainer) < order.index(TrainerMixin):
            raise ConfigError(
                f"{cls.__name__} lists Trainer before TrainerMixin, which then has no effect. "
                f"Write class {cls.__name__}(TrainerMixin, Trainer)."
            )
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise ConfigError(
                f"TrainerMixin needs transformers 5.26 or later, not {transformers.__version__}, "
                "whose Trainer would replay the data to resume. Upgrade transformers."
            )

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if isinstance(loader := self.train_dataset, Loader):
            self._check_for_training(loader)
            # A hyperparameter search trains several times, and each must start at the same row.
            self._first_state = self._first_state or loader.state_dict()
            loader.load_state_dict(self._first_state)
            self._update = None
            folder = resume_from_checkpoint
            folder = get_last_checkpoint(self.args.output_dir) if folder is True else folder  # type: ignore[no-untyped-call]
            if folder and not self.args.ignore_data_skip:
                self._restore(loader, os.path.join(folder, _STATE_FILE))
            # Trainer will itself move a finite loader to the right epoch and step, counted in
            # batches of the current size. So start it from the top. An endless loader stays where
            # it is.
            position_of(loader).restart(epoch=0)
        return super().train(resume_from_checkpoint, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_train_dataloader()
        return _Training(
            loader, has_length=not position_of(loader).is_endless or self.args.max_steps <= 0
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _Training):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.first_step = num_batches
        return dataloader

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(loader := self.train_dataset, Loader):
            self._update = self.state.global_step, position_of(loader).save_later()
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
        self._check(test_dataset, needs_labels=False)
        is_shared = test_dataset is self.train_dataset
        return _Evaluation(copy.copy(test_dataset) if is_shared else test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _Evaluation):
            return super().evaluation_loop(dataloader, *arguments, **options)
        args, gather = self.args, self.gather_function
        before = args.per_device_eval_batch_size, args.average_tokens_across_devices
        args.per_device_eval_batch_size = dataloader.loader.batch_size
        # With this off, every model returns the mean loss of this rank's own tokens.
        args.average_tokens_across_devices = False
        self._evaluation = dataloader
        self.gather_function: Any = lambda rows: _kept(gather(rows), dataloader.is_real)
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            args.per_device_eval_batch_size, args.average_tokens_across_devices = before
            self.gather_function, self._evaluation = gather, None
        loss, weight = self.accelerator.reduce(dataloader.totals.to(args.device)).tolist()
        if weight:
            output.metrics[f"{options.get('metric_key_prefix', 'eval')}_loss"] = loss / weight
        return output._replace(num_samples=dataloader.rows_seen)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        labels = inputs.get("labels")
        loss, *rest = super().prediction_step(model, inputs, *arguments, **options)
        if (evaluation := self._evaluation) is not None:
            device = self.args.device
            own = torch.arange(evaluation.loader.batch_size, device=device) < evaluation.rows
            evaluation.is_real = self.accelerator.gather(own.int()).bool()
            evaluation.rows_seen += int(evaluation.is_real.sum())
            if loss is not None and labels is not None:
                count = (labels != -100).sum().to(device, torch.float32)
                if count:
                    evaluation.totals += torch.stack([loss * count, count]).cpu()
        return loss, *rest

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(loader := self.train_dataset, Loader) and self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            os.makedirs(folder := os.path.join(self._get_output_dir(trial), name), exist_ok=True)
            # A signal can make Trainer save in the middle of an update, which it repeats after a
            # resume. In that case, save the loader's state from the start of the update.
            step, state = self._update or (None, loader.state_dict)
            if step != self.state.global_step:
                state = loader.state_dict
            saved = {"version": _VERSION, **self._pace(loader), "loader": state()}
            disk.write_json(os.path.join(folder, _STATE_FILE), saved)
        return super()._save_checkpoint(model, trial, *arguments, **options)

    def _pace(self, loader: Loader) -> dict[str, int]:
        """The numbers from which Trainer works out a finite loader's epoch and step at a resume."""
        accumulation = int(self.args.gradient_accumulation_steps)
        batches = 0 if position_of(loader).is_endless else len(loader)
        return {
            "rows_per_update": loader.batch_size * loader.world_size * accumulation,
            "updates_per_epoch": -(-batches // accumulation),
        }

    def _restore(self, loader: Loader, path: str) -> None:
        pace = self._pace(loader)
        try:
            with disk.json_in(path) as saved:
                if saved["version"] != _VERSION:
                    raise StateError(
                        f"{path}: it has version {saved['version']}. Upgrade tokenfeed."
                    )
                old_pace, state = {key: int(saved[key]) for key in pace}, saved["loader"]
        except ShardError as error:
            raise StateError(
                f"{error} To resume without the data's position, set ignore_data_skip=True."
            ) from None
        loader.load_state_dict(state)
        if not position_of(loader).is_endless and old_pace != pace:
            raise StateError(
                "{}: an epoch was {:,} rows x {:,} updates and is now {:,} x {:,}, so Trainer "
                "would lose its place. Keep batch_size, the ranks and gradient_accumulation_steps, "
                "or train with repeat=True.".format(path, *old_pace.values(), *pace.values())
            )

    def _check_for_training(self, loader: Loader) -> None:
        args = self.args
        self._check(loader, needs_labels=True)
        if args.auto_find_batch_size:
            raise ConfigError("auto_find_batch_size can't change a Loader's. Set its batch_size.")
        if position_of(loader).is_endless and args.max_steps <= 0 and args.num_train_epochs != 1:
            raise ConfigError("an endless Loader has no epochs to count. Set max_steps.")
        self._train_batch_size = loader.batch_size

    def _check(self, loader: Loader, *, needs_labels: bool) -> None:
        if self.args.n_gpu > 1:
            raise ConfigError(
                "Trainer would cut each batch up for DataParallel. Start one process for each GPU, "
                "with torchrun, or set CUDA_VISIBLE_DEVICES."
            )
        rows = self._train_batch_size * self.args.gradient_accumulation_steps
        if (ranks := self.get_total_train_batch_size(self.args) // rows) != loader.world_size:
            raise ConfigError(
                f"the Loader has world_size={loader.world_size}, but Trainer has {ranks} "
                "data-parallel ranks. Leave its ranks out, or pass their process_group."
            )
        if type(self).compute_loss is not transformers.Trainer.compute_loss:
            return  # The user's own compute_loss may want any fields.
        contents = contents_of(loader)
        keys = {key for side in contents.sides for key in side}
        needed = {"input_ids", "labels"} if needs_labels else {"input_ids"}
        if contents.is_packed:
            needed |= TRANSFORMERS.keys()
        if not needed <= keys <= {*TRANSFORMERS, "attention_mask"}:
            raise ConfigError(
                f"the Loader's fields are {', '.join(sorted(keys))}, but Trainer passes them to "
                "the model as they are. Use fields='transformers'; or, with packing='single', "
                "('input_ids', 'labels', 'attention_mask'); or override compute_loss."
            )


def _kept(gathered: Any, is_real: torch.Tensor) -> Any:
    """Tensors, perhaps in lists and dicts, without their filler rows."""

    from accelerate.utils import recursively_apply  # type: ignore[import-untyped]

    def kept(rows: torch.Tensor) -> torch.Tensor:
        return rows[is_real.to(rows.device)] if rows.shape[:1] == is_real.shape else rows

    return recursively_apply(kept, gathered)


class _Training:
    """What Trainer iterates over in training.

    Trainer tells a finite loader which epoch and step come next, through `set_epoch` and
    `first_step`. An endless loader ignores both, and goes by its own restored state.
    """

    def __init__(self, loader: Loader, *, has_length: bool) -> None:
        self.first_step = 0
        self.set_epoch = loader.set_epoch
        self._loader, self._has_length = loader, has_length

    @property
    def dataset(self) -> range:
        """A stand-in, as Trainer counts examples with `len(dataloader.dataset)`."""
        return range(len(self) * self._loader.batch_size * self._loader.world_size)

    def __len__(self) -> int:
        if not self._has_length:
            raise TypeError("an endless loader has no length")
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self.first_step and not position_of(self._loader).is_endless:
            self._loader.seek(self.first_step)
        self.first_step = 0
        return iter(self._loader)


class _Evaluation:
    """What Trainer iterates over in one pass of evaluation, with that pass's running totals."""

    def __init__(self, loader: Loader) -> None:
        if not position_of(loader).has_end:
            raise ConfigError(
                "an endless Loader can't be evaluated to its end. Give it num_batches."
            )
        self.loader = loader
        self.rows = 0  # The rows of this rank's latest batch, without filler.
        # For each row of the latest global batch, whether it is not filler.
        self.is_real = torch.zeros(0, dtype=torch.bool)
        self.rows_seen = 0
        self.totals = torch.zeros(2)  # The summed loss, and its number of tokens.

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(0)
        self.loader.seek(0)
        before = self.loader.stats()["rows"]
        for batch in self.loader.as_dataloader():
            self.rows = self.loader.stats()["rows"] - before
            before += self.rows
            yield batch
