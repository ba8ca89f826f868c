"""A record of an input, and what can be wrong with one."""

import json
from typing import Any, Literal, NamedTuple

MAX_CHARACTERS = 1 << 24
# Stands for the value of a column that no shape uses, and that was therefore not read.
UNREAD = "(not read)"


class BadRecordError(Exception):
    """Says what is wrong with one record. It may be put in Record.value instead of raised."""


class ShapeError(BadRecordError):
    """The record's keys are not those of any shape."""


def too_long() -> BadRecordError:
    return BadRecordError(
        f"the record is longer than the limit of {MAX_CHARACTERS:,} characters; cut it into several"
    )


def from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadRecordError(f"this is not valid JSON ({cause})") from None
    except (RecursionError, ValueError) as error:
        raise BadRecordError(f"this JSON can't be read ({error})") from None


def _plain(value: Any) -> Any:
    """NumPy's and torch's values as Python's, and dates as text."""
    if hasattr(value, "tolist") or hasattr(value, "isoformat"):
        return value.tolist() if hasattr(value, "tolist") else value.isoformat()
    raise TypeError(f"it is a {type(value).__name__}")


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=_plain)
    except (RecursionError, TypeError, ValueError) as error:
        raise BadRecordError(f"a value is not plain data ({error})") from None


class Record(NamedTuple):
    """`value` is a BadRecordError, or as `form` says.

    plain: a string or a dict. json: one of those, as JSON. cells: a dict of a CSV row's strings.
    fasta: an entry's id and its lines. The workers do the parsing, so that it is done in parallel.
    """

    line: int  # Its line number; in a table or an iterable, its place, counted from 1.
    size: int  # Roughly, in characters.
    value: Any
    form: Literal["plain", "json", "cells", "fasta"] = "plain"
