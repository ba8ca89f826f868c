"""Keeps the fetcher within its limit on open files, which sockets count towards."""

import contextlib
import os
import resource

_PLENTY = 1 << 16
_RESERVED = 96  # For Python, for obstore, and for the trainer's connections: usually 64 at most.


def _limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(max(soft, hard), _PLENTY)


_SPARE = max(_limit() - _RESERVED, 16)
REQUESTS_AT_ONCE = min(_SPARE // 4, 1024)  # Each may take a second socket, to look up a name.
# Each of obstore's stores keeps idle sockets of its own, and each signed URL needs its own store.
# Making a store is slower than connecting, so a low limit costs sockets and not stores.
STORES = 256
IDLE_SOCKETS_OF_A_STORE = (_SPARE - 2 * REQUESTS_AT_ONCE) // STORES


def take_over() -> int:
    """Closes what the trainer left open, and returns a new number for standard input.

    The programs that a login runs would otherwise read the trainer's messages from it.
    """
    # Not a range of numbers, as a container may allow a billion.
    for number in map(int, os.listdir("/proc/self/fd")):
        if number > 2:
            with contextlib.suppress(OSError):  # One was the listing's own.
                os.close(number)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (_limit(), hard))
    moved = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return moved
