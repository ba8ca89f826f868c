"""Cuts a Parquet or Arrow table into pieces."""

import codecs
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenfeed._base import ShardError
from tokenfeed._storage import tables
from tokenfeed._tools.prepare import long_texts
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.pieces import Piece, piece_of
from tokenfeed._tools.prepare.records import MAX_CHARACTERS, UNREAD, BadRecordError, Record


@dataclass
class _Layout:
    """What becomes of a table's columns."""

    path: str
    names: list[str]
    wanted: set[str]  # Those whose values the shapes need.
    kept: list[str]

    def records(self, first: int, batch: Any, size: int) -> list[Record]:
        """`size` is that of each record."""
        try:
            columns = {name: _values(batch[name]) for name in batch.schema.names}
        except (RecursionError, ValueError) as error:
            raise ShardError(f"{self.path}: row {first + 1} or soon after: {error}.") from None
        unread = dict.fromkeys(self.names, UNREAD)
        rows = [unread.copy() for _ in range(batch.num_rows)]
        for name in self.wanted.intersection(columns):
            for row, value in zip(rows, columns[name], strict=True):
                row[name] = value
        kept: Any = itertools.repeat(None)
        if self.kept:
            cells = zip(*map(columns.__getitem__, self.kept), strict=True)
            kept = (dict(zip(self.kept, own, strict=True)) for own in cells)
        numbers = itertools.count(first + 1)
        return [Record(next(numbers), size, row, "row", own) for row, own in zip(rows, kept)]  # noqa: B905

    def long_record(self, first: int, batch: Any, size: int) -> Record:
        """The record of a batch that has one row, which may hold a long text."""
        try:
            texts = {
                name: long_texts.text_of(
                    codecs.iterdecode(_blocks(cell), "utf-8", "surrogateescape")
                )
                for name in self.wanted.intersection(batch.schema.names).difference(self.kept)
                if len(cell := _bytes_of_text(batch[name][0])) > MAX_CHARACTERS
            }
            values, long = long_texts.taken_out(texts)
        except BadRecordError as error:
            return Record(first + 1, 0, error)
        [record] = self.records(first, batch.drop_columns(list(texts)), long.size if long else size)
        return record._replace(value=record.value | values, long=long)


@dataclass
class Rows(Piece):
    layout: _Layout
    batch: Any

    def records(self) -> list[Record]:
        return self.layout.records(self.first, self.batch, self.size // len(self.batch))


def pieces(path: str, table: tables.Table, keys: Keys, first: int, threads: int) -> Iterator[Piece]:
    """`first` and `threads` are as for Table.batches."""
    if table.names and keys.shape_for(table.names) is None:
        raise ShardError(f"{path}: {keys.misfit(table.names)}.")
    if threads:  # Arrow's usual allocator is slow on new threads. This is never a user's process.
        (pyarrow := tables.arrow()).set_memory_pool(pyarrow.system_memory_pool())
    kept = [name for name in keys.kept if name in table.names]
    layout = _Layout(path, table.names, keys.wanted_among(table.names), kept)
    if twice := [name for name in layout.wanted.union(kept) if table.names.count(name) > 1]:
        raise ShardError(f"{path}: two columns are named {min(twice)!r}; rename one.")
    for row, batch in table.batches(layout.wanted.union(kept), first, threads):
        if (size := (batch := _spelled_out(batch)).nbytes) <= MAX_CHARACTERS:
            yield Rows(row, row + batch.num_rows, size, layout, _on_its_own(batch, size))
            continue
        for i in range(batch.num_rows):
            record = layout.long_record(row + i, batch.slice(i, 1), size // len(batch))
            yield piece_of(row + i, [record])


def _spelled_out(batch: Any) -> Any:
    """With each text in its own row. In a dictionary or a view, all rows count the others' too."""
    pyarrow = tables.arrow()
    for i, column in enumerate(batch.columns):
        inner = column.type.value_type if pyarrow.types.is_dictionary(column.type) else None
        if str(column.type) == "string_view" or str(inner) in ("string", "large_string"):
            batch = batch.set_column(i, batch.schema.names[i], column.cast("large_string"))
    return batch


def _on_its_own(batch: Any, size: int) -> Any:
    """A slice is copied, as its pickle would have all that it was cut from."""
    if batch.get_total_buffer_size() <= 2 * size:
        return batch
    pyarrow = tables.arrow()
    with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    return pyarrow.ipc.open_stream(sink.getvalue()).read_next_batch()


def _values(column: Any) -> list[Any]:
    return list(map(tables.restorer(column.type, has_json_text=True), column.to_pylist()))


def _bytes_of_text(cell: Any) -> memoryview:
    """Empty unless the cell holds text."""
    is_text = cell.is_valid and str(cell.type) in ("string", "large_string")
    return memoryview(cell.as_buffer() if is_text else b"")


def _blocks(content: memoryview) -> Iterator[bytes]:
    starts = range(0, len(content), long_texts.STEP)
    return (bytes(content[at : at + long_texts.STEP]) for at in starts)
