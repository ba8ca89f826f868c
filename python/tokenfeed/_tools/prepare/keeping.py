"""Gives documents the columns that --keep names; see docs/internals/prepare.md."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from tokenfeed._base import ShardError
from tokenfeed._formats import columns, kinds
from tokenfeed._formats.documents import Documents
from tokenfeed._formats.kinds import KindError, Kinds, Value
from tokenfeed._storage import tables
from tokenfeed._tools.prepare.encoded import Encoded
from tokenfeed._tools.prepare.inputs import Source
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.records import Record

# As JSON spells a number, and so not 007 or +49.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(?P<rest>(\.[0-9]+)?(e[-+]?[0-9]+)?)")
# Such as 3,5 or 1,200, and 1.200,5 or 1,200.5.
_WITH_COMMA = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+|-?\d{1,3}(,\d{3})+(\.\d+)?")
_WORDS: dict[str, Value] = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}
_WORDS |= dict.fromkeys(("", "na", "n/a", "nan", "null"))


class Keeper:
    def __init__(self, sources: list[Source], options: Options) -> None:
        self._sources, self._names, self._limit = sources, options.keys.kept, options.limit
        if self._names:
            tables.arrow()  # If pyarrow is missing, say so before anything slow is done.

    def parts(
        self, source: Source, encoded: Encoded, held: Kinds
    ) -> Iterator[tuple[int, Documents, Kinds]]:
        """Yields the documents in parts, each with its first one's index and the kinds so far.

        A part ends wherever a column's kind widens. So a shard's types never depend on the records
        after it, which a job that continues would bundle differently.
        """
        if not self._names:
            yield 0, encoded.documents, held
            return
        rows = []
        for origin, row in zip(encoded.origins, encoded.kept, strict=True):
            values = self._of_cells(row) if source.format in ("csv", "tsv") else row
            try:
                held = kinds.merged(held, kinds.kinds_of(values))
            except KindError as error:
                raise ShardError(f"{source.place(encoded.lines[origin])}: {error}.") from None
            rows.append((held, values))
        first = 0
        for same, group in itertools.groupby(rows, lambda row: row[0]):
            table = columns.table_from([values for _, values in group], same)
            part = encoded.documents.part(first, first + len(table))
            yield first, replace(part, columns=table), same
            first += len(table)

    def _of_cells(self, row: dict[str, Value]) -> dict[str, Value]:
        return {
            name: _spelled(str(cell)) if cell and name in self._typed else cell or None
            for name, cell in row.items()
        }

    @functools.cached_property
    def _typed(self) -> set[str]:
        """The columns in which all the CSV inputs spell only numbers, or only flags."""
        held = dict.fromkeys(self._names, kinds.NULL)
        doubts: dict[str, str] = {}
        for source, record in itertools.islice(self._rows(), self._limit):
            for name in list(held):
                if _WITH_COMMA.fullmatch(cell := record.value.get(name, "").strip()):
                    doubts.setdefault(name, f"{source.place(record.line)}: {name!r} is {cell!r}")
                    continue
                try:
                    value = kinds.plain(name, _spelled(cell))
                    held = kinds.merged(held, {name: kinds.kind_of(value)})
                except KindError:
                    held[name] = kinds.TEXT
                if held[name] == kinds.TEXT:
                    del held[name]
            if not held:
                break
        for name in filter(held.__contains__, doubts):
            raise ShardError(
                f"{doubts[name]}, in which the comma may mark decimals or thousands. Save numbers "
                "with a decimal point and no commas; or if this is text, use JSON Lines."
            )
        return {name for name, kind in held.items() if kind != kinds.NULL}

    def _rows(self) -> Iterator[tuple[Source, Record]]:
        for source in self._sources:
            good = (record for record in source.peek() if not record.is_bad)
            for record in itertools.takewhile(lambda record: record.form == "cells", good):
                yield source, record


def _spelled(cell: str) -> Value:
    """The number, flag or null that a cell spells; otherwise its text."""
    word = cell.strip().lower()
    if (found := _NUMBER.fullmatch(word)) and math.isfinite(float(word)):
        return float(word) if found["rest"] else int(word)
    return _WORDS.get(word, cell)
