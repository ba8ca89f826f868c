"""Checks the paths that users give, and lists folders and globs."""

import functools
import glob
import os
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

from tokenfeed._base import ConfigError, ShardError, warn

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_NUMBER = re.compile("([0-9]+)")


def names_in(folder: str) -> list[str]:
    """The names in a folder, except those that start with a dot."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except OSError as error:
        raise ShardError(
            f"{folder}: cannot be listed ({error.strerror}). Check that you may read it."
        ) from None


def absolute(path: str) -> str:
    # os.path.abspath would shorten "link/../a" to "a", which is wrong if `link` is a symlink.
    return path if path.startswith("/") else os.path.join(os.getcwd(), path)


def entries_of(name: str, paths: Paths) -> list[str]:
    """`paths`, which is one path or several, as a list. Errors call the argument `name`."""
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


def natural_order(path: str) -> tuple[list[int | str], str]:
    """A key for sorting that puts "shard_2" before "shard_10"."""
    parts: list[Any] = _NUMBER.split(path)
    parts[1::2] = map(int, parts[1::2])
    return parts, path


def warn_of_twins(entry: str, files: list[str]) -> None:
    """Warns if links make one file be among the `files` of a glob or a folder twice."""
    real_folder = functools.cache(os.path.realpath)
    seen: dict[str, str] = {}
    for path in files if len(files) > 1 else ():
        folder, name = os.path.split(path)
        is_link = os.path.islink(path)
        real = os.path.realpath(path) if is_link else os.path.join(real_folder(folder), name)
        if seen.setdefault(real, path) != path:
            warn(
                f"{entry}: {seen[real]} and {path} are the same file, so it is read twice. Narrow "
                "the pattern; or to repeat a file on purpose, list it again."
            )
            return


def glob_matches(pattern: str) -> list[str]:
    """Like glob.glob, but a folder that can't be searched is an error, not a gap in the data."""
    require_searchable(pattern)
    return glob.glob(pattern, recursive=True)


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
