"""Keeps objects usable in a forked child, which has none of its parent's other threads."""

import os
import threading
import weakref


class Locked:
    """Has a `lock`. A forked child gets a new one, as a thread that it lacks may hold the old."""

    def __init__(self) -> None:
        self._renew()
        _alive.add(self)

    def _renew(self) -> None:
        """Runs at construction, and again in each forked child."""
        self.lock = threading.RLock()


_alive: "weakref.WeakSet[Locked]" = weakref.WeakSet()


def _renew_all() -> None:
    for each in _alive:
        each._renew()


os.register_at_fork(after_in_child=_renew_all)
