"""Pickles that load even where their data can't be read."""

from typing import Any


class Deferring:
    """A base for objects that are unpickled only at their first use, if that needs a server.

    A checkpoint may hold one among much else, all of which must load without the server's keys.
    Each attribute that `_unpickle` sets is declared in the class, as `later()`.
    """

    def _to_pickle(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _needs_server(self, state: tuple[Any, ...]) -> bool:
        raise NotImplementedError

    def _unpickle(self, state: tuple[Any, ...]) -> None:
        raise NotImplementedError

    @property
    def _is_deferred(self) -> bool:
        return "_deferred" in vars(self)

    def __getstate__(self) -> tuple[Any, ...]:
        return vars(self).get("_deferred") or self._to_pickle()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self._needs_server(state):
            self._deferred = state
        else:
            self._unpickle(state)


class _Later:
    """Python asks it only while the object has no attribute of that name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Deferring | None, owner: type[Deferring]) -> Any:
        own = {} if instance is None else vars(instance)
        if state := own.get("_deferred"):
            # On a twin, so that neither an error nor another thread meets a half-made object.
            (twin := object.__new__(owner))._unpickle(state)
            own.update(own.setdefault("_made", vars(twin)))
            own.pop("_deferred", None)
        if self._name not in own:
            raise AttributeError(self._name)
        return own[self._name]


def later() -> Any:
    return _Later()
