"""Hugging Face datasets: folders from save_to_disk, and Arrow or Parquet files."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenfeed import _files, _tables
from tokenfeed._convert.rows import Column, Columns
from tokenfeed._documents import Documents
from tokenfeed._errors import ShardError


def read(path: str, columns: Columns) -> Iterator[Documents]:
    first = 0
    with _files.reading(path) as file:
        for batch in _tables.batches(path, file, ()):
            columns.token_key(path, batch.schema.names)
            break
        for batch in _tables.batches(path, file, columns.names):
            found = {name: _column(path, first, name, batch[name]) for name in batch.schema.names}
            yield columns.documents(path, first, found)
            first += batch.num_rows


def _column(path: str, first: int, name: str, array: Any) -> Column:
    if "list" not in str(array.type).partition("<")[0]:
        raise ShardError(
            f"{path}: the column {name!r} holds {array.type}, but it must have an integer for each "
            "token. Remove or rename it."
        )
    values = array.flatten()
    if array.null_count or values.null_count:
        row = next(i for i, row in enumerate(array.to_pylist()) if row is None or None in row)
        raise ShardError(f"{path}: row {first + row + 1}: {name!r} has a null. Filter it out.")
    lengths = array.value_lengths().to_numpy().astype(np.int64)
    return Column(values.to_numpy(zero_copy_only=False), lengths)
