"""Refuses a Loader that runs in a DataLoader's worker process, unless it is meant to."""

import os

from torch.utils.data import get_worker_info

from tokenfeed._base import ConfigError


class WorkerCheck:
    """Make it where the loader is made. `has_own_rank` says that the user gave the rank."""

    def __init__(self, has_own_rank: bool) -> None:
        # A loader that a worker makes for itself can have rows, or files, that no other has.
        self._allowed_in = os.getpid() if has_own_rank and get_worker_info() else None

    def __call__(self) -> None:
        if (worker := get_worker_info()) is None or self._allowed_in == os.getpid():
            return
        harm = "each epoch would have the same order"
        if worker.num_workers > 1:
            harm = f"each batch would come {worker.num_workers} times"
        raise ConfigError(
            f"this Loader runs in a DataLoader's worker, so {harm}. A Loader has its own threads: "
            "use it directly, or its as_dataloader(). Or make one in each worker, and give it rank "
            "and world_size: 0 and 1 if each has its own files."
        )
