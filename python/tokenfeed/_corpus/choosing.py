"""Turns the argument of `Corpus.select` into extracts, which are ranges of documents.

The numbers 4, 5, 6 and 1 are two extracts, [[4, 7], [1, 2]].
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ConfigError
from tokenfeed._formats.documents import Numbers

_FEWEST_FLAGS = 8  # So many numbers that are all 0 or 1 are hardly meant as numbers.


def one_dimensional(name: str, given: Any, wanted: str) -> npt.NDArray[Any]:
    if np.ma.is_masked(given):
        raise ConfigError(f"{name} has masked values. Say what they stand for, with filled().")
    try:
        values = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    except (TypeError, ValueError, RuntimeError):
        values = np.asarray(None)
    if values.ndim != 1:
        found = f"the shape {values.shape}" if values.ndim else f"the type {type(given).__name__}"
        raise ConfigError(f"{name} must be {wanted}, as a flat array or list, but it has {found}.")
    return values


def refuse_reordered(name: str, given: Any) -> None:
    """pandas would match a Series to the documents by its index, and NumPy by its order."""
    index: Any = getattr(given, "index", None)
    is_numbered = hasattr(index, "dtype") and index.dtype.kind in "iu" and len(index)
    if is_numbered and index.max() == len(index) - 1 and not index.is_monotonic_increasing:
        raise ConfigError(
            f"{name} is a Series whose rows have been reordered. If its index has the documents' "
            "numbers, pass its sort_index(); if its order is theirs, pass its to_numpy()."
        )


def extracts_chosen_by(which: Any, count: int) -> Numbers:
    """For a corpus of `count` documents."""
    wanted = "a mask of True and False, or documents' numbers"
    values = one_dimensional("which", which, wanted)
    if values.dtype == object:
        odd = [i for i, each in enumerate(values) if not isinstance(each, bool | np.bool_)]
        if 0 < len(odd) < len(values):
            raise ConfigError(
                f"which has {values[odd[0]]!r} for document {odd[0]:,}. To count a missing value "
                "as False, pass `which == True`, or in pandas `which.fillna(False)`."
            )
        values = values if odd else values.astype(bool)
    is_mask = values.dtype == bool
    if is_mask:
        refuse_reordered("which", which)
        if len(values) != count:
            raise ConfigError(
                f"which is a mask of {len(values):,} values, but the corpus has {count:,} "
                "documents. Make the mask from this corpus's own column() or lengths()."
            )
    if not (values.any() if is_mask else len(values)):
        raise ConfigError(f"which selects none of the {count:,} documents. Loosen the condition.")
    if is_mask:
        return extracts_in_mask(values)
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
    return extracts_of(values.astype(np.int64, copy=False))


def extracts_in_mask(mask: npt.NDArray[np.bool_]) -> Numbers:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def extracts_of(numbers: Numbers) -> Numbers:
    if not len(numbers):
        return np.zeros((0, 2), np.int64)
    is_break = np.diff(numbers) != 1
    extracts = np.empty((np.count_nonzero(is_break) + 1, 2), np.int64)
    extracts[:, 0] = numbers.compress(np.append(True, is_break))
    extracts[:, 1] = numbers.compress(np.append(is_break, True)) + 1
    return extracts


def extracts_around(numbers: Numbers, count: int) -> Numbers:
    """The extracts of all the other documents. `numbers` rise."""
    extracts = np.concatenate([[0], extracts_of(numbers).ravel(), [count]]).reshape(-1, 2)
    return extracts[extracts[:, 0] < extracts[:, 1]]
