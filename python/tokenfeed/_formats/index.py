"""Boundary indexes: saved scans of a shard; see docs/internals/stored-formats.md."""

import functools
import os
import struct
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenfeed._fetcher.urls import is_web
from tokenfeed._storage import disk
from tokenfeed._storage.paths import is_url
from tokenfeed._storage.storage import Storage

SUFFIX = ".tfidx"
HEADER_BYTES = 64
_MAGIC = b"TFINDEX\0"
_VERSION = 1
_HEADER = struct.Struct("<8sIIqqQQQI")
_NO_DELIMITER = -1
_SAMPLE_BYTES = 1024


class Stamp(NamedTuple):
    """Tells whether a shard is still the file that was indexed."""

    sample_crc: int
    modified_ns: int  # 0 for a URL.
    size: int

    @staticmethod
    def of(storage: Storage, path: str, table: str | None) -> "Stamp":
        with storage.open(path) as file:
            modified = 0 if is_url(path) else os.fstat(file.fileno()).st_mtime_ns
            last = max((size := file.seek(0, os.SEEK_END)) - _SAMPLE_BYTES, 0)
            sample = b""
            for at in (0, last // 2, last):
                file.seek(at)
                sample += file.read(_SAMPLE_BYTES)
        if table is not None:
            sample += storage.tail_of(table, 8)  # A gzip file ends with its content's CRC.
        return Stamp(zlib.crc32(sample), modified, size)

    def fits(self, now: "Stamp", is_uploaded: bool) -> bool:
        if is_uploaded:  # An upload loses the time.
            return now == self._replace(modified_ns=0)
        # Archives and some file systems keep only whole seconds, so the time may be rounded down.
        return now in (self, self._replace(modified_ns=self.modified_ns // 10**9 * 10**9))


class Index(NamedTuple):
    """The header of an index file.

    The file lists the positions of `delimiter` in a shard. If `delimiter` is None, it lists the
    ends of the shard's documents.
    """

    path: str
    stamp: Stamp
    delimiter: int | None
    num_tokens: int
    entries_crc: int

    @staticmethod
    def read(storage: Storage, path: str) -> "Index | None":
        """Reads the header. Returns None if the file is damaged, or of a later version."""
        head = storage.read(path, HEADER_BYTES)
        if head[_HEADER.size :] != struct.pack("<I", zlib.crc32(head[: _HEADER.size])):
            return None
        magic, version, crc, delimiter, modified, size, tokens, count, entries_crc = (
            _HEADER.unpack_from(head)
        )
        if (magic, version, len(head) + 8 * count) != (_MAGIC, _VERSION, storage.size_of(path)):
            return None
        delimiter = None if delimiter == _NO_DELIMITER else delimiter
        return Index(path, Stamp(crc, modified, size), delimiter, tokens, entries_crc)

    def is_intact(self, storage: Storage) -> bool:
        """Whether the entries match their checksum. This reads the whole file."""
        return storage.crc_of(self.path, HEADER_BYTES) == self.entries_crc


def entries_of(positions: npt.NDArray[Any]) -> bytes:
    return positions.astype(np.uint64).tobytes()


def write(
    path: str,
    stamp: Stamp,
    delimiter: int | None,
    num_tokens: int,
    positions: Iterable[npt.NDArray[Any]],
) -> int:
    """Writes an index file, and returns its number of entries."""
    with disk.replacing(path) as file:
        file.seek(HEADER_BYTES)
        count = crc = 0
        for part in positions:
            file.write(entries := entries_of(part))
            count, crc = count + len(part), zlib.crc32(entries, crc)
        id = _NO_DELIMITER if delimiter is None else delimiter
        header = _HEADER.pack(
            _MAGIC, _VERSION, stamp.sample_crc, id, *stamp[1:], num_tokens, count, crc
        )
        file.seek(0)
        file.write(header + struct.pack("<I", zlib.crc32(header)))
    return count


def path_for(shard: str, stamp: Stamp, folder: str | None) -> str:
    if folder is None:
        return shard + SUFFIX
    # The CRC tells apart shards that have the same name in different folders. Their paths would not
    # do, as those differ from machine to machine.
    return os.path.join(folder, f"{os.path.basename(shard)}.{stamp.sample_crc:08x}{SUFFIX}")


class IndexFinder:
    """Finds a shard's index, if it is up to date.

    `unfit` collects the shards whose index is damaged or out of date, or is missing from `folder`.
    """

    def __init__(self, storage: Storage, folder: str | None) -> None:
        self._storage, self.folder = storage, folder
        self.unfit: list[str] = []

    def may_be_for(self, folder: str) -> bool:
        """False if none of the shards in `folder`, which ends in a slash, has an index."""
        return self.folder is not None or self._storage.may_hold(folder, SUFFIX)

    def find(self, shard: str, delimiter: int | None, table: str | None = None) -> Index | None:
        if self.folder is None and not self._storage.is_file(shard + SUFFIX):
            return None
        if self._is_surely_missing(shard):
            self.unfit.append(shard)
            return None
        stamp = Stamp.of(self._storage, shard, table)
        path = path_for(shard, stamp, self.folder)
        index = Index.read(self._storage, path) if self._storage.is_readable(path) else None
        if index is None or not index.stamp.fits(stamp, is_url(shard)):
            self.unfit.append(shard)
            return None
        return index if index.delimiter == delimiter else None

    def guess(self, shard: str) -> str | None:
        """The path of the one index that may be the shard's, found without reading the shard."""
        if self.folder is None:
            return shard + SUFFIX if self._storage.exists(shard + SUFFIX) else None
        names = self._names_by_shard.get(os.path.basename(shard), [])
        return os.path.join(self.folder, names[0]) if len(names) == 1 else None

    def _is_surely_missing(self, shard: str) -> bool:
        """Whether a listing of `folder` shows that. It spares the requests for a URL's stamp."""
        if self.folder is None or is_web(self.folder) or not is_url(shard):
            return False
        return bool(self._names_by_shard) and os.path.basename(shard) not in self._names_by_shard

    @functools.cached_property
    def _names_by_shard(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        if self.folder and self._storage.is_folder(self.folder):
            for name in self._storage.names_in(self.folder):
                if name.endswith(SUFFIX):
                    found.setdefault(name.rsplit(".", 2)[0], []).append(name)
        return found
