"""Opens shards: the formats find each one's companions, and then the core validates them."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError, check, logged_when_slow, warn
from tokenfeed._formats import masks, registry
from tokenfeed._formats.finding import Search
from tokenfeed._formats.format import Bytes, Format, ShardFiles
from tokenfeed._formats.index import HEADER_BYTES, IndexFinder
from tokenfeed._formats.trees import find_files
from tokenfeed._formats.written import Written
from tokenfeed._storage.paths import Paths, absolute, is_url, series_of
from tokenfeed._storage.remote import Remote
from tokenfeed._storage.storage import Storage

# For fewer shards than this, asking for each companion is quick, and their folder may be huge.
_WORTH_A_LISTING = 256


@dataclass
class Options:
    """The arguments of Corpus. Making it checks them, and puts each in one standard form."""

    format: str | None = None
    dtype: Any = None  # Becomes NumPy's name.
    io: str = "auto"
    eos_id: int | None = None
    bos_id: int | None = None
    vocab_size: int | None = None
    label_masks: Any = None  # Becomes a list of absolute paths, unless it is ().
    index_dir: Any = None  # Becomes an absolute path.
    storage_options: Any = field(default=None, repr=False)
    addresses: dict[str, Any] | None = field(default=None, repr=False)  # A pickle's; see Remote.
    check_tokenizers: bool = True

    def __post_init__(self) -> None:
        self.storage = Storage(Remote(self.storage_options, self.addresses))
        self.storage_options = self.storage.remote.options
        self.check_tokenizers = check.flag("check_tokenizers", self.check_tokenizers)
        self.has_no_masks = isinstance(self.label_masks, tuple) and not self.label_masks
        # Whether an id that is both BOS and EOS may start a document. An old pickle's doesn't.
        self.joins_bos = True
        if self.format is not None:
            check.choice("format", self.format, registry.PARSERS)
        check.choice("io", self.io, _core.IO_MODES)
        self.vocab_size = check.optional_integer("vocab_size", self.vocab_size, 1, check.MAX_ID)
        highest = check.MAX_ID if self.vocab_size is None else self.vocab_size - 1
        self.dtype = None if self.dtype is None else check.token_dtype(self.dtype)
        self.eos_id = check.optional_integer("eos_id", self.eos_id, 0, highest)
        self.bos_id = check.optional_integer("bos_id", self.bos_id, 0, highest)
        if self.label_masks is not None and not self.has_no_masks:
            self.label_masks = find_files(self.storage, "label_masks", self.label_masks)
        if self.index_dir is not None:
            self.index_dir = absolute(self.storage.location("index_dir", self.index_dir))

    def arguments(self) -> dict[str, Any]:
        """What makes these options again."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return values | {"addresses": dict(self.storage.remote.addresses)}

    @property
    def parser(self) -> str | None:
        """The core's parser for the format that the user stated."""
        return self.format and registry.PARSERS[self.format]

    @property
    def delimiter(self) -> int | None:
        """The id at which documents are told apart, where no boundaries are stored."""
        return self.bos_id if self.eos_id is None else self.eos_id

    @property
    def starting_id(self) -> int | None:
        """`bos_id`, as far as it helps to find documents."""
        return self.bos_id if self.joins_bos or self.eos_id is None else None

    def shards_in(
        self, paths: Paths, on_fault: Callable[[str], None] = warn, *, may_mix: bool = True
    ) -> list[str]:
        """The defaults suit the commands that only look at the files, such as `verify`."""
        are_bytes = self.format == "raw" and self.dtype in ("uint8", "int8")
        return Search(self.storage, self.label_masks, on_fault, are_bytes, may_mix).shards_in(paths)

    def with_masks(self, paths: list[str]) -> list[tuple[str, str | None]]:
        """Pairs each shard's path with the path of the mask that the user gave for it, or None."""
        if not self.label_masks:
            return [(path, None) for path in paths]
        if len(self.label_masks) != len(paths):
            raise ConfigError(
                f"label_masks names {len(self.label_masks):,} files, but paths names "
                f"{len(paths):,}. Give one mask for each shard, in the same order."
            )
        return list(zip(paths, self.label_masks, strict=True))


class Describer:
    """Finds the companions of shards. It reads each folder's manifest or index only once."""

    def __init__(self, options: Options) -> None:
        self._options, self._storage = options, options.storage
        self.indexes = IndexFinder(options.storage, options.index_dir)
        self._formats = [
            format(options.storage, options.format, options.dtype, self.indexes)
            for format in registry.FORMATS
            if format is Written or options.format in (None, format.name)
            # Skip the formats that have no `describe` of their own, as asking them only costs time.
            if format.describe is not Format.describe
        ]
        self._in_folders: dict[str, tuple[list[Format], bool]] = {}

    def _in_folder(self, folder: str) -> tuple[list[Format], bool]:
        """The formats that the folder's shards may have, and whether they may have an index."""
        if folder not in self._in_folders:
            stated = self._options.format
            formats = [f for f in self._formats if f.name == stated or f.may_be_in(folder)]
            self._in_folders[folder] = formats, self.indexes.may_be_for(folder)
        return self._in_folders[folder]

    def describe(
        self, path: str, mask: str | None = None, like: ShardFiles | None = None
    ) -> ShardFiles:
        """`mask` is the loss mask that the user gave for this shard. `like` is as in ShardFiles."""
        stated, delimiter = self._options.format, self._options.delimiter
        if mask is None and path.endswith(".npy") and stated != "raw":
            mask = masks.beside(self._storage, path)
        first_mask = like.mask if like else None
        chosen_mask = None if mask is None else masks.bytes_of(self._storage, mask, first_mask)
        files = ShardFiles(Bytes(path), mask=chosen_mask, like=like)
        formats, may_have_index = self._in_folder(path[: path.rfind("/") + 1])
        for format in formats:
            if files.parser is None and (format.name == stated or format.claims(path)):
                format.describe(files)
        if chosen_mask:  # This mask wins over any weights that the format has found.
            files.mask, files.weights = chosen_mask, None
        if self._options.has_no_masks:
            files.mask = files.weights = None
        if delimiter is None or not may_have_index or files.ends or files.index:
            return files
        if like and (guessed := self.indexes.guess(path)):
            files.delimiters, files.is_index_unchecked = Bytes(guessed, HEADER_BYTES), True
        elif index := self.indexes.find(path, delimiter):
            files.delimiters = Bytes(index.path, HEADER_BYTES)
            files.indexed_tokens = index.num_tokens
        return files

    def describe_all(self, paths: list[str]) -> list[ShardFiles]:
        self._storage.list_folders_of(paths, at_least=_WORTH_A_LISTING)
        slow = logged_when_slow("reading dolma's .csv.gz files", "is slow until `tokenfeed index`")
        with slow if paths[0].endswith(".npy") else contextlib.nullcontext():
            shards = []
            are_many = sum(map(is_url, paths)) > _core.FEW_SHARDS
            firsts: dict[str, ShardFiles] = {}
            for path, mask in self._options.with_masks(paths):
                series = series_of(path) if are_many and is_url(path) else ""
                shards.append(self.describe(path, mask, firsts.get(series)))
                if series and self._storage.size_of(path):
                    firsts.setdefault(series, shards[-1])
        _check_no_mask_is_lost(shards)
        return shards


class Vocabulary(NamedTuple):
    """As the arguments say, or else the manifests."""

    size: int | None
    first_id: int | None  # What documents start with: BOS, or CLS.
    last_id: int | None  # What they end with.


def _vocabulary_of(shards: list[ShardFiles], options: Options) -> Vocabulary:
    manifests = {id(files.manifest): files.manifest for files in shards}.values()
    sizes = {m.vocab_size if m else None for m in manifests}
    recorded = None if None in sizes else max(size or 0 for size in sizes)

    def agreed(given: int | None, found: set[int | None]) -> int | None:
        return found.pop() if given is None and len(found) == 1 else given

    return Vocabulary(
        options.vocab_size or recorded,
        agreed(options.bos_id, {m.first_id if m else None for m in manifests}),
        agreed(options.eos_id, {m.eos_id if m else None for m in manifests}),
    )


def open_native(shards: list[ShardFiles], options: Options) -> _core.Corpus:
    """Opens the shards in the core, and notes in each ShardFiles what the core found."""
    remote = options.storage.remote
    find_remote = remote.file_at if remote.is_used else None
    corpus = _core.Corpus(shards, options, _vocabulary_of(shards, options), find_remote)
    start = 0
    for files, found in zip(shards, corpus.shards(), strict=True):
        parser, files.num_tokens, files.warning, files.stores_boundaries = found
        files.format, files.start = files.format or parser, start
        start += files.num_tokens
    if options.format is None:
        _check_no_header_is_lost(options.storage, shards)
    return corpus


def _check_no_mask_is_lost(shards: list[ShardFiles]) -> None:
    """Raises if a shard has no loss mask, but one named like it in the same folder has.

    A shard that has lost its mask would otherwise silently get loss on every token.
    """
    masked = {
        os.path.dirname(files.path): files for files in shards if files.mask and not files.manifest
    }
    for files in shards if masked else ():
        other = masked.get(os.path.dirname(files.path))
        if other and not files.mask and series_of(files.path) == series_of(other.path):
            raise ShardError(
                f"{files.path}: it has no loss mask, but {other.path} has one. Restore the mask; "
                "or to ignore all of them, pass label_masks=()."
            )


def _bare_among_others(shards: list[ShardFiles]) -> tuple[list[ShardFiles], set[str]]:
    """The shards that are read as bare tokens, if others are not; and the others' series.

    When the user gives dtype, a shard that has lost its header or index passes for bare tokens.
    """
    bare = [f for f in shards if f.format == "raw" and f.parser is None and f.num_tokens]
    known = {series_of(f.path) for f in shards if f.format != "raw" or f.parser} if bare else set()
    return bare if known else [], known


def _check_no_header_is_lost(storage: Storage, shards: list[ShardFiles]) -> None:
    for files in _bare_among_others(shards)[0]:
        if storage.read(files.path, 1024)[16:] == bytes(1008):
            raise ShardError(
                f"{files.path}: it starts with zeros where the other shards have a header or an "
                "index, as an unfinished copy does. Copy or download it again."
            )


def doubts_about_headers(shards: list[ShardFiles], options: Options) -> Iterator[str]:
    """Guesses that can't be checked. Those of the core are errors, unless a format was stated."""
    if options.format is not None:
        yield from (f"{files.path}: {files.warning}" for files in shards if files.warning)
        return
    bare, known = _bare_among_others(shards)
    for files in bare:
        if series_of(files.path) in known:
            yield (
                f"{files.path}: it is read as bare tokens, though the shards named like it have a "
                "header or an index. Check that it is whole."
            )
