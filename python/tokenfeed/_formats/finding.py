"""From the paths that a user gives to the list of shards."""

import os
import re

from tokenfeed._base import ShardError, warn
from tokenfeed._formats import index, masks, registry
from tokenfeed._formats.hugging_face import HuggingFace, matches_of
from tokenfeed._storage.paths import (
    Paths,
    absolute,
    entries_of,
    glob_matches,
    names_in,
    natural_order,
)

# Files that people keep beside any kind of data.
_CLUTTER = re.compile(r"(readme|licen[cs]e|manifest|md5sums?|sha\d+sums?|_success)(\.\w+)?")
# That clutter, and also the metadata, scripts and logs that lie beside shards.
_NOT_TOKENS = re.compile(
    rf"{_CLUTTER.pattern}|.*\{index.SUFFIX}"
    r"|.*\.(mask|jsonl?|ya?ml|toml|csv|md|txt|log|pkl|py|sh|model|lock|md5|sha\d+)"
)


def find_shards(paths: Paths) -> tuple[list[str], list[str]]:
    """The shards in reading order, and the loss masks found among them, as absolute paths."""
    entries = entries_of("paths", paths)
    named = set(entries)
    found_masks: list[str] = []
    if not (shards := [path for entry in entries for path in _expand(entry, named, found_masks)]):
        raise ShardError(
            f"{entries[0]}: this is a companion file, not a shard. Name the file that holds the "
            "tokens."
        )
    return list(map(absolute, shards)), list(map(absolute, found_masks))


def find_files(name: str, paths: Paths) -> list[str]:
    """The absolute paths of the files that `paths` names, as files, globs or whole folder trees.

    Errors call the argument `name`.
    """
    found: list[str] = []
    for entry in entries_of(name, paths):
        files = [path for match in matches_of(entry) for path in _files_under(match)]
        if not files:
            raise ShardError(f"{entry}: there is no such file, and none matches. Check {name}.")
        found += dict.fromkeys(files)
    return list(map(absolute, found))


def _files_under(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    if HuggingFace.owns(path):
        return HuggingFace.tables_in(path)
    files = []
    for name in sorted(names_in(path), key=natural_order):
        if not _CLUTTER.fullmatch(name.lower()):
            files += _files_under(os.path.join(path, name))
        elif not name.lower().startswith(("readme", "_success")):
            warn(f"{os.path.join(path, name)}: left out for its name. To read it, list it.")
    return files


def _expand(entry: str, named: set[str], found_masks: list[str]) -> list[str]:
    """The shards of one entry of `paths`, tried as a file, a Megatron prefix, a folder and a glob.

    `named` is all the entries, so that no shard is listed twice. If a shell has expanded `*`, they
    may name one Megatron shard three times: as X.bin, as X.idx, and as X, the folder in which
    Megatron keeps its cache.
    """
    is_file = os.path.isfile(entry)
    is_folder = not is_file and os.path.isdir(entry)
    if is_file or (not is_folder and os.path.lexists(entry)):
        if entry.endswith(".idx"):
            return [] if (shard := registry.shard_of(entry)) in named else [shard]
        return [] if _is_companion(entry, found_masks) else [entry]
    if os.path.lexists(entry + ".idx") or (not is_folder and os.path.lexists(entry + ".bin")):
        return [] if is_folder and entry + ".bin" in named else [entry + ".bin"]

    if is_folder:
        names = names_in(entry)
        if listed := registry.shards_listed_in(entry, names):
            return listed
        matches = [os.path.join(entry, name) for name in names]
    else:
        matches = glob_matches(entry) or glob_matches(entry + ".idx")
    if not (shards := _choose_shards(entry, matches, found_masks)):
        raise ShardError(f"{entry}: {_why_none(entry, is_folder, matches)}")
    return sorted(shards, key=natural_order)


def _is_companion(path: str, found_masks: list[str]) -> bool:
    """Whether the file holds no tokens. If it is a loss mask, it is added to `found_masks`."""
    name = os.path.basename(path).lower()
    if "mask" in name and masks.holds_only_flags(path):
        found_masks.append(path)
        return True
    is_clutter = not name.endswith(registry.SUFFIXES) and _NOT_TOKENS.fullmatch(name)
    return bool(is_clutter or registry.COMPANION.fullmatch(name))


def _choose_shards(entry: str, matches: list[str], found_masks: list[str]) -> set[str]:
    """The shards among `matches`. If any has a shard's suffix, those without one are left out."""
    files = {
        path
        for path in set(map(registry.shard_of, matches))
        if not os.path.isdir(path) and not _is_companion(path, found_masks)
    }
    shards = {path for path in files if path.lower().endswith(registry.SUFFIXES)} or files
    if others := sorted(files - shards):
        warn(
            f"{entry}: left out {len(others)} file(s) not named like the shards, such as "
            f"{others[0]}. If they hold tokens, list them in paths."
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
