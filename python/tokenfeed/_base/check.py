"""Checks of single arguments, and the limits on them."""

import contextlib
import math
import numbers
import operator
import os
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from tokenfeed._base.errors import ConfigError

MAX_SEQ_LEN = 2**24
MAX_BATCH_TOKENS = 2**28
MAX_WORLD_SIZE = 2**20
MAX_COUNTED_ROWS = 2**22
MAX_THREADS = 256
MAX_PREFETCH = 1024
MAX_ID = 2**63 - 1
MAX_COUNT = 2**62
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def integer(name: str, value: Any, low: int, high: int) -> int:
    """`value` as an int from `low` to `high`, both included."""
    try:
        # Python, torch and NumPy before 2.3 all let a bool pass for 0 or 1.
        is_bool = isinstance(value, bool | np.bool_) or _is_torch_bool(value)
        number = None if is_bool else operator.index(value)
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        span = f"at least {low:,}"
        if high < MAX_COUNT or (number is not None and number > high):
            span = f"from {low:,} to {high:,}"
        raise ConfigError(f"{name} must be a whole number, {span}, not {value!r}.")
    return number


def _is_torch_bool(value: Any) -> bool:
    if isinstance(value, int | np.integer):  # Naming a dtype is slow, and there may be millions.
        return False
    return str(getattr(value, "dtype", "")) == "torch.bool"


def optional_integer(name: str, value: Any, low: int, high: int) -> int | None:
    return None if value is None else integer(name, value, low, high)


def amount(name: str, value: Any, high: float = math.inf) -> float:
    """`value` as a finite float from 0 to `high`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if math.isfinite(number := float(value)) and 0 <= number <= high:
                return number
    span = "at least 0" if high == math.inf else f"from 0 to {high:g}"
    raise ConfigError(f"{name} must be a finite number, {span}, not {value!r}.")


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. A string such as "false", which Python counts as true, is refused."""
    if isinstance(value, int | np.bool_) and value in (0, 1):
        return bool(value)
    raise ConfigError(f"{name} must be True or False, not {value!r}.")


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if isinstance(value, str) and value in options:
        return value
    raise ConfigError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")


def ranks(rank: Any, world_size: Any, names: tuple[str, str]) -> tuple[int, int]:
    world_size = integer(names[1], world_size, 1, MAX_WORLD_SIZE)
    return integer(names[0], rank, 0, world_size - 1), world_size


def process_group(name: str, group: Any) -> Any:
    if not isinstance(group, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
        raise ConfigError(
            f"{name} must be a ProcessGroup that this process is in, not {group!r}. From a "
            "DeviceMesh, pass mesh.get_group(name)."
        )
    return group


def dtype_name(value: Any) -> str | None:
    """NumPy's name, such as "uint16", for a string, a NumPy dtype or a torch dtype.

    None if `value` is no dtype, or is not in this machine's byte order.
    """
    try:
        dtype = np.dtype(value if isinstance(value, type) else str(value).removeprefix("torch."))
    except (TypeError, ValueError, SyntaxError):
        return None
    return dtype.name if dtype.isnative else None


def token_dtype(value: Any) -> str:
    name = None if value is None else dtype_name(value)
    if name is None or np.dtype(name).kind not in "iu":
        raise ConfigError(f"dtype must be an integer type such as 'uint16', not {value!r}.")
    return name
