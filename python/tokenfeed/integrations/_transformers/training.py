"""Keeps a Loader and Trainer's own count of epochs and batches in step, also across a resume.

A checkpoint holds both: the loader's state says which rows come next, and Trainer's `state.epoch`
says how much of its loop is left. Neither follows from the other, or from the number of updates,
as a callback may move the loader or end an epoch early.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import transformers.trainer

from tokenfeed._base import ConfigError, ShardError, StateError
from tokenfeed._loader import Loader
from tokenfeed._position.seal import unseal
from tokenfeed._settings.fields import NUM_ITEMS
from tokenfeed._storage import disk
from tokenfeed._storage.storage import LOCAL

_STATE_FILE = "tokenfeed_state.json"
_VERSION = 1


class Training:
    """What Trainer iterates over in one call of `train`."""

    def __init__(self, loader: Loader, args: Any) -> None:
        self.loader, self._tracker = loader, loader._tracker
        is_endless = self._tracker.is_endless
        # Fixed here, because Trainer plans all its epochs by the length that it sees first.
        self._length = None if is_endless and args.max_steps > 0 else len(loader)
        self._accumulation = accumulation = int(args.gradient_accumulation_steps)
        self._pace = {
            "rows_per_update": loader.batch_size * loader.world_size * accumulation,
            "updates_per_epoch": 0 if is_endless else -(-len(self) // accumulation),
        }
        self._has_begun = False  # Until then, the next two don't know where Trainer is.
        self._epoch = 0  # Trainer's.
        self._taken = 0  # The batches that Trainer has had in that epoch.
        self._skipped = 0  # The batches that it had before the checkpoint, until its loop starts.
        self._starts_epoch = False  # Whether a resume must begin at the top of its epoch.
        self._restored: dict[str, Any] | None = None
        # The number of the latest update, and the loader's state and Trainer's epoch at its start.
        self._update: tuple[int, Callable[[], dict[str, Any]], float] | None = None

    @property
    def dataset(self) -> range:
        """A stand-in, as Trainer counts examples with `len(dataloader.dataset)`."""
        return range(len(self) * self.loader.batch_size * self.loader.world_size)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("an endless loader has no length")
        return self._length

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._taken = epoch, 0
        if self._starts_epoch:
            self._tracker.restart(epoch)
        self._starts_epoch = False
        self.loader.set_epoch(epoch)

    def skip(self, num_batches: int) -> "Training":
        """Notes that Trainer resumes after that many batches of its epoch. None is read."""
        self._skipped = num_batches
        return self

    def __iter__(self) -> Iterator[Any]:
        if self._skipped and self._restored is not None:
            # Callbacks that move the loader as training or an epoch begins have now run again.
            self._tracker.load(self._restored, keeps_choices=True)
        self._taken, self._skipped = self._skipped, 0
        self._has_begun = True
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        for batch in self.loader:
            self._taken += 1
            self._check_room()
            batch.pop(NUM_ITEMS, None)  # Trainer has its own count, of a whole update.
            yield batch
            if self._taken == self._length:
                return
        self._taken = self._length or 0

    def _check_room(self) -> None:
        """Raises as soon as the loader has more batches left than Trainer's epoch."""
        if self._length is None:
            return
        if (lost := self._tracker.length() - self.loader.step - (self._length - self._taken)) > 0:
            raise ConfigError(
                f"Trainer ends an epoch after {self._length:,} batches, so it would leave out the "
                f"Loader's last {lost:,}. To move back or to lower batch_size during training, use "
                "repeat=True and max_steps."
            )

    def begin_update(self, global_step: int) -> None:
        self._update = global_step, self._tracker.save_later(), self._epochs_done()

    def _epochs_done(self) -> float:
        return self._epoch + (self._taken / self._length if self._length else 0)

    def save(self, folder: str, state: Any, *, ends_epoch: bool) -> None:
        """Writes the loader's state, and sets the `epoch` in the `state` that Trainer will save."""
        loader_state: Callable[[], dict[str, Any]] = self.loader.state_dict
        epoch = self._epochs_done()
        # A signal can make Trainer save in the middle of an update, which it repeats after a
        # resume. In that case, save things as they were at the start of the update.
        if self._update is not None and self._update[0] == state.global_step:
            _, loader_state, epoch = self._update
        os.makedirs(folder, exist_ok=True)
        saved = {"version": _VERSION, **self._pace, "loader": loader_state()}
        saved["accumulation"] = self._accumulation
        disk.write_json(os.path.join(folder, _STATE_FILE), saved)
        if self._has_begun and not self._tracker.is_endless:
            state.epoch = self._epoch + 1.0 if ends_epoch else epoch

    def restore(self, folder: str) -> None:
        path = os.path.join(folder, _STATE_FILE)
        try:
            with LOCAL.json_in(path) as saved:
                if saved["version"] != _VERSION:
                    raise StateError(
                        f"{path}: it has version {saved['version']}. Upgrade tokenfeed."
                    )
                old_pace, state = {key: int(saved[key]) for key in self._pace}, saved["loader"]
                old_accumulation = saved.get("accumulation")  # The first release has none.
        except ShardError as error:
            raise StateError(
                f"{error} To resume without the data's position, set ignore_data_skip=True."
            ) from None
        self.loader.load_state_dict(state)
        if self._tracker.is_endless:
            return
        if old_pace != self._pace:
            paces = *old_pace.values(), *self._pace.values()
            raise StateError(
                "{}: an epoch was {:,} rows x {:,} updates and is now {:,} x {:,}, so Trainer "
                "would lose its place. Keep seq_len, batch_size, the ranks and "
                "gradient_accumulation_steps, or train with repeat=True.".format(path, *paces)
            )
        if old_accumulation != self._accumulation:
            self._renumber()
        self._restored = self.loader.state_dict()

    def _renumber(self) -> None:
        """Numbers a finite loader's steps in batches of the current size."""
        loader = self.loader
        rows = unseal(loader.state_dict())["rows"]
        step, spare = divmod(rows, loader.batch_size * loader.world_size)
        if step != loader.step and not spare:
            self._tracker.renumber(step)

    def steer(self, state: Any) -> None:
        """Makes Trainer, which has just loaded its `state`, resume where its loop really was.

        Trainer divides `global_step` by the updates in an epoch, which is wrong after a short
        epoch. It has no hook for this. So it is shown the count that full epochs would have, until
        it calls `init_training_references`, as every version does straight after that division.
        """
        if self._restored is None or state.epoch is None:
            return
        epoch, updates = int(state.epoch), self._pace["updates_per_epoch"]
        # Rounding down is exact, even if an epoch's last update has fewer batches than the others.
        done = math.floor((state.epoch + 4 * math.ulp(state.epoch) - epoch) * updates)
        at_next_top = (self.loader.epoch, self.loader.step) == (epoch + 1, 0)
        if done and (at_next_top or self._tracker.is_at_end()):
            epoch, done = epoch + 1, 0
            state.epoch = float(epoch)
        if not done and not (self.loader.epoch == epoch and self.loader.step):
            self._tracker.restart(epoch)
            # A callback may repeat a seek as training begins. That was meant for epoch 0.
            self._starts_epoch = epoch > 0
        true_step = state.global_step

        def put_back(*arguments: Any, **options: Any) -> Any:
            state.global_step = true_step
            del state.init_training_references
            return state.init_training_references(*arguments, **options)

        state.global_step, state.init_training_references = epoch * updates + done, put_back


def no_replay() -> contextlib.AbstractContextManager[Any]:
    """Before transformers 5.25, Trainer has no `get_resumed_dataloader` to override.

    It calls accelerate's `skip_first_batches` instead, so that is replaced for the time being.
    """
    module: Any = transformers.trainer
    if hasattr(module.Trainer, "get_resumed_dataloader"):
        return contextlib.nullcontext()
    original = module.skip_first_batches

    def skip(batches: Any, count: int) -> Any:
        return batches.skip(count) if isinstance(batches, Training) else original(batches, count)

    return patch.object(module, "skip_first_batches", skip)


def own_names() -> contextlib.AbstractContextManager[Any]:
    """Meanwhile, a model saves its weights under the names that they have in memory.

    transformers 5 saves some, such as Mixtral's experts, under the names that they have on the Hub.
    Trainer doesn't translate those back, and so would resume without these weights.
    """
    model = transformers.PreTrainedModel
    save = partialmethod(model.save_pretrained, save_original_format=False)
    return patch.object(model, "save_pretrained", save)
