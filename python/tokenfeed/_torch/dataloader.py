"""Real DataLoaders over batches that are already divided among the ranks.

The modules of integrations/ say which framework relies on each detail.
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tokenfeed._base import ConfigError
from tokenfeed._position.tracker import Tracker
from tokenfeed._run.frameworks import FRAMEWORKS
from tokenfeed._run.loops import Loops


class _Loader(Protocol):
    """What this module needs of a Loader, which imports it and so can't be imported here."""

    @property
    def _tracker(self) -> Tracker: ...
    @property
    def _loops(self) -> Loops: ...
    @property
    def batch_size(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def sampler(self) -> "Sampler": ...
    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...
    def set_epoch(self, epoch: int) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class ShardedDataLoader(DataLoader[Any]):
    """A DataLoader whose batches are already this rank's share. Nothing may divide them."""

    def _wrapped(self, batches: Iterator[Any], is_last: Callable[[int], bool]) -> Any:
        """For the framework in use. `is_last(n)` tells if the n-th batch is the last."""
        for framework in FRAMEWORKS:
            batches = framework.wrap(self, batches, is_last)
        return batches


class Sampler:
    """The `loader.sampler` whose `set_epoch` frameworks call.

    It never moves back, because some frameworks say epoch 0 after they have restored a later one.
    """

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        loader = self._loader
        if (
            not any(each.takes_epoch(loader._loops) for each in FRAMEWORKS)
            and epoch >= loader.epoch
        ):
            loader.set_epoch(epoch)


class BatchSampler:
    """The `loader.batch_sampler` that frameworks expect beside a `sampler`. They read its size."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    @property
    def batch_size(self) -> int:
        return self._tracker.batch_size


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
    def __init__(self, dataset: Batches, **_: Any) -> None:
        """Ignores other arguments, which a framework passes when it rebuilds a DataLoader."""
        super().__init__(dataset, batch_size=None)
        self._loader = loader = dataset.loader
        # These must be in the instance's dict, as a framework's wrapper may copy nothing else.
        self.__dict__["sampler"] = loader.sampler
        self.set_epoch = loader.set_epoch
        self.state_dict = loader.state_dict
        self.load_state_dict = loader.load_state_dict

    @property
    def batch_size(self) -> int:
        """Frameworks may take their own batch size from this."""
        return self._loader.batch_size

    @batch_size.setter
    def batch_size(self, _: int | None) -> None:
        """DataLoader's constructor sets it."""

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Any:
        # torch's own iterator would draw from the global random generator, and so change the run.
        tracker = self._loader._tracker
        return self._wrapped(iter(self._loader), lambda _: tracker.is_at_end())


for _framework in FRAMEWORKS:
    _framework.adapt(ShardedDataLoader, LoaderView)
