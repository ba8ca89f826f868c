"""Real DataLoaders over batches that are already divided among the ranks."""

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tokenfeed._errors import ConfigError

if TYPE_CHECKING:
    from tokenfeed._loader import Loader


class ShardedDataLoader(DataLoader[Any]):
    """Accelerate would divide it again unless it looks prepared; so it does the rest of what
    Accelerate's wrapper would."""

    end_of_dataloader = False
    remainder = -1
    _moves_batches = False

    @property
    def _is_accelerate_prepared(self) -> bool:
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        self._moves_batches = True  # Accelerator.prepare sets this on all that it is given.

    def _for_accelerate(self, batches: Iterator[Any], is_last: Callable[[int], bool]) -> Any:
        """`is_last` is asked after each batch, with the number that have come."""
        accelerate = sys.modules.get("accelerate")
        if accelerate is None or not accelerate.state.is_initialized():
            return batches
        return self._registered(accelerate, batches, is_last)

    def _registered(
        self, accelerate: Any, batches: Iterator[Any], is_last: Callable[[int], bool]
    ) -> Iterator[Any]:
        state, device = accelerate.state.GradientState(), accelerate.PartialState().device
        self.end_of_dataloader = False
        state._add_dataloader(self)
        try:
            for count, batch in enumerate(batches, 1):
                self.end_of_dataloader = is_last(count)
                moves = self._moves_batches and device.type != "cpu"
                yield accelerate.utils.send_to_device(batch, device, True) if moves else batch
        finally:
            if state.initialized:
                state._remove_dataloader(self)


class Sampler:
    """What frameworks call to say which epoch it is. After a restore, some say 0."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        if epoch > self._loader.epoch:
            self._loader.set_epoch(epoch)


class Batches(IterableDataset[Any]):
    def __init__(self, loader: "Loader") -> None:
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
        """Lightning rebuilds a DataLoader for predicting, with more arguments."""
        super().__init__(dataset, batch_size=None)
        self._loader = loader = dataset.loader
        # In the instance's dict, which is all that Fabric's wrapper copies.
        self.__dict__["sampler"] = loader.sampler
        self.set_epoch = loader.set_epoch
        self.state_dict = loader.state_dict
        self.load_state_dict = loader.load_state_dict

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Any:
        # Not torch's iterator, which draws from the global random generator.
        return self._for_accelerate(iter(self._loader), lambda _: self._loader._is_at_end())
