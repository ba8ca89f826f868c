"""Tries a request again until it succeeds, fails for good, or has failed for too long."""

import collections
import contextlib
import itertools
import math
import random
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from tokenfeed._fetcher import descriptors, urls
from tokenfeed._fetcher.failures import failure_for
from tokenfeed._fetcher.messages import Failure

_Result = TypeVar("_Result")

# All in seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0
_QUIET = 5.0  # After this long, a line is logged.
_PATIENCE = 15 * 60.0
_PATIENCE_WITH_STRANGERS = 10.0  # A server that has never answered is probably the wrong one.

_lock = threading.Lock()
_requests = threading.Semaphore(descriptors.REQUESTS_AT_ONCE)
_answered: set[str] = set()  # Roots of URLs.
_stuck: collections.Counter[str] = collections.Counter()  # Requests that are past _QUIET, by root.


def retried(
    attempt: Callable[[], _Result],
    url: str,
    options: dict[str, Any],
    pause: Callable[[float], None],
    is_listed: bool,
) -> _Result:
    """`pause` sleeps, and raises if the answer is no longer wanted. `is_listed` says that the URL
    has been reached before, perhaps by an earlier fetcher."""
    root = urls.split(urls.without_secrets(url))[0]
    config = options.get("retry_config", {})
    backoff = config.get("backoff", {})
    ceiling = _seconds(backoff.get("max_backoff"), _LONGEST_PAUSE)
    longest = _seconds(backoff.get("init_backoff"), _FIRST_PAUSE)
    started, is_stuck = time.monotonic(), False
    retries = itertools.count()
    try:
        while True:
            try:
                with _requests:
                    result = attempt()
            except BaseException as error:
                failure = failure_for(error, options, url)
            else:
                _answered.add(root)
                return result
            if failure.kind not in ("busy", "unreachable", "login"):
                raise failure
            has_answered = failure.kind == "unreachable" and root in _answered
            is_known = is_listed or failure.kind == "busy" or has_answered
            usual = _PATIENCE if is_known else _PATIENCE_WITH_STRANGERS
            patience = _seconds(config.get("retry_timeout"), usual)
            waited = time.monotonic() - started
            if waited >= patience or next(retries) >= config.get("max_retries", math.inf):
                raise Failure(f"after {waited:.0f} s of tries, {failure.text}")
            if waited + failure.wait >= _QUIET and not is_stuck:
                is_stuck = True
                _note_stuck(root, failure)
            # Pauses are random, so that a thousand ranks don't come back together.
            pause(min(failure.wait, patience - waited) + random.uniform(longest / 2, longest))
            longest = min(backoff.get("base", 2) * longest, ceiling)
    finally:
        with _lock:
            _stuck[root] -= is_stuck


def _seconds(given: timedelta | None, default: float) -> float:
    return default if given is None else given.total_seconds()


def _note_stuck(root: str, failure: Failure) -> None:
    """Logs one line for an outage, however many requests it holds up."""
    with _lock:
        _stuck[root] += 1
        is_first = _stuck[root] == 1
    if is_first:
        cause, _, way_out = failure.text.partition(". ")
        advice = f" {way_out}" if failure.kind == "login" else ""  # The user can end that wait.
        with contextlib.suppress(OSError):
            print(f"tokenfeed: {root}: {cause}; still trying.{advice}", file=sys.stderr, flush=True)
