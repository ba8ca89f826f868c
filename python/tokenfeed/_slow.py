"""Says why a call takes long, if it does."""

import contextlib
import logging
import threading
from collections.abc import Iterator

_PATIENCE_SECONDS = 5.0


@contextlib.contextmanager
def logged_when_slow(purpose: str) -> Iterator[None]:
    log = logging.getLogger("tokenfeed").warning
    text = "tokenfeed: %s takes one pass over the documents' lengths; still working."
    timer = threading.Timer(_PATIENCE_SECONDS, log, (text, purpose))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
