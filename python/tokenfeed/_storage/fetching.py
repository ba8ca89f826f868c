"""The trainer's side of the fetcher, the process that reads URLs."""

import functools
import os
import pickle
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from tokenfeed import _core, _fetcher
from tokenfeed._base import ConfigError

# The clients read the variables of the environment whose names have one of these.
_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "HF_", "SERVICE_ACCOUNT", "SSL_CERT", "_PROXY")
# For the fetcher: its threads share freed memory and use it again; obstore starts two threads, and
# not one for each core; and huggingface_hub doesn't log each of its own tries.
_TUNING = {
    b"MALLOC_ARENA_MAX": b"2",
    b"MALLOC_MMAP_THRESHOLD_": b"%d" % (4 << 20),
    b"MALLOC_TRIM_THRESHOLD_": b"%d" % (64 << 20),
    b"TOKIO_WORKER_THREADS": b"2",
    b"HF_HUB_VERBOSITY": b"error",
}


def checked_options(options: Any) -> dict[str, Any]:
    """A copy of the user's storage_options, which may be None."""
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"storage_options must be a dict, not a {type(options).__name__}.")
    checked = dict(options or {})
    retries = checked.get("retry_config", {})
    limit = retries.get("retry_timeout", timedelta()) if isinstance(retries, dict) else None
    if not isinstance(limit, timedelta):
        raise ConfigError(
            'storage_options needs a retry_config like {"retry_timeout": timedelta(hours=1)}.'
        )
    return checked


def store_for(options: dict[str, Any]) -> _core.Store:
    try:
        settings = pickle.dumps(options)
    except Exception as error:
        raise ConfigError(
            f"storage_options can't be pickled ({type(error).__name__}), but another process reads "
            "the URLs. Pass plain values; or for boto3's keys, set AWS_PROFILE."
        ) from None
    variables = (pair for pair in os.environ.items() if any(map(pair[0].upper().count, _VARIABLES)))
    return _core.Store(_fetcher_for(frozenset(variables)), settings)


@functools.lru_cache(1)
def _fetcher_for(variables: frozenset[tuple[str, str]]) -> _core.Fetcher:
    """All corpora share one fetcher, unless those variables have changed between them."""
    script = os.path.join(os.path.dirname(_fetcher.__file__), "__main__.py")
    command = [sys.executable, script, *map(os.path.abspath, sys.path)]
    environment = os.environb | _TUNING
    return _core.Fetcher(list(map(os.fsencode, command)), list(map(b"=".join, environment.items())))
