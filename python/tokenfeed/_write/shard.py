"""Writes one shard and its companions, under hidden names until all are whole."""

import contextlib
import os
import shutil
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from tokenfeed._formats import columns, ids
from tokenfeed._formats.documents import Documents, Weights
from tokenfeed._formats.manifest import SUFFIXES, Manifest, ShardEntry
from tokenfeed._storage import disk
from tokenfeed._write.checksums import Checksums

_LLMC_HEADER_BYTES = 1024
_MEGATRON_CODES = dict(uint8=1, int8=2, int16=3, int32=4, int64=5, uint16=8, uint32=9, uint64=10)
_STEP = 1 << 20
_FOLLOWED = 1 << 22  # After so many more tokens, `checksums` is told to catch up.


class ShardWriter:
    """Writes one shard. Every array goes straight to a file; only the columns stay in memory."""

    def __init__(self, folder: str, name: str, manifest: Manifest, checksums: Checksums) -> None:
        self.num_tokens = 0
        self._checksums = checksums
        self._followed = 0  # The tokens that `checksums` has been told of.
        self._num_documents = 0
        self._num_sequences = 0
        self._highest = 0
        self._folder, self._name, self._manifest = folder, name, manifest
        self._dtype = np.dtype(manifest.dtype)
        self._drafts: dict[str, BinaryIO] = {}
        self._tables: list[Any] = []

    def add(self, documents: Documents) -> None:
        with disk.writing(self._path(".bin")):
            self._add_boundaries(documents)
            self._add_ids(documents)
            self._add_columns(documents)
            self._add_weights(documents.weights, len(documents.tokens))
            self._append(".bin", documents.tokens.astype(self._dtype, copy=False))
        self._highest = max(self._highest, int(documents.tokens.max(initial=0)))
        self.num_tokens += len(documents.tokens)
        self._num_documents += len(documents) * self._manifest.has_documents
        # llm.c's header is written last, so its checksum can't be begun.
        if self.num_tokens - self._followed >= _FOLLOWED and self._manifest.format != "llmc":
            self._checksums.follow(self._drafts[".bin"].name)
            self._followed = self.num_tokens

    def finish(self) -> ShardEntry:
        files: dict[str, dict[str, Any]] = {}
        with disk.writing(self._path(".bin")):
            self._draft(".bin")
            if self._manifest.format == "megatron":
                self._write_megatron_index()
            elif self._manifest.format == "llmc":
                self._write_llmc_header()
            if self._tables:
                table = columns.joined(self._tables, [self._path(".parquet")] * len(self._tables))
                columns.write(table, self._draft(".parquet"))
            for suffix in filter(self._drafts.__contains__, SUFFIXES):
                (file := self._drafts[suffix]).flush()
                size = file.seek(0, os.SEEK_END)
                files[suffix] = {"bytes": size, "sha256": self._checksums.sha256_of(file.name)}
                os.fsync(file.fileno())
            if self._tables:
                files[".parquet"]["columns"] = table.column_names
            for suffix in files:  # The .bin comes last, so it never lacks its companions.
                os.replace(self._drafts[suffix].name, self._path(suffix))
        disk.sync_folder(self._folder)
        self.discard()
        return ShardEntry(self._name, self.num_tokens, self._num_documents, files)

    def discard(self) -> None:
        for suffix in list(self._drafts):
            self._drop(suffix)

    def _path(self, suffix: str) -> str:
        return os.path.join(self._folder, self._name + suffix)

    def _draft(self, suffix: str) -> BinaryIO:
        if suffix not in self._drafts:
            path = os.path.join(self._folder, f".{self._name}{suffix}.tmp")
            self._drafts[suffix] = open(path, "w+b")  # noqa: SIM115
            if suffix == ".bin" and self._manifest.format == "llmc":
                self._drafts[suffix].write(bytes(_LLMC_HEADER_BYTES))
        return self._drafts[suffix]

    def _drop(self, suffix: str) -> None:
        file = self._drafts.pop(suffix)
        with contextlib.suppress(OSError):
            file.close()
        disk.discard(file.name)

    def _append(self, suffix: str, values: npt.NDArray[Any]) -> None:
        self._draft(suffix).write(np.ascontiguousarray(values).view(np.uint8).data)

    def _add_boundaries(self, documents: Documents) -> None:
        edges = self.num_tokens + documents.edges
        lengths: npt.NDArray[Any] = documents.lengths
        if documents.joins is not None and documents.joins.any():
            self._append(".joins", edges[:-1][documents.joins])
        if documents.pairs is not None:
            pairs = documents.pairs.copy()
            pairs["start"] = edges[:-1]
            self._append(".pairs", pairs)
            lengths = pairs["lengths"].ravel().astype(np.int64)
        if self._manifest.format == "megatron":
            starts = self.num_tokens + np.cumsum(lengths) - lengths
            firsts = np.arange(0, len(lengths), 1 if documents.pairs is None else 2)
            self._append(".lengths", lengths.astype(np.int32))
            self._append(".offsets", starts * self._dtype.itemsize)
            self._append(".firsts", self._num_sequences + firsts)
            self._num_sequences += len(lengths)
        elif self._manifest.has_documents:
            self._append(".ends", edges[1:])

    def _add_ids(self, documents: Documents) -> None:
        """While no document has an id, there is no file."""
        given = documents.ids or [None] * len(documents)
        if ".ids" not in self._drafts:
            if documents.ids is None or given.count(None) == len(given):
                return
            self._draft(".ids").write(ids.lines_of([None]) * self._num_documents)
        self._draft(".ids").write(ids.lines_of(given))

    def _add_columns(self, documents: Documents) -> None:
        """They are written at the end, as a Parquet file can't change a column's type midway."""
        if documents.columns is not None and documents.columns.num_columns:
            self._tables = self._tables or [columns.blank(self._num_documents)]
            self._tables.append(documents.columns)
        elif self._tables:
            self._tables.append(columns.blank(len(documents)))

    def _add_weights(self, weights: Weights | None, count: int) -> None:
        """Stores the weights of `count` more tokens, in the smallest form that holds all so far.

        While all are 1 there is no file. While all are 0 or 1, .loss has a byte for each token.
        After that, .weights has a float. At each change of form, the earlier tokens' weights are
        rewritten.
        """
        if weights is None:
            if ".weights" not in self._drafts and ".loss" not in self._drafts:
                return
            weights = np.broadcast_to(np.float32(1), count)
        if ".weights" not in self._drafts and ((weights != 0) & (weights != 1)).any():
            for flags in self._flags_so_far():
                self._append(".weights", flags.astype(np.float32))
            self._draft(".weights")
            if ".loss" in self._drafts:
                self._drop(".loss")
        if ".weights" in self._drafts:
            self._append(".weights", weights)
        elif ".loss" in self._drafts or not weights.all():
            if ".loss" not in self._drafts:
                for flags in self._flags_so_far():
                    self._append(".loss", flags)
            self._append(".loss", weights.astype(np.uint8))

    def _flags_so_far(self) -> Iterator[npt.NDArray[np.uint8]]:
        if (file := self._drafts.get(".loss")) is not None:
            file.seek(0)
        for start in range(0, self.num_tokens, _STEP):
            count = min(_STEP, self.num_tokens - start)
            yield np.frombuffer(file.read(count) if file else b"\1" * count, np.uint8)

    def _write_llmc_header(self) -> None:
        magic = (20240801, 7) if self._dtype.itemsize == 4 else (20240520, 1)
        self._draft(".bin").seek(0)
        self._draft(".bin").write(struct.pack("<3i", *magic, self.num_tokens))

    def _write_megatron_index(self) -> None:
        dtype = self._dtype
        # Megatron can't read uint32 or uint64. If every id fits the signed type, the bytes are the
        # same, so the index names that type.
        if dtype.itemsize > 2 and self._highest < 2 ** (8 * dtype.itemsize - 1):
            dtype = np.dtype(f"i{dtype.itemsize}")
        self._append(".firsts", np.array([self._num_sequences], np.int64))
        entries = self._draft(".firsts").tell() // 8
        header = struct.pack("<QBQQ", 1, _MEGATRON_CODES[dtype.name], self._num_sequences, entries)
        self._draft(".idx").write(b"MMIDIDX\0\0" + header)
        for suffix in (".lengths", ".offsets", ".firsts"):
            self._draft(suffix).seek(0)
            shutil.copyfileobj(self._draft(suffix), self._draft(".idx"))
