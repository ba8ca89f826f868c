"""What the trials need to know of a loader."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def load_modules(self) -> None:
        """Imports all that it needs, before the clock starts."""

    def open(self, port: int, cache: Path) -> Any:
        """A loader of one shuffled epoch, which has `state_dict` and `load_state_dict`."""

    def batches(self, loader: Any) -> Iterator[int]:
        """Makes each batch's int64 inputs and targets, and gives the number of its tokens."""
