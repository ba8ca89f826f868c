"""Full sizes, or the small ones of a run that only tries the benchmarks out."""

import os

_VARIABLE = "TOKENFEED_BENCH_SMALL"  # In the environment, so that new interpreters inherit it.


def make_small() -> None:
    os.environ[_VARIABLE] = "1"


def is_small() -> bool:
    return _VARIABLE in os.environ


def scaled(full: int, small: int | None = None) -> int:
    """In a small run it is `small`, which by default is a fiftieth."""
    return (small or max(full // 50, 1)) if is_small() else full
