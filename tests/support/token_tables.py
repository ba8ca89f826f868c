"""Writes the formats that only `convert` reads."""

import gzip
import json
import struct

import pyarrow
import pyarrow.parquet

from support import shards


def table(path, **columns):
    content = pyarrow.table(columns)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(content, path, row_group_size=2)
    else:
        with pyarrow.ipc.new_stream(path, content.schema) as writer:
            writer.write_table(content, max_chunksize=2)
    return path


def mds(folder, encoding, values, size=None, compressed=False):
    prefix = (lambda value: b"") if size else (lambda value: struct.pack("<I", len(value)))
    data = shards.offset_table([prefix(value) + b"1234" + value for value in values], b"{}")
    names = {"raw_data": "shard.00000.mds", "zip_data": compressed and "shard.00000.mds.gz"}
    (folder / (names["zip_data"] or names["raw_data"])).write_bytes(
        gzip.compress(data) if compressed else data
    )
    shard = {
        key: {"basename": name, "bytes": len(data)} if name else None for key, name in names.items()
    }
    shard |= dict(column_names=["id", "tokens"], column_encodings=["int32", encoding])
    shard |= dict(column_sizes=[4, size], compression="gz" if compressed else None)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))
    return folder
