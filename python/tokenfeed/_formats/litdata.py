"""litdata's folders of chunks. Its index.json lists the chunks, and gives their type."""

import functools
import json
import os
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tokenfeed._base import ShardError
from tokenfeed._formats.chunks import damage_in, fields_of, items_in
from tokenfeed._formats.documents import Documents
from tokenfeed._formats.format import Bytes, Format, Reader, ShardFiles
from tokenfeed._formats.rows import Columns
from tokenfeed._storage.storage import Storage

INDEX = "index.json"
_NUMPY = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
# For each of litdata's codes for a torch dtype, that type's index in _NUMPY.
_TENSOR = {11: 4, 12: 0, 13: 1, 14: 1, 15: 2, 16: 2, 17: 3, 18: 3, 20: 5}
# The token type for each entry of the index's data_format.
DTYPES = {f"no_header_numpy:{code}": name for code, name in enumerate(_NUMPY)} | {
    f"no_header_tensor:{code}": _NUMPY[place] for code, place in _TENSOR.items()
}


class Chunks:
    """What a folder's index.json says."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.path = os.path.join(folder, INDEX)
        with storage.json_in(self.path) as index:
            config = index["config"]
            self.sizes = {str(c["filename"]): int(c["chunk_bytes"]) for c in index["chunks"]}
            self.items = {str(c["filename"]): c.get("chunk_size") for c in index["chunks"]}
            self.fields = [str(entry) for entry in config["data_format"]]
            self.spec = config.get("data_spec")
            self.compression = config.get("compression")
            self.is_encrypted = bool(config.get("encryption"))
            self.is_framed = bool(config.get("compression_level") or config.get("ipc_compression"))
            # Older versions of litdata name no loader. They wrote an item of one array as bare
            # tokens.
            loader = config.get("item_loader")
            self.is_bare = loader == "TokensLoader" or (
                loader is None and any(chunk.get("dim") for chunk in index["chunks"])
            )

    def paths(self) -> list[str]:
        return [os.path.join(os.path.dirname(self.path), name) for name in self.sizes]

    @property
    def obstacle(self) -> str | None:
        """Why the chunks can't be read in place, or None if they can."""
        if self.compression or self.is_encrypted:
            return "are compressed or encrypted"
        if not self.is_bare or len(self.fields) != 1 or self.fields[0] not in DTYPES:
            return "are not bare tokens, as TokensLoader writes them"
        return None


class Litdata(Format):
    name = parser = "litdata"
    marks: ClassVar = {INDEX: {"chunks", "config"}}

    def may_be_in(self, folder: str) -> bool:
        return self.storage.may_hold(folder, INDEX)

    def claims(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name.startswith("chunk-") and self.once(self.owns, folder)

    def describe(self, files: ShardFiles) -> None:
        folder, _, name = files.path.rpartition("/")
        if (chunks := self.once(Chunks, folder)).obstacle:
            raise ShardError(
                f"{chunks.path}: these litdata chunks {chunks.obstacle}, so they can't be read in "
                "place. Run `tokenfeed convert` on the folder."
            )
        promised = chunks.sizes.get(name)
        if (size := self.storage.size_of(files.path, promised)) != promised:
            cause = "does not list it" if promised is None else f"promises {promised:,}"
            raise ShardError(
                f"{files.path}: the chunk has {size:,} bytes, but {chunks.path} {cause}. Copy the "
                "dataset again, and name its folder."
            )
        files.parser, files.dtype = self.parser, DTYPES[chunks.fields[0]]
        if isinstance(items := chunks.items[name], int) and 0 <= items < size:
            files.tokens = Bytes(files.path, 4 * (items + 2))  # After the table of offsets.

    @classmethod
    def shards_in(cls, storage: Storage, folder: str, names: list[str]) -> list[str] | None:
        return Chunks(storage, folder).paths() if cls.owns(storage, folder) else None

    @classmethod
    def readers(cls, storage: Storage, folder: str, columns: Columns) -> list[Reader]:
        chunks = Chunks(storage, folder)
        return [functools.partial(_read, storage, chunks, columns)] if chunks.obstacle else []


def _read(storage: Storage, chunks: Chunks, columns: Columns) -> Iterator[Documents]:
    if chunks.is_encrypted:
        raise ShardError(f"{chunks.path}: the chunks are encrypted. Write them again without that.")
    if chunks.is_framed:
        raise ShardError(
            f"{chunks.path}: the items are compressed within their chunks, which only litdata "
            "reads. Write them again with compression_level='chunk', or copy them to a Writer."
        )
    names = [columns.token_key(chunks.path, columns.names)]
    if len(chunks.fields) > 1:
        with damage_in(chunks.path):
            names = json.loads(json.loads(str(chunks.spec))[1]["context"]) or []
    key = columns.token_key(chunks.path, names)
    wanted = {
        name: i
        for i, (name, field) in enumerate(zip(names, chunks.fields, strict=False))
        if columns.wants(name, is_array=field in DTYPES)
    }
    if len(names) != len(chunks.fields) or any(
        chunks.fields[i] not in DTYPES for i in wanted.values()
    ):
        raise ShardError(
            f"{chunks.path}: the items hold {', '.join(chunks.fields)}, but {key!r} and its masks "
            "must be flat integer arrays, alone or in a flat dict. Write them again that way."
        )
    for path, size in zip(chunks.paths(), chunks.sizes.values(), strict=True):
        unpacked = path.replace(".zstd.bin", ".bin")
        if not storage.is_file(path) and storage.is_file(unpacked):
            # litdata replaces a compressed chunk with a decompressed one when it reads it.
            path = unpacked
        items = (
            [item] if chunks.is_bare else fields_of(item, [None] * len(names))
            for item in items_in(storage, path, size)
        )
        rows = (
            {name: np.frombuffer(item[i], DTYPES[chunks.fields[i]]) for name, i in wanted.items()}
            for item in items
        )
        with damage_in(path):
            yield from columns.gathered(path, rows)
