"""The batch size and the transform, which can change as a run goes, and how a state restores them.

A state brings a changed value back if the loader was made with the same value as the saved one. So
the same script goes on as it was, and an edit to the script wins.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from tokenfeed._base import StateError, check

Masking: TypeAlias = list[Any]  # The arguments of a MaskedLM, as JSON has them.


class BatchSize(NamedTuple):
    """`made_with` and `now` count the rows of one rank. A state counts those of all ranks."""

    made_with: int
    now: int
    is_changed: bool = False  # Whether set_batch_size has made `now`, in this run or the saved one.
    # A loaded state's two global sizes, until the ranks are known. The first is 0 if the saved
    # loader's size was never changed, or if the state doesn't say.
    loaded: tuple[int, int] | None = None
    preset: int = 0  # What set_batch_size was given before any batch or load, if anything.

    def changed_to(self, size: int) -> "BatchSize":
        is_changed = self.is_changed or size != self.made_with
        return self._replace(now=size, is_changed=is_changed, loaded=None)

    def to_save(self, world_size: Callable[[], int]) -> list[int] | None:
        if self.loaded:
            return list(self.loaded) if self.loaded[0] else None
        return [self.made_with * world_size(), self.now * world_size()] if self.is_changed else None

    def after_loading(self, state: Mapping[str, Any]) -> "BatchSize":
        if "batch_sizes" in state:
            first, last = (
                check.integer("a size", n, 1, check.MAX_COUNT) for n in state["batch_sizes"]
            )
            return self._replace(loaded=(first, last))
        return self._replace(loaded=(0, state["global_batch"]) if self.is_changed else None)

    def settled(self, world_size: int) -> "BatchSize":
        """The saved size, if this loader was made as the saved one was, or has that size already.

        Otherwise the size that this loader was made with, or its preset if the state has no change.
        """
        if self.loaded is None:
            return self
        first, last = self.loaded
        if first != self.made_with * world_size and last != self.now * world_size:
            size = self.preset if self.preset and not first else self.made_with
            return self._replace(is_changed=False).changed_to(size)
        if last % world_size:
            raise StateError(
                f"the state's global batch had been changed to {last:,} rows, which {world_size:,} "
                "ranks can't share evenly. Call set_batch_size after loading it, to choose a size."
            )
        return self._replace(is_changed=True).changed_to(last // world_size)


class Choices(NamedTuple):
    size: BatchSize
    first_masking: Masking | None  # That of the transform which the loader was made with.
    masking: Masking | None
    preset_masking: Masking | None = None  # As `BatchSize.preset`.

    def to_save(self, world_size: Callable[[], int]) -> dict[str, Any]:
        maskings = [self.first_masking, self.masking]
        return {
            "batch_sizes": self.size.to_save(world_size),
            "transforms": self.masking != self.first_masking and maskings,
        }

    def after_loading(self, state: Mapping[str, Any]) -> "Choices":
        masking = self.preset_masking or self.first_masking
        if self.first_masking and "transforms" in state:
            made_with, latest = state["transforms"]
            masking = latest if made_with == self.first_masking else self.first_masking
        return self._replace(size=self.size.after_loading(state), masking=masking)
