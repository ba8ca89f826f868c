"""From what a user names to the list of shard files."""

import os
import re
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

from tokenfeed import _glob
from tokenfeed._companions import folders
from tokenfeed._errors import ConfigError, ShardError

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

SHARD_SUFFIXES = (".bin", ".npy", ".ds", ".tokens")
_CLUTTER = re.compile(r"(readme|licen[cs]e|manifest|md5sums?|sha\d+sums?|_success)(\.\w+)?")
_COMPANION = re.compile(
    _CLUTTER.pattern
    + r"|.*\.(idx|index|loss|mask|metadata|jsonl?|ya?ml|toml|csv|csv\.gz|md|txt|log|pkl|py|sh"
    r"|model|lock|ends|weights|pairs|tfidx|md5|sha\d+)"
)
_MEGATRON_CACHE = re.compile(r".*(_indexmap_.*_idx|-(gpt|blended)dataset-.*_index)\.npy")


def find_shards(paths: Paths) -> tuple[list[str], list[str]]:
    """The absolute paths of the shards, in the order of reading, and of the masks among them."""
    entries = _entries("paths", paths)
    named = set(entries)
    shards: list[str] = []
    masks: list[str] = []
    for entry in entries:  # Before Python 3.12, a comprehension would shift warnings' stacklevel.
        shards += _expand(entry, named, masks)
    if not shards:
        raise ShardError(
            f"{entries[0]}: this is a companion file, not a shard. Name the file that holds the "
            "tokens."
        )
    return list(map(absolute, shards)), list(map(absolute, masks))


def find_files(name: str, paths: Paths) -> list[str]:
    """The absolute paths of what the argument `name` lists: files, globs, and folders in depth."""
    found: list[str] = []
    for entry in _entries(name, paths):
        files = [path for match in matches_of(entry) for path in _files_under(match)]
        if not files:
            raise ShardError(f"{entry}: there is no such file, and none matches. Check {name}.")
        found += dict.fromkeys(files)
    return list(map(absolute, found))


def matches_of(entry: str) -> list[str]:
    """In natural order, without the tables that Hugging Face caches inside a saved dataset."""
    matches = [entry] if os.path.lexists(entry) else _glob.matches(entry)
    return [path for path in sorted(matches, key=natural_order) if not _is_cached_table(path)]


def _is_cached_table(path: str) -> bool:
    folder, name = os.path.split(path)
    return name.startswith("cache-") and folders.kind_of(folder) == "Hugging Face"


def _files_under(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    if folders.kind_of(path) == "Hugging Face":
        return folders.hugging_face_tables(path)
    files = []
    for name in sorted(_names_in(path), key=natural_order):
        if not _CLUTTER.fullmatch(name.lower()):
            files += _files_under(os.path.join(path, name))
        elif not name.lower().startswith(("readme", "_success")):
            text = f"{os.path.join(path, name)}: left out for its name. To read it, list it."
            warnings.warn(text, stacklevel=2)
    return files


def _names_in(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except OSError as error:
        raise ShardError(
            f"{folder}: cannot be listed ({error.strerror}). Check that you may read it."
        ) from None


def absolute(path: str) -> str:
    # Not abspath, which would resolve ".." after a link to the wrong folder.
    return path if path.startswith("/") else os.path.join(os.getcwd(), path)


def _entries(name: str, paths: Paths) -> list[str]:
    if isinstance(paths, str | bytes | os.PathLike):
        return [as_path(name, paths)]
    if not isinstance(paths, Iterable) or isinstance(paths, set | frozenset | dict):
        raise ConfigError(
            f"{name} must be a path or a list of paths, not a {type(paths).__name__}."
        )
    if not (entries := [as_path(f"each of {name}", entry) for entry in paths]):
        raise ConfigError(f"{name} is empty. Name a file, a folder or a glob.")
    return entries


def as_path(name: str, entry: Any) -> str:
    text = os.fsdecode(entry) if isinstance(entry, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise ConfigError(f"{name} must be a path, not {entry!r}.")
    return os.path.expanduser(text)


def _expand(entry: str, named: set[str], masks: list[str]) -> list[str]:
    """`named` is all that the user listed, which may be a shell's expansion of `*`."""
    is_file = os.path.isfile(entry)
    is_folder = not is_file and os.path.isdir(entry)
    if is_file or (not is_folder and os.path.lexists(entry)):
        if entry.endswith(".idx"):
            return [] if _data_of(entry) in named else [_data_of(entry)]
        return [] if _is_companion(entry, masks) else [entry]
    # Megatron keeps its cache in a folder named like the prefix.
    if os.path.lexists(entry + ".idx") or (not is_folder and os.path.lexists(entry + ".bin")):
        return [] if is_folder and entry + ".bin" in named else [entry + ".bin"]

    if is_folder:
        names = _names_in(entry)
        if listed := folders.listed_shards(entry, names):
            return listed
        matches = [os.path.join(entry, name) for name in names]
    else:
        matches = _glob.matches(entry) or _glob.matches(entry + ".idx")
    shards = _choose_shards(entry, matches, masks)
    if not shards:
        raise ShardError(f"{entry}: {_why_none(entry, is_folder, matches)}")
    return sorted(shards, key=natural_order)


def _data_of(index: str) -> str:
    return index.removesuffix(".idx") + ".bin" if index.endswith(".idx") else index[:-6]


def _is_companion(path: str, masks: list[str]) -> bool:
    """If it is a loss mask, it is added to `masks`."""
    name = os.path.basename(path).lower()
    if "mask" in name and _holds_only_flags(path):
        masks.append(path)
        return True
    pattern = _MEGATRON_CACHE if name.endswith(SHARD_SUFFIXES) else _COMPANION
    return pattern.fullmatch(name) is not None


def _holds_only_flags(path: str) -> bool:
    """A name alone can't tell a loss mask from, say, the shards of a masked-LM dataset."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        head = file.read(4096)
    if head.startswith(b"\x93NUMPY"):
        head = head[10:].partition(b"\n")[2]
    return bool(head) and set(head) <= {0, 1}


def _choose_shards(entry: str, matches: list[str], masks: list[str]) -> set[str]:
    # An index stands for its data file, so that a missing one is an error and not a gap.
    files = {_data_of(path) if path.endswith((".idx", ".ds.index")) else path for path in matches}
    files = {path for path in files if not os.path.isdir(path) and not _is_companion(path, masks)}
    shards = {path for path in files if path.lower().endswith(SHARD_SUFFIXES)} or files
    if others := sorted(files - shards):
        warnings.warn(
            f"{entry}: left out {len(others)} file(s) not named like the shards, such as "
            f"{others[0]}. If they hold tokens, list them in paths.",
            stacklevel=5,
        )
    return shards


def _why_none(entry: str, is_folder: bool, matches: list[str]) -> str:
    if any(os.path.isdir(match) for match in matches):
        pattern = os.path.join(entry, "**", "*.bin")
        return f"there are folders here, but no shards. To look inside them, use {pattern!r}."
    if matches:
        return "there are only companion files here, and no shards. Check the path."
    if is_folder:
        return "the folder is empty. Check the path."
    where = "" if os.path.isabs(entry) else f" in {os.getcwd()}"
    return f"no file, folder, Megatron prefix or glob match{where}. Check the path."


def natural_order(path: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path
