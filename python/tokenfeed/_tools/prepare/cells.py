"""Cuts CSV and TSV text into records."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.records import MAX_CHARACTERS, BadRecordError, Record, too_long
from tokenfeed._tools.prepare.syntax import LostTrackError, numbered_lines

SEPARATOR_HINT = re.compile(r'"?sep=."?\n?')  # Excel's first line, such as "sep=;".
MOST_TITLE_LINES = 20
_HEADER_SLACK = 500  # A row that is this much longer than the header is not a second one.
_USUAL_NAMES = ("id", "source", "score", "url", "title", "label", "category")
_SEPARATORS = ",\t;|"


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def header_of(line: str, keys: Keys) -> tuple[str, list[str]]:
    """The separator that best fits a CSV file's first line, and the names that it gives."""

    def names(separator: str) -> list[str]:
        cells = _cells(line, separator)
        wanted = {name.lower(): name for name in keys.names if name not in cells}
        return [wanted.get(cell.lower(), cell) for cell in cells]

    def merit(separator: str) -> tuple[bool, int]:
        return keys.shape_for(names(separator)) is not None, len(names(separator))

    best = max(_SEPARATORS, key=merit)
    return best, names(best)


def title_length(lines: Sequence[str], keys: Keys) -> int | None:
    """How many of `lines` stand above the header, or None if none of them is a fitting header."""
    for count, line in enumerate(lines):
        separator, names = header_of(line, keys)
        if keys.shape_for(names) is not None:
            # A line with as many cells may be the header, and this one a row that says "text".
            widths = (sum(map(bool, _cells(above, separator))) for above in lines[:count])
            return count if max(widths, default=0) < sum(map(bool, names)) else None
    return None


def _header(numbered: Iterator[tuple[int, str | None]], keys: Keys) -> tuple[int, str]:
    """Reads up to and with the header, and returns its number and its text: "" if there is none."""
    lines: dict[int, str] = {}
    filled = ((n, line) for n, line in numbered if line is None or line.strip(_SEPARATORS + " \n"))
    for number, line in itertools.islice(filled, MOST_TITLE_LINES):
        if line is None:
            raise LostTrackError(number, too_long())
        if SEPARATOR_HINT.fullmatch(line):
            continue
        lines[number] = line
        if keys.shape_for(header_of(line, keys)[1]) is not None:
            if title_length(list(lines.values()), keys) is not None:
                return number, line
            first = next(iter(lines))
            misfit = keys.misfit(header_of(lines[first], keys)[1])
            cause = f"{misfit}. If line {number} is the header, remove the lines above it"
            raise LostTrackError(first, cause)
    if not lines:
        return 0, ""
    # Of a title and a header, the header has more cells.
    number = max(
        list(lines)[:5], key=lambda n: len(list(filter(None, header_of(lines[n], keys)[1])))
    )
    raise LostTrackError(number, keys.misfit(header_of(lines[number], keys)[1]))


def _is_a_header(words: list[str], first: list[str], keys: Keys) -> bool:
    """Whether a row has the keys of a shape, and another column's name. `first` is the header."""
    known = [
        word
        for word in words
        if word and (word in first or word in _USUAL_NAMES or word in keys.names)
    ]
    if len(set(known)) < 2:
        return False
    wanted = {name.lower(): name for name in keys.names}
    return keys.shape_for([wanted.get(w, w) for w in known]) is not None


def table(text: TextIO, keys: Keys, *, quoted: bool) -> Iterator[Record]:
    number, line = _header(numbered := numbered_lines(text), keys)
    if not line:
        return
    separator, names = header_of(line, keys)
    if twice := [name for name in (*keys.names, *keys.kept) if names.count(name) > 1]:
        raise LostTrackError(number, f"two columns are named {twice[0]!r}; rename one")
    header, size = number, 0
    header_words = [name.lower() for name in names]

    def bounded_lines() -> Iterator[str]:
        nonlocal size
        for _, line in numbered:
            if line is None or (size := size + len(line)) > MAX_CHARACTERS:
                raise LostTrackError(first, f"{too_long()}, or close its quotation mark")
            yield line

    csv.field_size_limit(MAX_CHARACTERS)
    reader = csv.reader(
        bounded_lines(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        # If the header has a space after every separator, expect the same in the rows.
        skipinitialspace=0 < line.count(separator) == line.count(separator + " "),
        strict=True,
    )
    while True:
        first, size = header + reader.line_num + 1, 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"the row's quotation marks don't follow CSV's rules ({error})"
            if separator == "\t":
                cause += "; if they are only text, pass --from tsv"
            if header + reader.line_num > first:
                raise LostTrackError(first, cause) from None
            yield Record(first, 0, BadRecordError(cause))
            continue
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) and (len(names) > 1 or cells != [""]):
            continue
        if size < len(line) + _HEADER_SLACK and len(names) > 1:
            words = [cell.lower() for cell in stripped]
            if words == header_words:
                continue  # The header of a file that was appended.
            if _is_a_header(words, header_words, keys):
                raise LostTrackError(
                    first,
                    f"this is a second header, unlike the one in line {header}, as if two files "
                    "were joined. Give each file as an input of its own",
                )
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            cause = f"the row has {len(cells)} cells, but the header has {len(names)}"
            yield Record(first, 0, BadRecordError(f"{cause}; quote cells that hold {separator!r}"))
        else:
            values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Record(first, size, values, "cells")
