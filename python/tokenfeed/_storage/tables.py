"""Reads Parquet and Arrow files a batch at a time."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tokenfeed._base import ShardError, extras
from tokenfeed._base.ahead import chain_ahead
from tokenfeed._base.errors import raise_if_out_of_memory
from tokenfeed._storage.paths import is_url
from tokenfeed._storage.ranges import ExactFile, exact_view, holding

MAGICS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_MOST_ROWS = 256
_BATCH_BYTES = 1 << 22
_READ_BYTES = 1 << 23  # The most of one column that is read at a time, unless a page is larger.
_GROUPS_AHEAD = 8
_HELD = 6  # Batches of a row group that is read ahead.
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def arrow(module: str = "pyarrow", purpose: str = "storing or reading columns") -> Any:
    return extras.require(module, purpose, "text")


class _Group(NamedTuple):
    """One row group of a Parquet file."""

    number: int
    row: int  # The index of its first row.
    sizes: Any  # Its metadata.
    file: ExactFile


class Table:
    """A Parquet or Arrow file. Of a Parquet file, only what is asked for is read."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self._pyarrow = arrow(purpose=f"{path} is an Arrow or Parquet table; reading it")
        self._path, self._file, self._metadata = path, file, None
        self.num_rows: int | None = None  # An Arrow file doesn't say.
        file.seek(0)
        self._head = file.read(6)
        with reading(path):
            if self._head.startswith(b"PAR1"):
                self._parquet = arrow("pyarrow.parquet")
                footer = self._parquet.ParquetFile(exact_view(file), pre_buffer=False)
                self._metadata, self.num_rows = footer.metadata, footer.metadata.num_rows
                names = footer.schema_arrow.names if self.num_rows else []
            else:
                names = next((batch.schema.names for batch in self._arrow_batches()), [])
        self.names: list[str] = names  # Of all columns, or none if the table has no rows.

    def batches(
        self, wanted: Collection[str], first: int = 0, threads: int = 0
    ) -> Iterator[tuple[int, Any]]:
        """Record batches of the `wanted` columns, or of all if it has none of those.

        Each comes after the index of its first row. Row groups that end before row `first` are
        passed over. With `threads`, so many are unpacked at once, and a URL's are fetched ahead.
        """
        columns = [name for name in self.names if name in wanted] or self.names
        with reading(self._path):
            if self._metadata is None:
                yield from _numbered(0, self._arrow_slices(columns))
                return
            groups: Iterator[_Group] = self._groups_from(first)
            if threads and is_url(self._path):
                fetches = (map(self._fetched, [group], [columns]) for group in groups)
                groups = chain_ahead(fetches, lambda done: min(2 * done + 4, _GROUPS_AHEAD), 1)
            streams = (_numbered(group.row, self._unpacked(group, columns)) for group in groups)
            if threads:
                yield from chain_ahead(streams, lambda _: threads, _HELD)
            else:
                yield from itertools.chain.from_iterable(streams)

    def _groups_from(self, first: int) -> Iterator[_Group]:
        assert self._metadata is not None
        row = 0
        for number in range(self._metadata.num_row_groups):
            sizes = self._metadata.row_group(number)
            if row + sizes.num_rows > max(first, row):
                yield _Group(number, row, sizes, exact_view(self._file))
            row += sizes.num_rows

    def _fetched(self, group: _Group, columns: list[str]) -> _Group:
        """With the bytes of these columns in memory, unless they are many."""
        spans, starts = [], tuple(f"{name}." for name in columns)
        for chunk in map(group.sizes.column, range(group.sizes.num_columns)):
            if f"{chunk.path_in_schema}.".startswith(starts):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                spans.append((start, start + chunk.total_compressed_size))
        if sum(stop - start for start, stop in spans) > _READ_BYTES:
            return group
        return group._replace(file=holding(group.file, spans))

    def _unpacked(self, group: _Group, columns: list[str]) -> Iterator[Any]:
        table = self._parquet.ParquetFile(
            group.file, metadata=self._metadata, buffer_size=_READ_BYTES, pre_buffer=False
        )
        rows = _rows_at_once(group.sizes.num_rows, group.sizes.total_byte_size)
        yield from table.iter_batches(rows, [group.number], columns, use_threads=False)

    def _arrow_slices(self, columns: list[str]) -> Iterator[Any]:
        for batch in self._arrow_batches():
            batch = batch.select(columns)
            batch.validate(full=True)
            rows = _rows_at_once(batch.num_rows, batch.get_total_buffer_size())
            for first in range(0, batch.num_rows, rows):
                yield batch.slice(first, rows)

    def _arrow_batches(self) -> Iterator[Any]:
        if self._head == b"ARROW1":
            reader = self._pyarrow.ipc.open_file(self._file)
            found = map(reader.get_batch, range(reader.num_record_batches))
        else:
            (end := exact_view(self._file)).seek(max(end.size - len(_END_OF_STREAM), 0))
            if end.read() != _END_OF_STREAM:
                # A stream that was cut off between two batches would otherwise read without error.
                raise OSError("the mark that ends an Arrow stream is missing")
            self._file.seek(0)
            found = self._pyarrow.ipc.open_stream(self._file)
        return (batch for batch in found if batch.num_rows)


def _numbered(row: int, batches: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    for batch in batches:
        yield row, batch
        row += batch.num_rows


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Reports pyarrow's errors in the `with` body as a damaged table."""
    pyarrow = arrow(purpose=f"reading {path}")
    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        raise_if_out_of_memory(error)
        raise ShardError(
            f"{path}: the table can't be read ({str(error).strip()[:200]}). It is cut short or "
            "damaged; copy or download it again."
        ) from None


def restorer(type: Any, *, has_json_text: bool) -> Callable[[Any], Any]:
    """A function that turns a value of an Arrow type back into the one that was stored.

    A table gives each struct the keys of all the others in its column, as nulls, so those are
    dropped. `has_json_text` says that values of Arrow's JSON type are still to be parsed.
    """
    types = arrow().types
    inner = functools.partial(restorer, has_json_text=has_json_text)
    if getattr(type, "extension_name", None) == "arrow.json" and has_json_text:
        return lambda text: None if text is None else json.loads(text)
    if types.is_float32(type):
        return lambda number: as_printed(number) if isinstance(number, float) else number
    if types.is_struct(type):
        fields = {field.name: inner(field.type) for field in type}
        return lambda struct: _without_nulls(fields, struct)
    if types.is_map(type):
        item = inner(type.item_type)
        return lambda pairs: pairs and {key: item(value) for key, value in dict(pairs).items()}
    if types.is_nested(type) and hasattr(type, "value_type"):
        item = inner(type.value_type)
        return lambda items: list(map(item, items)) if isinstance(items, list) else items
    return lambda value: value


def as_printed(float32: float) -> float:
    """0.7 rather than 0.699999988, which a comparison with 0.7 would take for less."""
    return float(str(np.float32(float32)))


def _without_nulls(restorers: dict[str, Callable[[Any], Any]], values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        key: restorers[key](value) if key in restorers else value
        for key, value in values.items()
        if value is not None
    }


def _rows_at_once(rows: int, size: int) -> int:
    return max(min(_BATCH_BYTES * rows // max(size, 1), _MOST_ROWS), 1)
