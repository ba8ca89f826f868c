"""Notices a Loader that runs in a DataLoader's worker process."""

import os

from torch.utils.data import get_worker_info

from tokenfeed._base import ConfigError, warn

_WAY_OUT = (
    "A Loader has its own threads: use it directly, or its as_dataloader(). Or make one in each "
    "worker, with its own rank and world_size."
)


class WorkerCheck:
    """Make it where the loader is made. `has_own_rank` says that the user gave the rank."""

    def __init__(self, has_own_rank: bool) -> None:
        # A loader that a worker makes for itself can have rows, or files, that no other has.
        self._maker = os.getpid() if get_worker_info() else None
        self._allowed_in = self._maker if has_own_rank else None

    def __call__(self) -> None:
        if (worker := get_worker_info()) is None or self._allowed_in == os.getpid():
            return
        count = worker.num_workers
        if count > 1 and self._maker != os.getpid():
            raise ConfigError(
                f"this Loader runs in each of a DataLoader's {count} workers, so each batch would "
                f"come {count} times. {_WAY_OUT}"
            )
        self._allowed_in = os.getpid()
        repeats = f" If all {count} workers read the same files, each batch comes {count} times."
        warn(
            "this Loader runs in a DataLoader's worker, whose position the main process never "
            f"sees, so each epoch may have the same order.{repeats * (count > 1)} {_WAY_OUT}"
        )
