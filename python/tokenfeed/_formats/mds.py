"""MosaicML's MDS. Its tokens lie between other fields, so only `convert` can read it."""

import functools
import math
import os
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ShardError
from tokenfeed._formats.chunks import damage_in, fields_of, items_in
from tokenfeed._formats.documents import Documents
from tokenfeed._formats.format import Format, Reader, ShardFiles
from tokenfeed._formats.rows import Columns
from tokenfeed._storage.storage import Storage

# If a column's encoding names no type, each array starts with one of these codes for its own: 16 is
# uint16, and 17 is int16.
_DTYPES = {
    bits + signed: f"{'ui'[signed]}{bits // 8}" for bits in (8, 16, 32, 64) for signed in (0, 1)
}


class Mds(Format):
    name = "MDS"
    marks: ClassVar = {"index.json": {"shards", "version"}}

    def claims(self, path: str) -> bool:
        return ".mds" in path.rpartition("/")[2]

    def describe(self, files: ShardFiles) -> None:
        files.foreign = (
            "an MDS shard, which can't be read in place. Run `tokenfeed convert` on its folder"
        )

    @classmethod
    def readers(cls, storage: Storage, folder: str, columns: Columns) -> list[Reader]:
        return [functools.partial(_read, storage, folder, columns)]


def _array(path: str, data: memoryview, encoding: str, dtype: str | None) -> npt.NDArray[Any]:
    kind, *stated = encoding.split(":")
    if kind == "bytes" and dtype is not None:
        return np.frombuffer(data, dtype)
    if kind != "ndarray":
        advice = "State their type with --dtype; llm-foundry wrote int64"
        raise ShardError(
            f"{path}: a column has the encoding {encoding!r}, not an array of a known type. "
            f"{advice if kind == 'bytes' else 'Write it as ndarray'}."
        )
    if stated:
        dtype = stated[0]
    else:
        dtype, data = _DTYPES[data[0]], data[1:]
    if len(stated) > 1:
        return np.frombuffer(data, dtype)
    dimensions, width = data[0] // 4, 2 ** (data[0] % 4)
    shape = np.frombuffer(data, f"<u{width}", dimensions, 1).tolist()
    if len(values := np.frombuffer(data[1 + dimensions * width :], dtype)) != math.prod(shape):
        raise ValueError("an array is not as long as its shape says")
    return values


def _read(storage: Storage, folder: str, columns: Columns) -> Iterator[Documents]:
    with storage.json_in(os.path.join(folder, "index.json")) as index:
        shards = [
            (
                [
                    os.path.join(folder, s[key]["basename"])
                    for key in ("raw_data", "zip_data")
                    if s[key]
                ],
                int(s["raw_data"]["bytes"]),
                list(zip(s["column_names"], s["column_encodings"], strict=True)),
                list(s["column_sizes"]),
                str(s["compression"] or "gz").partition(":")[0],
            )
            for s in index["shards"]
        ]
    for paths, size, encodings, sizes, compression in shards:
        path = paths[0] if storage.is_file(paths[0]) else paths[-1]
        if path != paths[0] and compression not in ("gz", "bz2", "zstd"):
            raise ShardError(f"{path}: {compression} is not read. Decompress it to {paths[0]}.")
        columns.token_key(path, [name for name, _ in encodings])
        rows = (
            {
                name: _array(path, data, encoding, columns.dtype)
                for (name, encoding), data in zip(encodings, fields_of(item, sizes), strict=True)
                if columns.wants(name, is_array=encoding.startswith("ndarray"))
            }
            for item in items_in(storage, path, size)
        )
        with damage_in(path):
            yield from columns.gathered(path, rows)
