"""The .parquet file of a shard: a row for each document. Its tables are pyarrow's."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, BinaryIO

from tokenfeed._base import ShardError
from tokenfeed._formats import kinds
from tokenfeed._formats.format import ShardFiles
from tokenfeed._storage import tables
from tokenfeed._storage.storage import Storage, parsing
from tokenfeed._storage.tables import arrow

_TYPES = {
    kinds.NULL: "null",
    kinds.FLAG: "bool",
    kinds.TEXT: "large_string",  # A shard may have over 2 GiB of it.
    kinds.WHOLE: "int64",
    kinds.BIG: "int64",
    kinds.FLOAT: "double",
}


def names_in(files: ShardFiles) -> list[str]:
    """The manifest lists them, so this reads no file and needs no pyarrow."""
    name = os.path.basename(files.path).removesuffix(".bin")
    return files.manifest.by_name[name].columns if files.manifest else []


def table_of(storage: Storage, files: ShardFiles, names: Collection[str] | None = None) -> Any:
    """A row for each document of a shard that tokenfeed wrote, with those `names` that it has."""
    wanted = [name for name in names_in(files) if names is None or name in names]
    if files.columns is None or not wanted:
        return blank(files.num_documents)
    parquet = arrow("pyarrow.parquet")
    with storage.open(path := files.columns) as file, parsing(path), tables.reading(path):
        reader = parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        table = reader.read(wanted, use_threads=False).select(wanted)
        if len(table) != files.num_documents:
            raise ValueError(f"it has {len(table):,} rows for {files.num_documents:,} documents")
        return table


def blank(count: int) -> Any:
    """A table that has `count` rows, but no columns."""
    return arrow().table({"": arrow().nulls(count)}).select([])


def table_from(rows: Sequence[Mapping[str, kinds.Value]], held: kinds.Kinds) -> Any:
    return arrow().Table.from_pylist(rows, _schema(held))


def joined(parts: Sequence[Any], places: Sequence[str] = ()) -> Any:
    """The tables one after another. `places` has what an error calls each, such as its file.

    Whole numbers beside floats become floats, and a table that lacks a column gets nulls there.
    """
    pyarrow = arrow()
    held: kinds.Kinds = {}
    for i, part in enumerate(parts):
        try:
            held = kinds.merged(held, {name: _kind_of(part[name]) for name in part.column_names})
        except kinds.KindError as error:
            raise ShardError(f"{places[i] if places else f'table {i + 1}'}: {error}.") from None
    if not held:
        return blank(sum(map(len, parts)))

    def widened(part: Any) -> Any:
        nulls = pyarrow.nulls(len(part))
        columns = {name: part[name] if name in part.column_names else nulls for name in held}
        return pyarrow.table(columns).cast(_schema(held))

    return pyarrow.concat_tables(map(widened, parts))


def write(table: Any, file: BinaryIO) -> None:
    # In one chunk, the bytes don't depend on the parts in which the rows came.
    arrow("pyarrow.parquet").write_table(table.combine_chunks(), file, write_page_checksum=True)


def _schema(held: kinds.Kinds) -> Any:
    return arrow().schema({name: _TYPES[kind] for name, kind in held.items()})


def _kind_of(column: Any) -> str:
    types = arrow().types
    if types.is_integer(column.type):
        ends = arrow("pyarrow.compute").min_max(column).as_py().values()
        return kinds.kind_of(max(abs(end or 0) for end in ends))
    tests = {
        kinds.NULL: types.is_null,
        kinds.FLAG: types.is_boolean,
        kinds.FLOAT: types.is_floating,
    }
    return next((kind for kind, test in tests.items() if test(column.type)), kinds.TEXT)
