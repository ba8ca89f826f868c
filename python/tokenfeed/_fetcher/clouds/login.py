"""Holds the keys of one login, so that all threads, folders and corpora share them."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenfeed._fetcher.failures import failure_of_login
from tokenfeed._fetcher.messages import Failure

# In seconds. Many refusals are normal, as of a missing file, and logging in again cures none.
_BETWEEN_RENEWALS = 10.0
_AFTER_THROTTLING = 1.0


class Access(NamedTuple):
    """What obstore needs besides storage_options, as pairs of a name and a value."""

    settings: tuple[tuple[str, str], ...] = ()
    keys: tuple[tuple[str, str | None], ...] = ()


# Gives the current access, and renews keys that are about to expire.
Source = Callable[[], Access]


class Login:
    """`start` walks the library's chain of credentials. `files` are what a login command writes."""

    def __init__(self, scheme: str, start: Callable[[], Source], files: list[str]) -> None:
        self._scheme, self._start, self._files = scheme, start, files
        self._lock = threading.Lock()
        self._source: Source | None = None
        self._access = Access()
        self._versions: list[Any] = []
        self._failure = Failure("")
        self._failed_until = self._renewed_at = -math.inf

    def access(self) -> Access:
        asked_at = time.monotonic()
        with self._lock:
            # The threads that have waited for a failing fetch don't each repeat it.
            if asked_at >= self._failed_until:
                try:
                    return self._fetch()
                except Exception as error:
                    self._source, self._failure = None, failure_of_login(error, self._scheme)
                    rest = _AFTER_THROTTLING if self._failure.kind == "busy" else 0
                    self._failed_until = time.monotonic() + rest
            raise Failure(*self._failure.args)

    def notice_files(self) -> None:
        """Starts again if the user has logged in since the keys were fetched."""
        with self._lock:
            if self._versions != self._versions_of_files():
                self._source = None

    def notice_refusal(self, refused: Access) -> None:
        self.notice_files()
        with self._lock:
            now = time.monotonic()
            if refused.keys == self._access.keys and now >= self._renewed_at + _BETWEEN_RENEWALS:
                self._source, self._renewed_at = None, now

    def _fetch(self) -> Access:
        source = self._source or self._start()
        self._access = source()
        if self._source is None:
            self._source, self._versions = source, self._versions_of_files()
        return self._access

    def _versions_of_files(self) -> list[Any]:
        versions = []
        for path in self._files:
            with contextlib.suppress(OSError):
                status = os.stat(path)
                versions.append((path, status.st_mtime_ns, status.st_size))
        return versions
