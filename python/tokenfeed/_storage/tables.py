"""Reads Parquet and Arrow files a batch at a time."""

from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

from tokenfeed._base import ShardError, extras

MAGICS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_ROWS = 256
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

    try:
        if head.startswith(b"PAR1"):
            parquet = extras.require("pyarrow.parquet", f"reading {path}")
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = chosen(table.schema_arrow.names)
            yield from table.iter_batches(_ROWS, columns=columns, use_threads=False)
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
            for first in range(0, batch.num_rows, _ROWS):
                yield batch.slice(first, _ROWS)
    except (OSError, pyarrow.ArrowException) as error:
        raise ShardError(
            f"{path}: the table can't be read ({str(error).strip()[:200]}). It is cut short or "
            "damaged; copy or download it again."
        ) from None
