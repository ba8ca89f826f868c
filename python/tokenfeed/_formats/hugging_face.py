"""Hugging Face datasets: folders from save_to_disk, and Arrow or Parquet files."""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from tokenfeed._base import ShardError
from tokenfeed._formats import names
from tokenfeed._formats.documents import Documents
from tokenfeed._formats.format import Format, Reader
from tokenfeed._formats.manifest import OWN_FILE
from tokenfeed._formats.rows import Column, Columns
from tokenfeed._storage import tables
from tokenfeed._storage.paths import in_natural_order, is_url, series_of
from tokenfeed._storage.storage import Storage

_INTEGERS = re.compile(r"\w*list<\w+: u?int\d+( not null)?>.*")  # The type of a list of them.


class HuggingFace(Format):
    """These datasets can't be read in place, so only `convert` reads them."""

    name = "Hugging Face"
    marks: ClassVar = {
        "state.json": {"_data_files", "_fingerprint"},
        "dataset_dict.json": {"splits"},
    }

    @classmethod
    def readers(cls, storage: Storage, folder: str, columns: Columns) -> list[Reader]:
        return [table_reader(storage, table, columns) for table in cls.tables_in(storage, folder)]

    @staticmethod
    def tables_in(storage: Storage, folder: str) -> list[str]:
        """The tables that a saved dataset lists, without those that `Dataset.map` cached there."""
        if not storage.is_file(state := os.path.join(folder, "state.json")):
            with storage.json_in(os.path.join(folder, "dataset_dict.json")) as content:
                splits = ", ".join(os.path.join(folder, name) for name in content["splits"])
            raise ShardError(f"{folder}: this holds several splits. Name one at a time: {splits}.")
        with storage.json_in(state) as content:
            return [os.path.join(folder, entry["filename"]) for entry in content["_data_files"]]


def matches_of(storage: Storage, entry: str) -> list[str]:
    """What a path or a glob names, in natural order, without the caches of `Dataset.map`."""
    matches = {entry} if storage.exists(entry) else set(storage.glob(entry))
    # `**` matches a folder, and also all that is in it.
    parents = set(map(os.path.dirname, filter(os.path.basename, matches)))
    inner = [match for match in matches if match.rstrip("/") not in parents]
    return [path for path in in_natural_order(inner) if not _is_cached(storage, path)]


def loose_tables(storage: Storage, folder: str, columns: Columns) -> list[Reader]:
    """The readers of the tables in a folder that is no format's own."""
    inside = in_natural_order([os.path.join(folder, name) for name in storage.names_in(folder)])
    if not (found := tables_among(storage, inside)):
        return []
    data = [file for file in inside if not (is_beside_tables(file) or storage.is_folder(file))]
    fault = names.fault_of_folder(folder, data)
    if fault := fault or names.missing_part(folder, found, is_pattern=False):
        raise ShardError(fault)
    return [table_reader(storage, table, columns) for table in found]


def table_reader(storage: Storage, path: str, columns: Columns) -> Reader:
    storage.size_of(path)  # If it is missing, this says so now, and not after the tables before it.
    return functools.partial(_read, storage, path, columns)


def is_beside_tables(path: str) -> bool:
    """Whether a file among tables of tokens can be left out."""
    return names.is_stray(path) or path.endswith((".json", ".md"))


def _is_cached(storage: Storage, path: str) -> bool:
    folder, name = os.path.split(path)
    return name.startswith("cache-") and HuggingFace.owns(storage, folder)


def tables_among(storage: Storage, paths: list[str]) -> list[str]:
    """The Arrow and Parquet tables, other than the columns of our own shards.

    The suffix alone is enough, so that a damaged table is an error and not a gap in the data.
    Other files are told by their first bytes. Of numbered files behind URLs, only one is read.
    """
    heads: dict[str, bytes] = {}

    def is_table(path: str) -> bool:
        if path.endswith((".parquet", ".arrow")):
            return True
        if not storage.is_file(path):
            return False
        if not heads.get(series := series_of(path) if is_url(path) else path):
            heads[series] = storage.read(path, 6)
        return heads[series].startswith(tables.MAGICS[:2])

    others = (path for path in paths if not OWN_FILE.fullmatch(os.path.basename(path)))
    return list(filter(is_table, others))


def _read(storage: Storage, path: str, columns: Columns) -> Iterator[Documents]:
    with storage.open(path, ahead=True) as file:
        if (table := tables.Table(path, file)).names:
            columns.token_key(path, table.names)
        for first, batch in table.batches(columns.names, threads=int(is_url(path))):
            found = {
                field.name: _column(path, first, field.name, batch[field.name])
                for field in batch.schema
                if columns.wants(field.name, is_array=bool(_INTEGERS.fullmatch(str(field.type))))
            }
            yield columns.documents(path, first, found)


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
