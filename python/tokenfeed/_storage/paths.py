"""Checks and sorts the paths that users give. A path may be a URL."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from tokenfeed._base import ConfigError, ShardError
from tokenfeed._fetcher.urls import is_url as is_url

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_NUMBER = re.compile("([0-9]+)")
_ZEROS = str.maketrans("123456789", "0" * 9)


def real_path(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def for_users(path: str) -> Path | str:
    """A Path, unless it is a URL, whose two slashes a Path would make one."""
    return path if is_url(path) else Path(path)


def series_of(path: str) -> str:
    """What numbered files have in common: "a/train_.bin" for a/train_01.bin and a/train_02.bin."""
    return re.sub(r"\d", "", path)


def absolute(path: str) -> str:
    # os.path.abspath would shorten "link/../a" to "a", which is wrong if `link` is a symlink.
    return path if path.startswith("/") or is_url(path) else os.path.join(os.getcwd(), path)


def as_path(name: str, entry: Any) -> str:
    text = os.fsdecode(entry) if isinstance(entry, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise ConfigError(f"{name} must be a path, not {entry!r}.")
    if is_url(text):
        raise ConfigError(f"{name} must be on this machine, but is a URL. Give a path instead.")
    return os.path.expanduser(text)


def entries_of(name: str, paths: Paths) -> list[tuple[str, Any]]:
    """One path or several, unchecked, each after what an error calls it."""
    if isinstance(paths, str | bytes | os.PathLike):
        return [(name, paths)]
    if not isinstance(paths, Iterable) or isinstance(paths, set | frozenset | dict):
        raise ConfigError(
            f"{name} must be a path or a list of paths, not a {type(paths).__name__}."
        )
    if not (entries := [(f"each of {name}", entry) for entry in paths]):
        raise ConfigError(f"{name} is empty. Name a file, a folder or a glob.")
    return entries


def _natural_order(path: str) -> tuple[list[int | str], str]:
    """A key for sorting that puts "shard_2" before "shard_10"."""
    parts: list[Any] = _NUMBER.split(path)
    parts[1::2] = map(int, parts[1::2])
    return parts, path


def in_natural_order(paths: list[str]) -> list[str]:
    """Sorts by `_natural_order`. Paths that differ only in their digits need no such slow key."""
    shapes = set("\0".join(paths).translate(_ZEROS).split("\0"))
    return sorted(paths, key=_natural_order if len(shapes) > 1 else None)


def require_searchable(pattern: str) -> None:
    """Raises if a match of the glob might lie in an unreadable folder, or behind a dead link."""
    parts = pattern.split("/")
    parts += ["*"] * (parts[-1] == "**")
    for count in range(1, len(parts)):
        is_listed = parts[count - 1] == "**" or glob.has_magic(parts[count])
        needed = os.X_OK | (os.R_OK if is_listed else 0)
        for path in glob.iglob("/".join(parts[:count]), recursive=True):
            if os.path.isdir(path):
                if os.access(path, needed) or os.path.basename(path) == "lost+found":
                    continue
                cause = "cannot be searched (Permission denied). Check that you may read it"
            elif os.path.exists(path) or path.endswith(".log"):
                # Training runs often leave dead links named *.log beside their data.
                continue
            else:
                cause = "this link points to nothing. Restore its target or remove it"
            raise ShardError(f"{path}: {cause}, or narrow the pattern {pattern!r}.")
