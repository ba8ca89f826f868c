"""The trainer's side of the fetcher, the process that reads URLs."""

import functools
import os
import pickle
import re
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from tokenfeed import _core, _fetcher
from tokenfeed._base import ConfigError

# The variables of the environment that the clients and the logins read.
_VARIABLES = re.compile(
    r"(?i)(AWS|AZURE|BOTO|CLOUDSDK|GCE|GOOGLE|HF|IDENTITY|MSI|SSL_CERT)_\w+"
    r"|\w+_(PROXY|CA_BUNDLE)|SERVICE_ACCOUNT|HOME|PATH"
)
# For the fetcher: its threads share freed memory and use it again; and obstore starts two threads,
# not one for each core.
_TUNING = {
    b"MALLOC_ARENA_MAX": b"2",
    b"MALLOC_MMAP_THRESHOLD_": b"%d" % (4 << 20),
    b"MALLOC_TRIM_THRESHOLD_": b"%d" % (64 << 20),
    b"TOKIO_WORKER_THREADS": b"2",
}
_RETRY_CONFIG = {
    "retry_timeout": timedelta,
    "max_retries": int,
    "backoff": {"init_backoff": timedelta, "max_backoff": timedelta, "base": int | float},
}


def checked_options(options: Any) -> dict[str, Any]:
    """A copy of the user's storage_options, which may be None."""
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"storage_options must be a dict, not a {type(options).__name__}.")
    checked = dict(options or {})
    if not _fits(checked.get("retry_config", {}), _RETRY_CONFIG):
        raise ConfigError(
            'storage_options needs a retry_config like {"retry_timeout": timedelta(hours=1)}. It '
            'may also have "max_retries", and a "backoff" with the timedeltas "init_backoff" and '
            '"max_backoff" and the number "base".'
        )
    return checked


def _fits(value: Any, kind: Any) -> bool:
    if not isinstance(kind, dict):
        return isinstance(value, kind)
    return isinstance(value, dict) and all(k in kind and _fits(value[k], kind[k]) for k in value)


def store_for(options: dict[str, Any]) -> _core.Store:
    try:
        settings = pickle.dumps(options)
    except Exception as error:
        raise ConfigError(
            f"storage_options can't be pickled ({type(error).__name__}), but another process reads "
            "the URLs. Pass plain values; or give no keys, and your login is used."
        ) from None
    variables = (pair for pair in os.environ.items() if _VARIABLES.fullmatch(pair[0]))
    return _core.Store(_fetcher_for(frozenset(variables)), settings)


@functools.lru_cache(1)
def _fetcher_for(variables: frozenset[tuple[str, str]]) -> _core.Fetcher:
    """All corpora share one fetcher, unless those variables have changed between them."""
    script = os.path.join(os.path.dirname(_fetcher.__file__), "__main__.py")
    command = [sys.executable, script, *map(os.path.abspath, sys.path)]
    environment = os.environb | _TUNING
    return _core.Fetcher(list(map(os.fsencode, command)), list(map(b"=".join, environment.items())))
