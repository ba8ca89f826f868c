"""Runs a trial in a new interpreter, with an empty cache."""

import logging
import multiprocessing
import os
import shutil
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from remote import servers
from remote.contender import Contender

_Contender = TypeVar("_Contender", bound=Contender)
_Result = TypeVar("_Result")


def keep_to_loopback() -> None:
    """Hides the user's own cloud settings from every client, and turns off telemetry."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=servers.KEY_ID,
        AWS_SECRET_ACCESS_KEY=servers.SECRET,
        AWS_DEFAULT_REGION=servers.REGION,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        DO_NOT_TRACK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        LITDATA_DISABLE_VERSION_CHECK="1",
        NO_PROXY="127.0.0.1",
    )


def silence_peers() -> None:
    warnings.simplefilter("ignore")
    for peer in ("litdata", "streaming"):
        logging.getLogger(peer).setLevel(logging.ERROR)


def in_new_process(call: Callable[[], _Result]) -> _Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call).result()


def _prepare_and_run(
    trial: Callable[[_Contender, int, Path], _Result], contender: _Contender, port: int, cache: Path
) -> _Result:
    os.environ["OMP_NUM_THREADS"] = "1"  # More only slow the peers' small copies down.
    # A spawned process would spawn its DataLoader's workers too, and each would import torch again.
    multiprocessing.set_start_method("fork", force=True)
    silence_peers()
    contender.load_modules()
    return trial(contender, port, cache)


def run_cold(
    trial: Callable[[_Contender, int, Path], _Result],
    contender: _Contender,
    port: int,
    folder: Path,
) -> _Result:
    """Calls `trial(contender, port, cache)`, where the cache is an empty folder in `folder`."""
    cache = folder / "cache"  # litdata resumes only with a cache of the same name.
    cache.mkdir()
    try:
        return in_new_process(partial(_prepare_and_run, trial, contender, port, cache))
    finally:
        shutil.rmtree(cache)
