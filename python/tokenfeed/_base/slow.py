"""Logs a message when a call takes long, to say what it is doing."""

import contextlib
import logging
import threading
from collections.abc import Iterator

_PATIENCE_SECONDS = 5.0
_ONE_PASS = "takes one pass over the documents' lengths"


@contextlib.contextmanager
def logged_when_slow(purpose: str, reason: str = _ONE_PASS) -> Iterator[None]:
    log = logging.getLogger("tokenfeed").warning
    text = "tokenfeed: %s %s; still working."
    timer = threading.Timer(_PATIENCE_SECONDS, log, (text, purpose, reason))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
