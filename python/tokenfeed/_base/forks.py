"""Keeps objects usable in a forked child, which has none of its parent's other threads."""

import os
import threading
import weakref


class Locked:
    """A base for objects that have a `lock`.

    A forked child gets a new lock. The old one may be held by a thread that the child doesn't have,
    and would then never be released.
    """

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
