"""The trainer's side of the fetcher, the process that reads URLs."""

import functools
import io
import os
import pickle
import re
import sys
from collections.abc import Callable, Mapping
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
_FEWEST_BYTES, _MOST_BYTES = 1 << 12, 1 << 24  # That a small read fetches.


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


class RangeFile(io.RawIOBase):
    """A file of `size` bytes, read by `fetch(start, stop)`. Reading on fetches ever more."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch = size, fetch
        self._position = self._held_from = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readall(self) -> bytes:
        start, self._position = self._position, max(self._position, self._size)
        return self._fetch(start, self._size) if start < self._size else b""

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        at = self._position - self._held_from
        if not 0 <= at < len(self._held):
            grown = min(4 * at, _MOST_BYTES) if at == len(self._held) else 0
            stop = min(self._position + max(len(buffer), grown, _FEWEST_BYTES), self._size)
            self._held, self._held_from, at = self._fetch(self._position, stop), self._position, 0
        part = self._held[at : at + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
