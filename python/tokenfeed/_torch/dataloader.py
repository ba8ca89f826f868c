"""Real DataLoaders over batches that are already divided among the ranks."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tokenfeed._base import ConfigError, ShardError, warn
from tokenfeed._batches import Contents
from tokenfeed._order.position import HasPosition, Position, position_of


class _Loader(HasPosition, Protocol):
    """What this module needs of a Loader, which imports it and so can't be imported here."""

    @property
    def _contents(self) -> Contents: ...
    @property
    def epoch(self) -> int: ...
    @property
    def sampler(self) -> "Sampler": ...
    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...
    def set_epoch(self, epoch: int) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


def _parallelism() -> Any:
    """Accelerate's ParallelismConfig, if this process has one."""
    accelerate = sys.modules.get("accelerate")
    if accelerate is None or not accelerate.state.is_initialized():
        return None
    return getattr(accelerate.state.AcceleratorState(), "parallelism_config", None)


def check_context_parallelism(contents: Contents) -> None:
    if not (config := _parallelism()) or not config.cp_enabled:
        return
    if contents.slice.size > 1:
        raise ConfigError(
            f"Accelerate's context parallelism (cp_size={config.cp_size}) slices each batch "
            "itself, so it needs whole rows. Leave the Loader's context_parallel out."
        )
    if contents.is_packed:
        raise ConfigError(
            "the Loader isolates the documents in a row, but Accelerate's context parallelism "
            f"(cp_size={config.cp_size}) drops the attention mask, so they would see each other. "
            "Use packing='single', or pass isolate=False to allow that."
        )


def check_accelerate(loader: _Loader) -> None:
    """Call it as a loop begins. It does nothing unless Accelerate divides a model or its rows."""
    if not (config := _parallelism()):
        return
    check_context_parallelism(loader._contents)
    sharing = config.cp_size * config.tp_size
    if sharing > 1 and (world_size := position_of(loader).ranks()[1]) == config.total_size:
        warn(
            f"the Loader has world_size={world_size}, so every rank gets other rows, but under "
            f"Accelerate's cp_size={config.cp_size} and tp_size={config.tp_size}, {sharing} ranks "
            "must get the same ones. Pass the data-parallel group as process_group."
        )


def check_lightning(position: Position) -> None:
    """Call it from `state_dict`. Warns if Lightning is saving a loader that it reads ahead of."""
    saver = sys._getframe(2).f_globals.get("__name__", "")
    if not position.has_end and saver.endswith(".utilities.combined_loader"):
        warn(
            "Lightning reads a batch ahead of a loader that has no length, so a resume from this "
            "checkpoint skips that batch. Give the Loader num_batches."
        )


class ShardedDataLoader(DataLoader[Any]):
    """A DataLoader whose batches are already this rank's share.

    Accelerator.prepare would wrap it and divide its batches among the ranks again, so it claims to
    be prepared already. It must then do that wrapper's other jobs itself: move batches to the
    device, and tell Accelerate when the last batch has come.
    """

    end_of_dataloader = False
    remainder = -1
    _moves_batches = False

    @property
    def _is_accelerate_prepared(self) -> bool:
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        # Accelerator.prepare sets the attribute on every object that it is given. So we know that
        # the user has called it, and expects batches on the device.
        self._moves_batches = True

    def _for_accelerate(self, batches: Iterator[Any], is_last: Callable[[int], bool]) -> Any:
        """Wraps `batches` if Accelerate is in use. `is_last(n)` tells if the n-th is the last."""
        accelerate = sys.modules.get("accelerate")
        if accelerate is None or not accelerate.state.is_initialized():
            return batches
        return _Announced(self, accelerate, batches, is_last)


class _Announced(Iterator[Any]):
    """Passes batches on, and tells Accelerate which loader is running and when it ends.

    It is not a generator, which would end for good at an error.
    """

    _is_registered = False

    def __init__(
        self,
        owner: ShardedDataLoader,
        accelerate: Any,
        batches: Iterator[Any],
        is_last: Callable[[int], bool],
    ) -> None:
        self._owner, self._batches, self._is_last = owner, batches, is_last
        self._state = accelerate.state.GradientState()
        self._device = accelerate.PartialState().device
        self._send = accelerate.utils.send_to_device
        self._count = 0

    def __next__(self) -> Any:
        owner = self._owner
        try:
            batch = next(self._batches)
        except StopIteration:
            self._leave()
            raise
        if not self._is_registered:
            self._state._add_dataloader(owner)
            self._is_registered = True
        self._count += 1
        owner.end_of_dataloader = False
        # If looking ahead meets a damaged file, the batch that needs that file will raise.
        with contextlib.suppress(ShardError):
            owner.end_of_dataloader = self._is_last(self._count)
        moves = owner._moves_batches and self._device.type != "cpu"
        return self._send(batch, self._device, True) if moves else batch

    def _leave(self) -> None:
        if self._is_registered and self._state.initialized:
            self._state._remove_dataloader(self._owner)
        self._is_registered = False

    __del__ = _leave


class Sampler:
    """The `loader.sampler` whose `set_epoch` frameworks call.

    It never moves back, because some frameworks say epoch 0 after they have restored a later one.
    """

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        if epoch > self._loader.epoch:
            self._loader.set_epoch(epoch)


class BatchSampler:
    """The `loader.batch_sampler` that Lightning expects of anything with a `sampler`.

    None would not do, as its DeepSpeed strategy reads `batch_size` here.
    """

    def __init__(self, position: Position) -> None:
        self._position = position

    @property
    def batch_size(self) -> int:
        return self._position.batch_size


class Batches(IterableDataset[Any]):
    def __init__(self, loader: _Loader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            raise ConfigError(
                "a Loader has its own threads, and each worker process would repeat its batches. "
                "Use loader.as_dataloader() as it is."
            )
        return iter(self.loader)


class LoaderView(ShardedDataLoader):
    use_stateful_dataloader = True  # So Accelerator.save_state and load_state include it.

    def __init__(self, dataset: Batches, **_: Any) -> None:
        """Ignores other arguments, which Lightning passes when it rebuilds this to predict."""
        super().__init__(dataset, batch_size=None)
        self._loader = loader = dataset.loader
        # These must be in the instance's dict, as Fabric's wrapper copies nothing else.
        self.__dict__["sampler"] = loader.sampler
        self.set_epoch = loader.set_epoch
        self.state_dict = loader.state_dict
        self.load_state_dict = loader.load_state_dict

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Any:
        # torch's own iterator would draw from the global random generator, and so change the run.
        position = position_of(self._loader)
        return self._for_accelerate(iter(self._loader), lambda _: position.is_at_end())
