"""From what a user names to the list of shard files."""

import glob
import os
import re
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

from tokenfeed._errors import ConfigError, ShardError

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SHARD_SUFFIXES = (".bin", ".npy", ".ds", ".tokens")
_COMPANION = re.compile(
    r"(readme|licen[cs]e|manifest|md5sums?|sha\d+sums?|_success)(\.\w+)?"
    r"|.*\.(idx|index|loss|mask|metadata|jsonl?|ya?ml|toml|csv|csv\.gz|md|txt|log|pkl|py|sh"
    r"|model|lock|md5|sha\d+)"
)
_MEGATRON_CACHE = re.compile(r".*(_indexmap_.*_idx|-(gpt|blended)dataset-.*_index)\.npy")


def find_shards(paths: Paths) -> list[str]:
    """The shards' absolute paths, in the order in which they are read."""
    if isinstance(paths, str | bytes | os.PathLike):
        entries = [_as_text(paths)]
    elif isinstance(paths, Iterable) and not isinstance(paths, set | frozenset | dict):
        entries = [_as_text(entry) for entry in paths]
    else:
        raise ConfigError(f"paths must be a path or a list of paths, not a {type(paths).__name__}.")
    if not entries:
        raise ConfigError("paths is empty. Name a file, a folder, a glob or a Megatron prefix.")

    named = set(entries)
    folder = "" if all(map(os.path.isabs, entries)) else os.getcwd()
    shards = []
    for entry in entries:  # Before Python 3.12, a comprehension would shift warnings' stacklevel.
        shards += _expand(entry, named)
    if not shards:
        raise ShardError(
            f"{entries[0]}: this is a companion file, not a shard. Name the file that holds the "
            "tokens."
        )
    # Not abspath, which would resolve ".." after a link to the wrong folder.
    return [os.path.join(folder, shard) for shard in shards]


def _as_text(entry: Any) -> str:
    text = os.fsdecode(entry) if isinstance(entry, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise ConfigError(f"paths must hold paths, not {entry!r}.")
    return os.path.expanduser(text)


def _expand(entry: str, named: set[str]) -> list[str]:
    """`named` is all that the user listed, which may be a shell's expansion of `*`."""
    is_file = os.path.isfile(entry)
    is_folder = not is_file and os.path.isdir(entry)
    if is_file or (not is_folder and os.path.lexists(entry)):
        if entry.endswith(".idx"):
            return [] if _data_of(entry) in named else [_data_of(entry)]
        return [] if _is_companion(entry) else [entry]
    # Megatron keeps its cache in a folder named like the prefix.
    if os.path.lexists(entry + ".idx") or (not is_folder and os.path.lexists(entry + ".bin")):
        return [] if is_folder and entry + ".bin" in named else [entry + ".bin"]

    if is_folder:
        try:
            names = os.listdir(entry)
        except OSError as error:
            raise ShardError(
                f"{entry}: cannot be listed ({error.strerror}). Check that you may read it."
            ) from None
        matches = [os.path.join(entry, name) for name in names if not name.startswith(".")]
    else:
        matches = glob.glob(entry, recursive=True) or glob.glob(entry + ".idx", recursive=True)
    shards = _choose_shards(entry, matches)
    if not shards:
        raise ShardError(f"{entry}: {_why_none(entry, is_folder, matches)}")
    return sorted(shards, key=_natural_order)


def _data_of(index: str) -> str:
    return index.removesuffix(".idx") + ".bin"


def _is_companion(path: str) -> bool:
    name = os.path.basename(path).lower()
    if "mask" in name and _holds_only_flags(path):
        return True
    pattern = _MEGATRON_CACHE if name.endswith(_SHARD_SUFFIXES) else _COMPANION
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


def _choose_shards(entry: str, matches: list[str]) -> set[str]:
    # An index stands for its data file, so that a missing one is an error and not a gap.
    files = {_data_of(path) if path.endswith(".idx") else path for path in matches}
    files = {path for path in files if not os.path.isdir(path) and not _is_companion(path)}
    shards = {path for path in files if path.lower().endswith(_SHARD_SUFFIXES)} or files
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


def _natural_order(path: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path
