"""Runs the core's threads over some rows."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeAlias

from tokenfeed import _core
from tokenfeed._base import ConfigError, check
from tokenfeed._run.contents import Contents

Batch: TypeAlias = dict[str, Any]
# (batch, rows without filler, tokens without padding, seconds waited for it, slots in a row,
# a bit for each of _core.HAZARDS)
Filled: TypeAlias = tuple[Batch, int, int, float, int, int]

_BYTES_AHEAD = 8 << 20
# How much is read at a time; see csrc/prefetch/bundle.h. The rows don't depend on it.
_BUNDLE_BYTES = 8 << 20


class Run(_core.Run):
    """Consecutive batches, made ahead on threads that end with `close` or with this object.

    Args:
        prefetch: How many batches are made ahead; by default, as many as fill a few MiB.
        torch: That module, for the core to make tensors with. If None, a subclass makes them.
        lent: Whether the core waits to be lent a buffer for each batch, instead of using its own.
    """

    def __init__(
        self,
        rows: _core.RowSource,
        slicing: _core.Slicing,
        contents: Contents,
        num_threads: int,
        prefetch: int | None,
        torch: ModuleType | None,
        lent: bool = False,
    ) -> None:
        sides = contents.sides
        fields, size = list(sides[0].values()), slicing.batch_size
        self._spec = spec = _core.FillSpec(contents, fields, size, contents.max_segments(size))
        keys = [(key, i, field) for i, side in enumerate(sides) for key, field in side.items()]
        self._buffer_bytes = max(spec.buffer_bytes, 1)
        by_size = min(_BYTES_AHEAD // self._buffer_bytes, 32)
        self._depth = depth = prefetch or max(by_size, 2 * num_threads, 3)
        if (ahead := depth * self._buffer_bytes) > check.MEMORY:
            raise ConfigError(
                f"{depth} batches made ahead would take {ahead:,} bytes, more than this machine "
                "has. Lower prefetch, num_threads or batch_size."
            )
        super().__init__(rows, slicing, spec, keys, num_threads, depth, lent, _BUNDLE_BYTES, torch)

    def __iter__(self) -> Iterator[Filled]:
        return self
