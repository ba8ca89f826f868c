"""Many documents in a few arrays, as they pass between readers and writers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenfeed import _core

Tokens: TypeAlias = npt.NDArray[np.integer[Any]]
Weights: TypeAlias = npt.NDArray[np.float32]
Numbers: TypeAlias = npt.NDArray[np.int64]  # Such as lengths, positions or indices.

# An entry of a .pairs file: the core's Pair, with the fields start, lengths, prompt_length, unused
# and logps. A pair is one document: the chosen sequence, then the rejected one.
PAIR = _core.PAIR


def pair_entry(
    chosen: int, rejected: int, prompt: int, logps: Sequence[float] = (np.nan, np.nan)
) -> tuple[Any, ...]:
    """One PAIR entry, from the lengths of its parts. ShardWriter sets its start later."""
    return 0, (chosen, rejected), prompt, 0, tuple(logps)


@dataclass(frozen=True)
class Documents:
    """Documents joined in `tokens`, with their `lengths`. `weights` has a value for each token."""

    tokens: Tokens
    lengths: Numbers
    weights: Weights | None = None
    pairs: npt.NDArray[np.void] | None = None
    ids: Sequence[str | None] | None = None
    # For each document, whether it comes from the same record as the one before it.
    joins: npt.NDArray[np.bool_] | None = None
    columns: Any = None  # A pyarrow.Table with a row for each document, or None.

    @staticmethod
    def of(
        tokens: Sequence[Tokens],
        weights: Sequence[Weights | None],
        pairs: Sequence[tuple[Any, ...]] = (),
    ) -> "Documents":
        joined = None
        if any(part is not None for part in weights):
            joined = np.concatenate(
                [
                    np.ones(len(ids), np.float32) if part is None else part
                    for ids, part in zip(tokens, weights, strict=True)
                ]
            )
        return Documents(
            tokens[0] if len(tokens) == 1 else np.concatenate(tokens or [np.zeros(0, np.uint8)]),
            np.fromiter(map(len, tokens), np.int64),
            joined,
            np.array(list(pairs), PAIR) if pairs else None,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def edges(self) -> Numbers:
        """Where each document starts, and then the end: lengths 3 and 4 give 0, 3 and 7."""
        return np.concatenate(([0], np.cumsum(self.lengths)))

    def part(self, first: int, stop: int) -> "Documents":
        span = slice(self.edges[first], self.edges[stop])
        return Documents(
            self.tokens[span],
            self.lengths[first:stop],
            None if self.weights is None else self.weights[span],
            None if self.pairs is None else self.pairs[first:stop],
            None if self.ids is None else self.ids[first:stop],
            None if self.joins is None else self.joins[first:stop],
            None if self.columns is None else self.columns.slice(first, stop - first),
        )
