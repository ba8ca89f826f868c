"""Turns the argument of `Corpus.select` into runs of documents.

The numbers 4, 5, 6 and 1 are two runs, [[4, 7], [1, 2]].
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ConfigError
from tokenfeed._corpus.metadata import Numbers

_FEWEST_FLAGS = 8  # So many numbers that are all 0 or 1 are hardly meant as numbers.


def one_dimensional(name: str, given: Any, wanted: str) -> npt.NDArray[Any]:
    try:
        values = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    except (TypeError, ValueError, RuntimeError):
        values = np.asarray(None)
    if values.ndim != 1:
        found = f"of shape {values.shape}" if values.ndim else f"a {type(given).__name__}"
        raise ConfigError(f"{name} must be {wanted}, as a flat array or list, but it is {found}.")
    return values


def runs_chosen_by(which: Any, count: int) -> Numbers:
    """For a corpus of `count` documents."""
    wanted = "a mask of True and False, or documents' numbers"
    values = one_dimensional("which", which, wanted)
    if values.dtype == bool and len(values) != count:
        raise ConfigError(
            f"which is a mask of {len(values):,} values, but the corpus has {count:,} documents. "
            "Make the mask from this corpus's own column() or lengths()."
        )
    if not len(values) or (values.dtype == bool and not values.any()):
        raise ConfigError(f"which selects none of the {count:,} documents. Loosen the condition.")
    if values.dtype == bool:
        return runs_in_mask(values)
    if values.dtype.kind not in "iu":
        raise ConfigError(f"which must be {wanted}, not {values.dtype} such as {values[0]!r}.")
    lowest, highest = int(values.min()), int(values.max())
    if lowest < 0 or highest >= count:
        raise ConfigError(
            f"which has the number {lowest if lowest < 0 else highest:,}, but this corpus's "
            f"documents run from 0 to {count - 1:,}. Each part or selection numbers its own."
        )
    if highest <= 1 and len(values) == count >= _FEWEST_FLAGS:
        raise ConfigError(
            "which has a 0 or a 1 for each document. As numbers, those would select only the first "
            "two; for a mask, pass it as bool."
        )
    return runs_of(values.astype(np.int64, copy=False))


def runs_in_mask(mask: npt.NDArray[np.bool_]) -> Numbers:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def runs_of(numbers: Numbers) -> Numbers:
    if not len(numbers):
        return np.zeros((0, 2), np.int64)
    is_break = np.diff(numbers) != 1
    runs = np.empty((np.count_nonzero(is_break) + 1, 2), np.int64)
    runs[:, 0] = numbers.compress(np.append(True, is_break))
    runs[:, 1] = numbers.compress(np.append(is_break, True)) + 1
    return runs


def runs_around(numbers: Numbers, count: int) -> Numbers:
    """The runs of all the other documents. `numbers` rise."""
    runs = np.concatenate([[0], runs_of(numbers).ravel(), [count]]).reshape(-1, 2)
    return runs[runs[:, 0] < runs[:, 1]]
