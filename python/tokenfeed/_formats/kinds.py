"""Which values a stored column may hold, and which kinds of them go together."""

import decimal
import reprlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from tokenfeed._storage import tables

Value: TypeAlias = bool | int | float | str | None
Kinds: TypeAlias = dict[str, str]  # For each column, one of the kinds below.

# Errors show these words, and the journal of `prepare` stores them.
NULL, FLAG, TEXT = "null", "a flag", "text"
WHOLE, FLOAT, BIG = "a whole number", "a float", "a whole number with too many digits for a float"
_WIDER = {frozenset((WHOLE, FLOAT)): FLOAT, frozenset((WHOLE, BIG)): BIG}
_OF_TYPE = {type(None): NULL, bool: FLAG, str: TEXT, int: WHOLE, float: FLOAT}


class KindError(Exception):
    """Names the column and the way out. Whoever catches it adds the place."""


def is_missing(value: Any) -> bool:
    """pandas has NaN, NaT or NA for a missing value, in a column of any kind."""
    if isinstance(value, float | np.floating) or hasattr(value, "isoformat"):
        return bool(value != value)
    return value is None or type(value).__name__ == "NAType"


def plain(name: str, value: Any) -> Value:
    """`value` as it is stored in the column `name`."""
    if isinstance(value, np.datetime64):  # With nanoseconds, its `tolist` gives a number.
        value = None if np.isnat(value) else str(value)
    elif str(getattr(value, "dtype", "")).endswith("float32") and not value.ndim:
        value = tables.as_printed(value.tolist())
    elif hasattr(value, "tolist"):
        value = value.tolist()
    elif isinstance(value, decimal.Decimal) and decimal.Decimal(str(float(value))) == value:
        value = float(value)
    if is_missing(value):
        return None
    if hasattr(value, "isoformat"):
        return str(value.isoformat())
    if isinstance(value, bool):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise KindError(f"{name!r} is a whole number that doesn't fit int64. Give it as text")
        return int(value)
    if not isinstance(value, str):
        raise KindError(
            f"{name!r} is {reprlib.repr(value)}, but a column holds only flags, numbers or text. "
            "Give it as text, such as JSON, or give each of its parts a column"
        )
    try:
        return value.encode().decode()
    except UnicodeEncodeError:
        raise KindError(f"{name!r} is not valid Unicode. Save it as UTF-8") from None


def kind_of(value: Value) -> str:
    return BIG if type(value) is int and abs(value) > 2**53 else _OF_TYPE[type(value)]


def kinds_of(row: Mapping[str, Value]) -> Kinds:
    return {name: kind_of(value) for name, value in row.items()}


def merged(earlier: Kinds, later: Kinds) -> Kinds:
    """The kinds that hold the values of both."""
    both = dict(earlier)
    for name, kind in later.items():
        if (known := both.get(name, NULL)) == NULL:
            both[name] = kind
        elif kind not in (NULL, known):
            if (wider := _WIDER.get(frozenset((known, kind)))) is None:
                raise KindError(
                    f"{name!r} is {kind} here, but was {known} before. A column holds one kind, so "
                    "make all its values alike, such as text, or don't keep it"
                )
            both[name] = wider
    return both
