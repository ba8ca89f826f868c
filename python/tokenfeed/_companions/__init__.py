"""Reads the files around shards: manifests, indexes, masks and other tools' metadata."""

import contextlib
import functools
import os
from dataclasses import dataclass

from tokenfeed._companions import datatrove, dolma, folders, litdata, masks, written
from tokenfeed._companions.index import HEADER_BYTES, IndexFinder
from tokenfeed._companions.shard_files import Bytes, ShardFiles
from tokenfeed._errors import ConfigError, ShardError
from tokenfeed._manifest import SHARD_NAME
from tokenfeed._slow import logged_when_slow

# Each format, and the core's parser for its tokens.
FORMATS = {
    name: name for name in ("megatron", "fairseq", "llmc", "npy", "litpkds", "litdata", "raw")
} | {"dolma": "raw", "datatrove": "raw"}


@dataclass(frozen=True)
class Options:
    """A corpus's arguments, checked."""

    format: str | None = None
    dtype: str | None = None
    io: str = "auto"
    eos_id: int | None = None
    bos_id: int | None = None
    vocab_size: int | None = None
    label_masks: list[str] | None = None
    index_dir: str | None = None

    @property
    def delimiter(self) -> int | None:
        return self.bos_id if self.eos_id is None else self.eos_id

    def with_masks(self, paths: list[str]) -> list[tuple[str, str | None]]:
        if self.label_masks is None:
            return [(path, None) for path in paths]
        if len(self.label_masks) != len(paths):
            raise ConfigError(
                f"label_masks names {len(self.label_masks):,} files, but paths names "
                f"{len(paths):,}. Give one mask for each shard, in the same order."
            )
        return list(zip(paths, self.label_masks, strict=True))


class Describer:
    """Describes shards, reading each folder's list only once."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.indexes = IndexFinder(options.index_dir)
        self.dataset_in = functools.cache(written.Dataset)
        self._chunks_in = functools.cache(litdata.Chunks)
        self._kind_of = functools.cache(folders.kind_of)

    def describe_all(self, paths: list[str]) -> list[ShardFiles]:
        slow = logged_when_slow("reading dolma's .csv.gz files", "is slow until `tokenfeed index`")
        with slow if paths[0].endswith(".npy") else contextlib.nullcontext():
            shards = [self.describe(*pair) for pair in self._options.with_masks(paths)]
        _check_none_is_missing(shards)
        return shards

    def describe(self, path: str, mask: str | None = None) -> ShardFiles:
        format, dtype = self._options.format, self._options.dtype
        folder, _, name = path.rpartition("/")
        files = ShardFiles(Bytes(path))
        if mask is None and name.endswith(".npy") and format != "raw":
            mask = masks.beside(path)
        if mask is not None:
            files.mask = masks.bytes_of(mask)

        if name.endswith(".bin") and SHARD_NAME.fullmatch(name[:-4]):
            if format in (None, self.dataset_in(folder).manifest.format):
                self.dataset_in(folder).describe(files)
        elif format == "datatrove" or (format is None and name.endswith(".ds")):
            datatrove.describe(files, dtype)
        elif format == "dolma" or (format is None and name.endswith(".npy")):
            dolma.describe(files, dtype, self.indexes)
        elif format == "litdata" or (
            format is None and name.startswith("chunk-") and self._kind_of(folder) == "litdata"
        ):
            self._chunks_in(folder).describe(files)

        if mask is not None:  # One that the user names wins over the dataset's own.
            files.mask, files.weights = masks.bytes_of(mask), None
        delimiter = self._options.delimiter
        if (
            delimiter is not None
            and not files.ends
            and (index := self.indexes.find(path, delimiter))
        ):
            files.delimiters = Bytes(index.path, HEADER_BYTES)
            files.indexed_tokens = index.num_tokens
        return files


def _check_none_is_missing(shards: list[ShardFiles]) -> None:
    """A lost mask would otherwise mean loss on every token of that shard."""
    masked = {
        os.path.dirname(files.path): files for files in shards if files.mask and not files.manifest
    }
    for files in shards if masked else ():
        other = masked.get(os.path.dirname(files.path))
        if other and not files.mask and _series(files.path) == _series(other.path):
            raise ShardError(
                f"{files.path}: it has no loss mask, but {other.path} has one. Restore the mask; "
                'or to ignore all of them, pass format="raw" and dtype.'
            )


def _series(path: str) -> str:
    return "".join(character for character in path if not character.isdigit())
