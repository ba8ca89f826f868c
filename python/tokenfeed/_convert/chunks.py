"""MosaicML's MDS and litdata's chunks. Both start with a table of their items' offsets."""

import contextlib
import itertools
import json
import math
import os
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenfeed import _files
from tokenfeed._companions import litdata
from tokenfeed._compression import decompressed
from tokenfeed._convert.rows import Columns
from tokenfeed._documents import Documents
from tokenfeed._errors import ShardError

_MDS_DTYPES = {
    bits + signed: f"{'ui'[signed]}{bits // 8}" for bits in (8, 16, 32, 64) for signed in (0, 1)
}


@contextlib.contextmanager
def _damage_in(path: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, struct.error) as error:
        raise ShardError(
            f"{path}: the chunk can't be read ({error}). It is damaged, or its tokens are not "
            "integers; copy or make it again."
        ) from None


def _items(path: str, promised_bytes: int) -> Iterator[memoryview]:
    with _files.reading(path) as file, decompressed(path, file) as content:
        data = memoryview(b"".join(iter(lambda: content.read(1 << 24), b"")))
    if len(data) != promised_bytes:
        raise ValueError(f"index.json promises {promised_bytes:,} bytes, not {len(data):,}")
    count = int.from_bytes(data[:4], "little")
    offsets = np.frombuffer(data, "<u4", count + 1, 4).astype(np.int64)
    if offsets[0] < 4 * (count + 2) or offsets[-1] != len(data) or (np.diff(offsets) < 0).any():
        raise ValueError("its table of offsets is out of order")
    for start, stop in itertools.pairwise(offsets.tolist()):
        yield data[start:stop]


def _fields(item: memoryview, sizes: list[int | None]) -> list[memoryview]:
    """The sizes that are None stand at the item's start."""
    stated = iter(struct.unpack_from(f"<{sizes.count(None)}I", item))
    lengths = [next(stated) if size is None else size for size in sizes]
    edges = list(itertools.accumulate(lengths, initial=4 * sizes.count(None)))
    if edges[-1] != len(item):
        raise ValueError("an item's fields don't add up to its length")
    return [item[start:stop] for start, stop in itertools.pairwise(edges)]


def _mds_array(path: str, data: memoryview, encoding: str, dtype: str | None) -> npt.NDArray[Any]:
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
        dtype, data = _MDS_DTYPES[data[0]], data[1:]
    if len(stated) > 1:
        return np.frombuffer(data, dtype)
    dimensions, width = data[0] // 4, 2 ** (data[0] % 4)
    shape = np.frombuffer(data, f"<u{width}", dimensions, 1).tolist()
    if len(values := np.frombuffer(data[1 + dimensions * width :], dtype)) != math.prod(shape):
        raise ValueError("an array is not as long as its shape says")
    return values


def read_mds(folder: str, columns: Columns, dtype: str | None) -> Iterator[Documents]:
    with _files.json_in(os.path.join(folder, "index.json")) as index:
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
        path = paths[0] if os.path.exists(paths[0]) else paths[-1]
        if path != paths[0] and compression not in ("gz", "bz2", "zstd"):
            raise ShardError(f"{path}: {compression} is not read. Decompress it to {paths[0]}.")
        columns.token_key(path, [name for name, _ in encodings])
        rows = (
            {
                name: _mds_array(path, data, encoding, dtype)
                for (name, encoding), data in zip(encodings, _fields(item, sizes), strict=True)
                if name in columns.names
            }
            for item in _items(path, size)
        )
        with _damage_in(path):
            yield from columns.gathered(path, rows)


def read_litdata(chunks: litdata.Chunks, columns: Columns) -> Iterator[Documents]:
    if chunks.is_encrypted:
        raise ShardError(f"{chunks.path}: the chunks are encrypted. Write them again without that.")
    if chunks.is_framed:
        raise ShardError(
            f"{chunks.path}: the items are compressed within their chunks, which only litdata "
            "reads. Write them again with compression_level='chunk', or copy them to a Writer."
        )
    names = [columns.token_key(chunks.path, columns.names)]
    if len(chunks.fields) > 1:
        with _damage_in(chunks.path):
            names = json.loads(json.loads(str(chunks.spec))[1]["context"]) or []
    key = columns.token_key(chunks.path, names)
    wanted = {name: i for i, name in enumerate(names) if name in columns.names}
    if len(names) != len(chunks.fields) or any(
        chunks.fields[i] not in litdata.DTYPES for i in wanted.values()
    ):
        raise ShardError(
            f"{chunks.path}: the items hold {', '.join(chunks.fields)}, but {key!r} and its masks "
            "must be flat integer arrays, alone or in a flat dict. Write them again that way."
        )
    for path, size in zip(chunks.paths(), chunks.sizes.values(), strict=True):
        if not os.path.exists(path) and os.path.exists(
            unpacked := path.replace(".zstd.bin", ".bin")
        ):
            path = unpacked  # litdata decompresses the chunks that it reads, in their place.
        items = (
            [item] if chunks.is_bare else _fields(item, [None] * len(names))
            for item in _items(path, size)
        )
        rows = (
            {
                name: np.frombuffer(item[i], litdata.DTYPES[chunks.fields[i]])
                for name, i in wanted.items()
            }
            for item in items
        )
        with _damage_in(path):
            yield from columns.gathered(path, rows)
