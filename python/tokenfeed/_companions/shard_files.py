"""What the core needs to know of a shard, beyond what its own bytes say."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenfeed import _files
from tokenfeed._errors import ShardError
from tokenfeed._manifest import Manifest


class Bytes(NamedTuple):
    """A file from `offset` on; or `array`, which errors then call by that path."""

    path: str
    offset: int = 0
    array: npt.NDArray[Any] | None = None


@dataclass
class ShardFiles:
    tokens: Bytes
    format: str | None = None  # As users know it.
    layout: str | None = None  # The core's parser; by default it recognises one.
    dtype: str | None = None
    ends: Bytes | None = None
    mask: Bytes | None = None
    weights: Bytes | None = None
    pairs: Bytes | None = None
    delimiters: Bytes | None = None
    indexed_tokens: int = 0
    manifest: Manifest | None = None

    @property
    def path(self) -> str:
        return self.tokens.path

    def read_as_bare(self, format: str, count: int, source: str, stated: str | None) -> None:
        """Takes the tokens' width from the `count` that the file `source` gives."""
        size = _files.size_of(self.path)
        widths: tuple[int, ...] = (2, 4) if format == "datatrove" else (1, 2, 4, 8)
        if stated is not None:
            widths = (np.dtype(stated).itemsize,)
        if not (fitting := [width for width in widths if width * count == size]):
            raise ShardError(
                f"{self.path}: {source} promises {count:,} {stated or format} tokens, which does "
                f"not match the file's {size:,} bytes. It was cut short or left unfinished, or "
                "dtype is wrong. Copy or make both files again."
            )
        self.format, self.layout = format, "raw"
        self.dtype = stated or ("int64" if fitting[0] == 8 else f"uint{8 * fitting[0]}")
