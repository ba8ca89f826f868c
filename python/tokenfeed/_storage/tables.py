"""Reads Parquet and Arrow files a batch at a time."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO

import numpy as np

from tokenfeed._base import ShardError, extras
from tokenfeed._base.errors import raise_if_out_of_memory

MAGICS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_MOST_ROWS = 256
_BATCH_BYTES = 1 << 22
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def batches(path: str, file: BinaryIO, wanted: Collection[str]) -> Iterator[Any]:
    """Yields record batches of the `wanted` columns. If the table has none, of all its columns."""
    pyarrow = extras.require("pyarrow", f"{path} is an Arrow or Parquet table; reading it")
    file.seek(max(file.seek(0, 2) - len(_END_OF_STREAM), 0))
    tail = file.read()
    file.seek(0)
    head = file.read(6)
    file.seek(0)

    def chosen(names: list[str]) -> list[str]:
        return [name for name in names if name in wanted] or names

    with reading(path):
        if head.startswith(b"PAR1"):
            parquet = extras.require("pyarrow.parquet", f"reading {path}")
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = chosen(table.schema_arrow.names)
            for group in range(table.num_row_groups):
                sizes = table.metadata.row_group(group)
                rows = _rows_at_once(sizes.num_rows, sizes.total_byte_size)
                yield from table.iter_batches(rows, [group], columns, use_threads=False)
            return
        if head == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            found = map(reader.get_batch, range(reader.num_record_batches))
        elif tail == _END_OF_STREAM:
            found = pyarrow.ipc.open_stream(file)
        else:
            # A stream that was cut off between two batches would otherwise read without an error.
            raise OSError("the mark that ends an Arrow stream is missing")
        for batch in found:
            batch = batch.select(chosen(batch.schema.names))
            batch.validate(full=True)
            rows = _rows_at_once(batch.num_rows, batch.nbytes)
            for first in range(0, batch.num_rows, rows):
                yield batch.slice(first, rows)


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Reports pyarrow's errors in the `with` body as a damaged table."""
    pyarrow = extras.require("pyarrow", f"reading {path}")
    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        raise_if_out_of_memory(error)
        raise ShardError(
            f"{path}: the table can't be read ({str(error).strip()[:200]}). It is cut short or "
            "damaged; copy or download it again."
        ) from None


def column_names(path: str, file: BinaryIO) -> list[str]:
    """The names of all columns, or none if the table has no rows."""
    return next((batch.schema.names for batch in batches(path, file, ())), [])


def row_restorer(schema: Any, *, has_json_text: bool) -> Callable[[Any], dict[str, Any]]:
    """A function that turns a row back into the record that was stored.

    A table gives each struct the keys of all the others in its column, as nulls, so those are
    dropped. `has_json_text` says that values of Arrow's JSON type are still to be parsed.
    """
    types = extras.require("pyarrow", "reading a table").types

    def restorer(type: Any) -> Callable[[Any], Any]:
        if getattr(type, "extension_name", None) == "arrow.json" and has_json_text:
            return lambda text: None if text is None else json.loads(text)
        if types.is_float32(type):
            return lambda number: as_printed(number) if isinstance(number, float) else number
        if types.is_struct(type):
            inner = {field.name: restorer(field.type) for field in type}
            return lambda struct: _restored(inner, struct, keep_nulls=False)
        if types.is_map(type):
            item = restorer(type.item_type)
            return lambda pairs: pairs and {key: item(value) for key, value in dict(pairs).items()}
        if types.is_nested(type) and hasattr(type, "value_type"):
            item = restorer(type.value_type)
            return lambda items: list(map(item, items)) if isinstance(items, list) else items
        return lambda value: value

    columns = {field.name: restorer(field.type) for field in schema}
    return lambda row: _restored(columns, row, keep_nulls=True)


def as_printed(float32: float) -> float:
    """0.7 rather than 0.699999988, which a comparison with 0.7 would take for less."""
    return float(str(np.float32(float32)))


def _restored(restorers: dict[str, Callable[[Any], Any]], values: Any, *, keep_nulls: bool) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        key: restorers[key](value) if key in restorers else value
        for key, value in values.items()
        if keep_nulls or value is not None
    }


def _rows_at_once(rows: int, size: int) -> int:
    return max(min(_BATCH_BYTES * rows // max(size, 1), _MOST_ROWS), 1)
