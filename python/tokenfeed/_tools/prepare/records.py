"""A record of an input, and what can be wrong with one."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tokenfeed._base import ConfigError

MAX_CHARACTERS = 1 << 24
MAX_PLAIN_CHARACTERS = 1 << 28
# Stands for the value of a column that no shape uses, and that was therefore not read.
UNREAD = "(not read)"
ENCODING_ADVICE = "save it as UTF-8, or give --encoding its true encoding, such as Excel's cp1252"
_HALF = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPES = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)


class BadRecordError(Exception):
    """Says what is wrong with one record. It may be put in Record.value instead of raised."""


class ShapeError(BadRecordError):
    """The record's keys are not those of any shape."""


class OptionError(Exception):
    """A record shows that the job needs another option. Skipping such records is no way out."""


class EmptyRecordError(Exception):
    """The record has nothing to train on, so it is left out. The argument says why, in a word."""


@contextlib.contextmanager
def as_bad_record() -> Iterator[None]:
    """A tokenizer raises ValueError for a text that it can't encode."""
    try:
        yield
    except ConfigError:
        raise
    except ValueError as error:
        raise BadRecordError(error) from None


def too_long() -> BadRecordError:
    return BadRecordError(
        f"the record is longer than the limit of {MAX_CHARACTERS:,} characters, or of "
        f"{MAX_PLAIN_CHARACTERS:,} for one plain text outside CSV and FASTA; cut it into several"
    )


def listed(keys: Iterable[Any]) -> str:
    """For an error. Keys can be data themselves, so only the first few are shown, cut short."""
    return ", ".join(repr(key)[:40] for key in itertools.islice(keys, 30)) or "none"


def checked_text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise BadRecordError(f"{key!r} is {repr(value)[:40]}, not text")
    if len(value) > MAX_CHARACTERS:
        raise too_long()
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        near = ascii(value[max(error.start - 20, 0) : error.end])
        raise BadRecordError(
            f"the text is not valid Unicode at {near}; {ENCODING_ADVICE}"
        ) from None
    return value


def from_json(text: str) -> tuple[Any, bool]:
    r"""The value, and whether U+FFFD has replaced half of a character, as in a cut "\ud83d"."""
    mended = text
    if _HALF.search(text):
        mended = _ESCAPES.sub(lambda found: "\\ufffd" if found[1] else found[0], text)
    try:
        return json.loads(mended), mended != text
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


@dataclass
class LongText:
    """A text that is too long to hold as one str. Its record has `stand_in` in its place."""

    stand_in: str
    parts: list[bytes]  # UTF-8, each of at least 2^18 whole characters.
    size: int  # In characters.
    is_mended: bool = False


class Record(NamedTuple):
    """`value` is a BadRecordError, or as `form` says.

    text: a string. json: a string or a dict, as JSON in a str or in UTF-8 bytes. row: a dict of a
    table's values. cells: a dict of a CSV row's strings. fasta: an entry's id and its lines.
    """

    line: int  # Its line number; in a table or an iterable, its place, counted from 1.
    size: int  # Roughly, in characters.
    value: Any
    form: Literal["text", "json", "row", "cells", "fasta"] = "text"
    # The columns of --keep, from a source whose `value` has only those that the shapes need.
    kept: dict[str, Any] | None = None
    long: LongText | None = None

    @property
    def is_bad(self) -> bool:
        return isinstance(self.value, BadRecordError)
