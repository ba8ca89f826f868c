"""What a format's module provides, and the description of a shard that it fills in."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ShardError
from tokenfeed._formats.documents import Documents
from tokenfeed._formats.index import IndexFinder
from tokenfeed._formats.manifest import Manifest
from tokenfeed._formats.rows import Columns
from tokenfeed._storage.storage import Storage

# A function that yields some documents. Each call starts again from the first of them.
Reader: TypeAlias = Callable[[], Iterator[Documents]]


class Bytes(NamedTuple):
    """A file from `offset` on. If `array` is given, it is read instead, and errors name `path`."""

    path: str
    offset: int = 0
    array: npt.NDArray[Any] | None = None


@dataclass(slots=True)
class ShardFiles:
    """One shard: the file of its tokens, and its companions, the files that belong to it."""

    # The core reads these. ShardSource, in csrc/formats/parser.h, says what each means.
    tokens: Bytes
    parser: str | None = None
    dtype: str | None = None
    index: Bytes | None = None
    ends: Bytes | None = None
    mask: Bytes | None = None
    weights: Bytes | None = None
    pairs: Bytes | None = None
    delimiters: Bytes | None = None
    indexed_tokens: int = 0
    ends_series: bool = True
    foreign: str = ""
    is_index_unchecked: bool = False

    # The format's name as users know it. By default it is that of the parser that was used.
    format: str = ""
    manifest: Manifest | None = None  # Its dataset's manifest, if tokenfeed wrote the shard.
    ids: str | None = None  # The file of its documents' ids.
    joins: str | None = None  # The file that says which documents are of one record.
    columns: str | None = None  # The Parquet file of its documents' columns.
    num_documents: int = 0  # As the manifest says.
    table: str | None = None  # dolma's .csv.gz of boundaries, which is slow to read until indexed.
    # Among many shards behind URLs, the first of this one's series. What would take a request to
    # find out about this one is then taken from that, and the core checks it at the first use.
    like: "ShardFiles | None" = None

    # What the core found, once it has opened the shard.
    start: int = 0  # The tokens of the shards before it.
    num_tokens: int = 0
    warning: str = ""
    stores_boundaries: bool = False

    @property
    def path(self) -> str:
        return self.tokens.path

    @property
    def table_bytes(self) -> Bytes | None:
        return None if self.table is None else Bytes(self.table)


class Format:
    """The base of the formats in registry.py. Each overrides only what applies to it.

    A format says which files make up a shard. Checking and reading their bytes is left to one of
    the core's parsers. An instance lasts while one corpus is opened.
    """

    name: ClassVar[str]
    # The core's parser for a user who passes format=name. Empty if users can't pass that name.
    parser: ClassVar[str] = ""
    suffix: ClassVar[str] = ".bin"  # How the names of its shards end.
    # A regular expression for the names of its other files. A .bin or .ds file is never one.
    companions: ClassVar[str] = ""
    # How the name of a shard's index ends, such as ".idx". An index stands for its shard, so a
    # shard that has gone missing is an error, and not a silent gap in the data.
    index_suffix: ClassVar[str] = ""
    widths: ClassVar[tuple[int, ...]] = (1, 2, 4, 8)  # The bytes that a token may take.
    # The JSON files that mark a folder as this format's: each file's name, and keys that it must
    # have.
    marks: ClassVar[dict[str, set[str]]] = {}

    def __init__(
        self, storage: Storage, stated: str | None, dtype: str | None, indexes: IndexFinder
    ) -> None:
        """`stated` and `dtype` are the user's `format` and `dtype`."""
        self.storage, self.stated, self.dtype, self.indexes = storage, stated, dtype, indexes
        # `self.once(read, folder)` calls `read(storage, folder)` once for all the folder's shards.
        self.once = functools.cache(lambda read, folder: read(storage, folder))

    def may_be_in(self, folder: str) -> bool:
        """False spares each of the folder's shards a call of `claims`. It ends in a slash."""
        return True

    def claims(self, path: str) -> bool:
        """Whether the shard may be of this format, so that `describe` should be called."""
        return path.endswith(self.suffix)

    def describe(self, files: ShardFiles) -> None:
        """Adds the shard's companions to `files`, and its parser if they show the format."""

    @classmethod
    def owns(cls, storage: Storage, folder: str) -> bool:
        """Whether the folder has one of this format's `marks`."""
        for name, keys in cls.marks.items():
            if storage.is_file(path := os.path.join(folder, name)):
                with storage.json_in(path) as content:
                    if isinstance(content, dict) and content.keys() >= keys:
                        return True
        return False

    @classmethod
    def shards_in(cls, storage: Storage, folder: str, names: list[str]) -> list[str] | None:
        """The folder's shards in order, if it has this format's list of them; otherwise None.

        `names` are the files in the folder. A format that can't be read in place doesn't override
        this, so naming its folder raises.
        """
        if cls.owns(storage, folder):
            raise ShardError(
                f"{folder}: this {cls.name} dataset can't be read in place. Run `tokenfeed "
                "convert` on it if it holds tokens, or `tokenfeed prepare` if it holds text."
            )
        return None

    @classmethod
    def readers(cls, storage: Storage, folder: str, columns: Columns) -> list[Reader]:
        """For `convert`: the readers of a folder that it `owns`. Empty if that is read in place."""
        return []

    def read_as_first(self, files: ShardFiles) -> bool:
        """Describes a shard without a header as `files.like` was, if that is one of this format."""
        if files.like is None or files.like.format != self.name:
            return False
        files.format, files.parser, files.dtype = self.name, "raw", files.like.dtype
        return True

    def read_as_bare(self, files: ShardFiles, count: int, source: str, dtype: str | None) -> None:
        """Describes a shard without a header, which the companion `source` says has `count` tokens.

        If `dtype` is None, the tokens' width is the one of `self.widths` that gives the file's
        size.
        """
        size = self.storage.size_of(files.path)
        possible = self.widths if dtype is None else [np.dtype(dtype).itemsize]
        if not (fitting := [width for width in possible if width * count == size]):
            raise ShardError(
                f"{files.path}: {source} promises {count:,} {dtype or self.name} tokens, which "
                f"does not match the file's {size:,} bytes. It was cut short or left unfinished, "
                "or dtype is wrong. Copy or make both files again."
            )
        files.format, files.parser = self.name, "raw"
        files.dtype = dtype or ("int64" if fitting[0] == 8 else f"uint{8 * fitting[0]}")
