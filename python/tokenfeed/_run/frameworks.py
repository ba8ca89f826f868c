"""Where a loader lets training frameworks' habits be dealt with. integrations/ has the habits."""

from collections.abc import Callable, Iterator
from typing import Any

from tokenfeed._run.loops import Loops
from tokenfeed._run.supply import Supply


class Framework:
    """Each method is called at that point in any program, so it must be quick to do nothing."""

    def adapt(self, sharded: Any, view: Any) -> None:
        """Called once, with the classes ShardedDataLoader and LoaderView, to add attributes."""

    def on_len(self, supply: Supply) -> None:
        """The user asks for the loader's length."""

    def on_iter(self, loops: Loops) -> None:
        """An iterator is made. Its loop begins later, when it first asks for a batch."""

    def on_loop(self, supply: Supply) -> None:
        """A loop is about to begin. This may raise."""

    def takes_epoch(self, loops: Loops) -> bool:
        """`sampler.set_epoch` is called. True if that has been dealt with here."""
        return False

    def wrap(self, view: Any, batches: Iterator[Any], is_last: Callable[[int], bool]) -> Any:
        """The iterator of a ShardedDataLoader. `is_last(n)` tells if its n-th batch is the last."""
        return batches


FRAMEWORKS: list[Framework] = []
