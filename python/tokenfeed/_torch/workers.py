"""Notices a Loader that runs in a DataLoader's worker process."""

import os

from torch.utils.data import get_worker_info

from tokenfeed._base import ConfigError, warn

_WAY_OUT = "A Loader has its own threads: use it directly, or its as_dataloader()."


class WorkerCheck:
    """Make it where the loader is made. `has_own_rank` says that the user gave the rank."""

    def __init__(self, has_own_rank: bool) -> None:
        # A loader that a worker makes for itself, with a rank, can have rows that no other has.
        self._allowed_in = os.getpid() if has_own_rank and get_worker_info() else None

    def __call__(self) -> None:
        if (worker := get_worker_info()) is None or self._allowed_in == os.getpid():
            return
        if worker.num_workers > 1:
            raise ConfigError(
                f"this Loader runs in each of a DataLoader's {worker.num_workers} workers, so each "
                f"batch would come {worker.num_workers} times. {_WAY_OUT} Or make one in each "
                "worker, with its own rank and world_size."
            )
        self._allowed_in = os.getpid()
        warn(
            "this Loader runs in a DataLoader's worker, whose position the main process never "
            f"sees: state_dict() stays behind, and each epoch may have the same order. {_WAY_OUT}"
        )
