"""Runs the core's threads over some rows, and gives the fields of each batch their keys."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tokenfeed import _core
from tokenfeed._base import ConfigError, check
from tokenfeed._batches.fields import Contents

Batch: TypeAlias = dict[str, Any]
# (batch, rows without filler, tokens without padding, seconds waited for it, slots in a row)
Filled: TypeAlias = tuple[Batch, int, int, float, int]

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
        spec = self._spec = _core.FillSpec(
            contents, list(contents.sides[0].values()), slicing.batch_size
        )
        self._keys = [
            (key, i, field) for i, keys in enumerate(contents.sides) for key, field in keys.items()
        ]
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
        sides, rows, tokens, waited, width, _, _ = taken
        batch = {}
        for (
            key,
            side,
            field,
        ) in self._keys:  # Before Python 3.12, a comprehension would cost a call.
            batch[key] = False if field == "use_cache" else sides[side][field]
        return batch, rows, tokens, waited, width

    def close(self) -> None:
        self._native.stop()

    def _take(self) -> "_core.Taken | None":
        return self._native.next()
