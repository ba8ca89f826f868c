"""What a dataset stores about its documents besides their tokens: ids, columns and records."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenfeed import _core
from tokenfeed._base import ConfigError
from tokenfeed._corpus import scan
from tokenfeed._formats import columns, ids
from tokenfeed._formats.documents import Numbers
from tokenfeed._formats.format import ShardFiles
from tokenfeed._formats.joins import joins_of
from tokenfeed._storage.storage import Storage


class Metadata:
    """`whole` is the corpus of all the `shards`.

    A document is named by a `place`: where any of its tokens is in `whole`. So one object serves
    every part of the corpus. What was read of the latest shard is cached.
    """

    def __init__(self, whole: _core.Corpus, shards: list[ShardFiles], storage: Storage) -> None:
        self._whole, self._shards, self._storage = whole, shards, storage
        self._starts = np.array([files.start for files in shards], np.int64)
        self._latest: dict[object, tuple[ShardFiles, Any]] = {}
        self.has_ids = any(files.ids for files in shards)
        self.has_joins = any(files.joins for files in shards)
        # A corpus may list a file several times.
        self._first_starts = {files.path: files.start for files in reversed(shards)}
        self.has_repeats = len(self._first_starts) < len(shards)
        # A shard whose manifest has `scatters_records`, if there is one.
        self.scattering = next(
            (f for f in shards if f.manifest and f.manifest.scatters_records), None
        )

    def column_names(self) -> list[str]:
        names = (name for files in self._shards for name in columns.names_in(files))
        return list(dict.fromkeys(names))

    def require_column(self, name: Any) -> None:
        known = self.column_names() + ["id"] * self.has_ids
        if not isinstance(name, str) or name not in known:
            found = (
                f"only {', '.join(map(repr, dict.fromkeys(known)))}" if known else "nor any other"
            )
            raise ConfigError(
                f"{self._shards[0].path}: the dataset has no column {name!r}, {found}. To store "
                "one, pass keep or id_key to prepare, or columns or id to Writer.add."
            )

    def column(self, name: str, places: Numbers) -> npt.NDArray[Any]:
        if name not in self.column_names():
            return self.ids(places)
        table = self.table(places, (name,))
        if table.num_columns and table[name].type != "null":
            return _as_array(table[name])
        # These documents have no value, so other shards must tell whether that is NaN or None.
        others = (f for f in self._shards if name in columns.names_in(f))
        types = (columns.table_of(self._storage, files, [name])[name].type for files in others)
        is_number = next((each for each in types if each != "null"), None) in ("int64", "double")
        return np.full(len(places), np.nan if is_number else None)

    def table(self, places: Numbers, names: tuple[str, ...]) -> Any:
        """A pyarrow.Table with a row for each place, and those `names` that their shards have."""

        def read(files: ShardFiles) -> Any:
            return columns.table_of(self._storage, files, names)

        parts, paths, order = [], [], [np.zeros(0, np.int64)]
        for files, indices in self._by_shard(places):
            part = self._cached(names, files, read)
            if part.num_columns:
                part = part.take(self._numbers(files, places[indices]))
            parts.append(part if part.num_columns else columns.blank(len(indices)))
            paths.append(files.columns or files.path)
            order.append(indices)
        table = columns.joined(parts, paths)
        return table.take(np.argsort(np.concatenate(order))) if table.num_columns else table

    def ids(self, places: Numbers) -> npt.NDArray[np.object_]:
        """None for a document that has no id."""
        found = np.full(len(places), None, object)
        for files, indices in self._by_shard(places):
            if files.ids:
                stored = self._cached("ids", files, self._ids_of)
                found[indices] = stored[self._numbers(files, places[indices])]
        return found

    def records(self, places: Numbers) -> Numbers:
        """Labels that are equal for the documents of one record, and for their copies."""
        found = places.copy()
        for files, indices in self._by_shard(places):
            if files.joins:
                firsts = self._cached("records", files, self._record_edges_of)
                found[indices] = firsts[np.searchsorted(firsts, places[indices], side="right") - 1]
            found[indices] -= files.start - self._first_starts[files.path]
        return found

    def _by_shard(self, places: Numbers) -> Iterator[tuple[ShardFiles, Numbers]]:
        """Yields each shard that has some of the places, with their indices."""
        shards = np.searchsorted(self._starts, places, side="right") - 1
        order = np.argsort(shards, kind="stable")
        for indices in filter(len, np.split(order, np.flatnonzero(np.diff(shards[order])) + 1)):
            yield self._shards[shards[indices[0]]], indices

    def _numbers(self, files: ShardFiles, places: Numbers) -> Numbers:
        """The documents' numbers in their shard."""
        edges: Numbers = self._cached("edges", files, self._edges_of)
        return np.searchsorted(edges, places, side="right") - 1

    def _cached(self, kind: object, files: ShardFiles, read: Callable[[ShardFiles], Any]) -> Any:
        if (latest := self._latest.get(kind)) is None or latest[0] is not files:
            latest = self._latest[kind] = files, read(files)
        return latest[1]

    def _edges_of(self, files: ShardFiles) -> Numbers:
        part = self._whole.slice(files.start, files.start + files.num_tokens)
        ends = (edges[1:] + files.start for edges in scan.document_edges(part))
        return np.concatenate([[files.start], *ends])

    def _record_edges_of(self, files: ShardFiles) -> Numbers:
        edges: Numbers = self._cached("edges", files, self._edges_of)
        return np.setdiff1d(edges, joins_of(self._storage, files))

    def _ids_of(self, files: ShardFiles) -> npt.NDArray[np.object_]:
        return np.array(ids.ids_of(self._storage, files), object)


def _as_array(column: Any) -> npt.NDArray[Any]:
    """A missing number is NaN, unless that would cost others digits. Any other is None."""
    values = np.array(column.to_numpy())
    is_rounded = column.type == "int64" and column.null_count and (np.abs(values) >= 2**53).any()
    return np.array(column.to_pylist(), object) if is_rounded else values
