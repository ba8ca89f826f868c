"""From the paths that a user gives to the list of shards."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tokenfeed._base import ShardError
from tokenfeed._formats import index, masks, names, neox, registry
from tokenfeed._formats.manifest import NAME
from tokenfeed._storage.paths import Paths, absolute, in_natural_order, is_url, real_path, series_of
from tokenfeed._storage.storage import Storage

# Files that often lie among shards, besides those that `names.is_stray` knows.
_NEVER_TOKENS = re.compile(
    rf"tokenfeed\.skipped-.*|.*\{index.SUFFIX}|.*\.(json|pkl|metadata|png|svg|pdf|out|pl)"
)
# Files that are not tokens either, unless a token is a byte.
_TEXT = re.compile(rf".*\.(txt|md|jsonl|csv)|.*\.(txt|jsonl?){names.COMPRESSED.pattern}")
_MEGATRON_MAGICS = (b"MMIDIDX", b"TNTIDX")
_COMPANIONS_ENDING = re.compile(r"(\.(idx|index|loss|metadata|csv\.gz)|(_label)?_mask\.npy)$")
_MASK_WORD = re.compile("(?<!un)mask")


@dataclass
class Search:
    """One search for shards. It remembers the files that it passes over."""

    storage: Storage
    label_masks: list[str] | None
    on_fault: Callable[[str], None]  # Is told of what would make the batches wrong.
    are_bytes: bool  # The user has declared each byte a token, so text files are shards.
    may_mix: bool  # A folder may hold several splits, or several kinds of shard.

    def __post_init__(self) -> None:
        self._given_masks = set(map(real_path, self.label_masks or ()))
        self._masks: list[str] = []
        self._others: list[str] = []
        self._flags_in_series: dict[str, bool] = {}

    def shards_in(self, paths: Paths) -> list[str]:
        """The shards in reading order, as absolute paths."""
        entries = self.storage.locations("paths", paths)
        self._named = set(entries)
        if not (shards := [path for entry in entries for path in self._shards_of(entry)]):
            raise ShardError(
                f"{entries[0]}: this is a companion file, not a shard. Name the file that holds "
                "the tokens."
            )
        neox.refuse_as_tokens(self.storage, shards)
        if self.label_masks is None:
            self._check_masks(shards)
        self._check_files_left_out(shards)
        return list(map(absolute, shards))

    def _shards_of(self, entry: str) -> list[str]:
        """Tries `entry` as a file, a Megatron prefix, a folder and a glob.

        If a shell has expanded `*`, the entries may name one Megatron shard three times: as X.bin,
        as X.idx, and as X, the folder in which Megatron keeps its cache. It is listed only once.
        """
        storage = self.storage
        names_file = storage.is_file(entry)
        names_folder = not names_file and storage.is_folder(entry)
        if names_file or (not names_folder and storage.exists(entry)):
            if entry.endswith(".idx"):
                shard = registry.shard_of(entry)
                return [] if shard in self._named or _is_foreign_index(storage, entry) else [shard]
            return [entry] if self._holds_tokens(entry) else []
        if storage.exists(entry + ".idx") or (not names_folder and storage.exists(entry + ".bin")):
            return [] if names_folder and entry + ".bin" in self._named else [entry + ".bin"]

        if names_folder:
            inside = storage.names_in(entry)
            if listed := registry.shards_listed_in(storage, entry, inside):
                return listed
            matches = [os.path.join(entry, name) for name in inside]
        else:
            matches = storage.glob(entry) or storage.glob(entry + ".idx")
        storage.list_folders_of(matches)
        if not (shards := in_natural_order(self._choose(entry, matches))):
            raise ShardError(f"{entry}: {_why_none(storage, entry, names_folder, matches)}")
        faults = [storage.twins_among(entry, shards)]
        if not names_folder:
            faults.append(_missing_shard(storage, entry, shards))
        elif not self.may_mix:
            faults.append(names.fault_of_folder(entry, shards))
        faults.append(names.missing_part(entry, shards, is_pattern=not names_folder))
        for fault in filter(None, faults):
            self.on_fault(fault)
        return shards

    def _check_masks(self, shards: list[str]) -> None:
        owned = {masks.beside(self.storage, shard) for shard in shards} if self._masks else set()
        if strays := sorted(set(self._masks) - owned):
            self.on_fault(
                f"{strays[0]}: this looks like a loss mask, but its name fits no shard. To apply "
                "it, pass it as label_masks; or label_masks=(), to give every token loss."
            )

    def _check_files_left_out(self, shards: list[str]) -> None:
        """A file that was left out as a companion is a fault if it belongs to no shard."""
        stems = {os.path.splitext(shard)[0] for shard in shards} if self._others else set()
        if strays := sorted(path for path in self._others if stems.isdisjoint(_stems_of(path))):
            self.on_fault(
                f"{strays[0]}: by its name this is no shard, yet it belongs to none. If its shard "
                "is missing, restore that. If it holds tokens, end its name with .bin. Otherwise "
                "name only the shards, by a pattern."
            )

    def _holds_tokens(self, path: str) -> bool:
        name, is_named = path.rpartition("/")[2].lower(), path in self._named
        if self._given_masks and real_path(path) in self._given_masks:
            return False
        if "mask" in name and _MASK_WORD.search(name) and self._holds_only_flags(path):
            self._masks.append(path)
            return False
        if name.endswith(registry.SUFFIXES):
            is_other = name.endswith(".idx.npy") or (name == "tokenizer.bin" and not is_named)
            return not (is_other or (name.endswith(".npy") and registry.COMPANION.fullmatch(name)))
        if _NEVER_TOKENS.fullmatch(name) or names.is_stray(name):
            self._others += [path] * (is_named and self.are_bytes)
            return False
        if _TEXT.fullmatch(name):
            if self.are_bytes:
                return True
            self._others += [path] * is_named
            return False
        if name.endswith(".mask") or registry.COMPANION.fullmatch(name):
            self._others += [] if _is_foreign_index(self.storage, path) else [path]
            return False
        return True

    def _holds_only_flags(self, path: str) -> bool:
        """Of numbered files behind URLs, only the first that is not empty is read."""
        series = series_of(path) if is_url(path) and self.storage.size_of(path) else path
        if series not in self._flags_in_series:
            self._flags_in_series[series] = masks.holds_only_flags(self.storage, path)
        return self._flags_in_series[series]

    def _choose(self, entry: str, matches: list[str]) -> list[str]:
        """The shards among `matches`. If any has a shard's suffix, all must have."""
        storage, known = self.storage, set(matches)
        ours = [
            shard
            for match in matches
            if (shard := registry.shard_of(match)) in known or not _is_foreign_index(storage, match)
        ]
        files = [
            path
            for path in dict.fromkeys(sorted(ours))
            if not storage.is_folder(path) and self._holds_tokens(path)
        ]
        shards = [path for path in files if path.lower().endswith(registry.SUFFIXES)] or files
        if len(shards) < len(files):
            others = sorted(set(files) - set(shards))
            self.on_fault(
                f"{entry}: {len(others)} file(s) are not named like the shards, such as "
                f"{others[0]}. If they hold tokens, list all the files in paths; if not, use a "
                f"pattern that ends in *{os.path.splitext(shards[0])[1]}."
            )
        return shards


def _is_foreign_index(storage: Storage, path: str) -> bool:
    """Whether it is another tool's index, such as NeMo's a.jsonl.idx or FAISS's a.index."""
    if path.endswith(".idx") and not storage.exists(registry.shard_of(path)):
        return bool(head := storage.read(path, 8)) and not head.startswith(_MEGATRON_MAGICS)
    return path.endswith(".index") and registry.shard_of(path) == path


def _missing_shard(storage: Storage, pattern: str, shards: list[str]) -> str | None:
    """The text of an error, if a manifest or a companion shows a shard that the pattern lacks."""
    found = set(shards)
    for witness, shard in _expected_shards(storage, pattern, found):
        if shard in found:
            continue
        stem = shard.removesuffix(".bin")  # A pattern may name Megatron's prefixes or indexes.
        is_meant = any(names.would_match(pattern, name) for name in (shard, stem, stem + ".idx"))
        if is_meant and not storage.exists(shard):
            return (
                f"{shard}: this shard is missing, though {witness} shows that it belongs here. "
                "Restore it; or to do without it, list the others one by one."
            )
    return None


def _expected_shards(storage: Storage, pattern: str, found: set[str]) -> Iterator[tuple[str, str]]:
    """Yields each witness in the pattern's folders, with the shard that it speaks of."""
    folders = defaultdict(list)
    around = pattern if pattern.endswith("**") else os.path.join(os.path.dirname(pattern), "*")
    with contextlib.suppress(ShardError):  # */a.bin needs no right to list the folders.
        for path in storage.glob(around):
            folder, slash, name = path.rpartition("/")
            folders[folder + slash].append(name)
    suffix = os.path.splitext(min(found))[1]
    for folder, inside in folders.items():
        if lists := {NAME, "index.json"}.intersection(inside):
            # If a damaged list has shards among those found, opening them will say so.
            with contextlib.suppress(ShardError):
                for shard in registry.shards_listed_in(storage, folder.rstrip("/"), inside) or ():
                    yield folder + min(lists), shard
        others = (folder + name for name in inside if folder + name not in found)
        owners = {
            path: path[: ending.start()].removesuffix(suffix) + suffix
            for path in others
            if (ending := _COMPANIONS_ENDING.search(path))
        }
        # A lone a.csv.gz is raw data, unless the shards have such companions too.
        usual = {os.path.splitext(path)[1] for path, shard in owners.items() if shard in found}
        for path, shard in owners.items():
            if path.endswith(".idx"):
                shard = registry.shard_of(path)
                if shard not in found and not _is_foreign_index(storage, path):
                    yield path, shard
            elif os.path.splitext(path)[1] in usual:
                yield path, shard


def _stems_of(path: str) -> Iterator[str]:
    """The names, without a suffix, that a companion's shard may have: a.csv and a, for a.csv.gz."""
    while (stem := os.path.splitext(path)[0]) != path:
        yield (path := stem)


def _why_none(storage: Storage, entry: str, names_folder: bool, matches: list[str]) -> str:
    if any(map(storage.is_folder, matches)):
        pattern = os.path.join(entry, "**", "*.bin")
        return (
            f"there are folders here, but no shards. To look inside them, use {pattern!r}, or the "
            "same with your files' suffix."
        )
    if any(_TEXT.fullmatch(path.lower()) and not names.is_stray(path) for path in matches):
        return "there is text here, but no shards. Run `tokenfeed prepare` on it first."
    if matches:
        return "there are only companion files here, and no shards. Check the path."
    if names_folder:
        return "the folder is empty. Check the path."
    where = "" if absolute(entry) == entry else f" in {os.getcwd()}"
    return f"no file, folder, Megatron prefix or glob match{where}. Check the path."
