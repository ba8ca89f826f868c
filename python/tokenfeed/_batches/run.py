"""Runs the core's threads over some rows, and names what they make."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tokenfeed import _core
from tokenfeed._base import arguments as check
from tokenfeed._base.errors import ConfigError
from tokenfeed._batches.fields import Contents

Batch: TypeAlias = dict[str, Any]
# A batch; its rows and its tokens, without filler or padding; the seconds waited; a row's slots.
Filled: TypeAlias = tuple[Batch, int, int, float, int]

# The plain numbers with which the core's values start. They come once for each side.
SCALARS = ("segments", "max_seqlen", "num_targets", "num_labels")
_BYTES_AHEAD = 8 << 20


class Run(Iterator[Filled]):
    """Consecutive batches, made ahead on threads that end with `close` or with this object.

    Args:
        prefetch: How many batches are made ahead; by default, as many as fill a few MiB.
        wrap: Makes a tensor of each field's NumPy array. If None, `_take` must add the tensors.
        lent: Whether the core waits to be lent a buffer for each batch, instead of using its own.
    """

    def __init__(
        self,
        rows: _core.RowSource,
        slicing: _core.Slicing,
        contents: Contents,
        num_threads: int,
        prefetch: int | None,
        wrap: Callable[[Any], Any] | None,
        lent: bool = False,
    ) -> None:
        self._spec = spec = contents.spec(slicing.batch_size)
        self._keys = _index_of_each_key(contents.sides, [field for field, *_ in spec.regions()])
        self._buffer_bytes = max(spec.buffer_bytes, 1)
        by_size = min(_BYTES_AHEAD // self._buffer_bytes, 32)
        self._depth = depth = prefetch or max(by_size, 2 * num_threads, 3)
        if (ahead := depth * self._buffer_bytes) > check.MEMORY:
            raise ConfigError(
                f"{depth} batches made ahead would take {ahead:,} bytes, more than this machine "
                "has. Lower prefetch, num_threads or batch_size."
            )
        self._native = _core.Run(rows, slicing, spec, num_threads, depth, lent, wrap)

    @property
    def is_inherited(self) -> bool:
        """Whether it was started before this process forked from its parent."""
        return self._native.is_inherited

    def __next__(self) -> Filled:
        if (taken := self._take()) is None:
            raise StopIteration
        values, rows, tokens, waited, width, _ = taken
        batch = {}
        for key, index in self._keys:  # Before Python 3.12, a comprehension would cost a call.
            batch[key] = values[index]
        return batch, rows, tokens, waited, width

    def close(self) -> None:
        self._native.stop()

    def _take(self) -> "_core.Taken | None":
        return self._native.next()


def _index_of_each_key(
    sides: tuple[dict[str, str], ...], tensors: list[str]
) -> list[tuple[str, int]]:
    """Where each key's value is in the core's list, which `Taken` in _core.pyi describes."""
    order = [(side, field) for side in range(len(sides)) for field in SCALARS]
    order += [(0, "use_cache"), *((side, field) for side in range(len(sides)) for field in tensors)]
    return [
        (key, order.index((0 if field == "use_cache" else side, field)))
        for side, keys in enumerate(sides)
        for key, field in keys.items()
    ]
