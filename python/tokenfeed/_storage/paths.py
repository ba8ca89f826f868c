"""Checks the paths that users give, and lists folders and globs. A path may be a URL."""

import fnmatch
import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from tokenfeed._base import ConfigError, ShardError
from tokenfeed._fetcher import urls
from tokenfeed._fetcher.urls import is_url as is_url
from tokenfeed._storage import listing, remote

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SCHEMES = ", ".join(f"{scheme}://" for scheme in urls.SCHEMES[:-1]) + f" or {urls.SCHEMES[-1]}://"
_NUMBER = re.compile("([0-9]+)")
_ZEROS = str.maketrans("123456789", "0" * 9)


def exists(path: str) -> bool:
    """Whether there is a file, a folder or a link, even a dead one. At a URL, only a file."""
    if (known := listing.has(path)) is not None:
        return known
    return remote.active().is_file(path) if is_url(path) else os.path.lexists(path)


def is_file(path: str) -> bool:
    if (known := listing.has(path)) is not None:
        return known
    return remote.active().is_file(path) if is_url(path) else os.path.isfile(path)


def is_folder(path: str) -> bool:
    if listing.has(path) is not None:
        return False
    return remote.active().is_folder(path) if is_url(path) else os.path.isdir(path)


def list_folders_of(paths: list[str], at_least: int = 1) -> None:
    """Makes questions about these files and their neighbours quick; see `listing`.

    A folder is listed only if it holds `at_least` that many of the files.
    """
    for folder, count in Counter(path[: path.rfind("/") + 1] for path in paths).items():
        if count >= at_least and not is_url(folder):
            listing.learn(folder, absolute(folder))


def is_readable(path: str) -> bool:
    return remote.active().is_file(path) if is_url(path) else os.access(path, os.R_OK)


def real_path(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def for_users(path: str) -> Path | str:
    """A Path, unless it is a URL, whose two slashes a Path would make one."""
    return path if is_url(path) else Path(path)


def series_of(path: str) -> str:
    """What numbered files have in common: "a/train_.bin" for a/train_01.bin and a/train_02.bin."""
    return re.sub(r"\d", "", path)


def names_in(folder: str) -> list[str]:
    """The names in a folder, except those that start with a dot."""
    try:
        names = remote.active().names_in(folder) if is_url(folder) else os.listdir(folder)
        return [name for name in names if not name.startswith(".")]
    except OSError as error:
        raise ShardError(
            f"{folder}: cannot be listed ({error.strerror}). Check that you may read it."
        ) from None


def absolute(path: str) -> str:
    # os.path.abspath would shorten "link/../a" to "a", which is wrong if `link` is a symlink.
    return path if path.startswith("/") or is_url(path) else os.path.join(os.getcwd(), path)


def entries_of(name: str, paths: Paths) -> list[str]:
    """`paths`, which is one path or several, as a list. Errors call the argument `name`."""
    if isinstance(paths, str | bytes | os.PathLike):
        return [as_location(name, paths)]
    if not isinstance(paths, Iterable) or isinstance(paths, set | frozenset | dict):
        raise ConfigError(
            f"{name} must be a path or a list of paths, not a {type(paths).__name__}."
        )
    if not (entries := [as_location(f"each of {name}", entry) for entry in paths]):
        raise ConfigError(f"{name} is empty. Name a file, a folder or a glob.")
    return entries


def as_location(name: str, entry: Any) -> str:
    """A path; or within `Remote.using`, a URL too."""
    if isinstance(entry, str) and is_url(entry) and remote.is_active():
        return remote.active().adopt(name, entry)
    path = as_path(name, entry)
    if (scheme := re.match(r"\s*\w\w+:(?=/)", path)) and not os.path.lexists(scheme[0]):
        shown = re.sub(r"(?<=/)[^/]*@|\?.*", "", path)
        raise ShardError(
            f"{shown!r}: no such file. A URL must be a str, not a Path, and start with {_SCHEMES}."
        )
    return path


def as_path(name: str, entry: Any) -> str:
    text = os.fsdecode(entry) if isinstance(entry, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise ConfigError(f"{name} must be a path, not {entry!r}.")
    if is_url(text):
        raise ConfigError(f"{name} must be on this machine, but is a URL. Give a path instead.")
    return os.path.expanduser(text)


def _natural_order(path: str) -> tuple[list[int | str], str]:
    """A key for sorting that puts "shard_2" before "shard_10"."""
    parts: list[Any] = _NUMBER.split(path)
    parts[1::2] = map(int, parts[1::2])
    return parts, path


def in_natural_order(paths: list[str]) -> list[str]:
    """Sorts by `_natural_order`. Paths that differ only in their digits need no such slow key."""
    shapes = set("\0".join(paths).translate(_ZEROS).split("\0"))
    return sorted(paths, key=_natural_order if len(shapes) > 1 else None)


def twins_among(entry: str, files: list[str]) -> str | None:
    """The text of an error, if links make a glob or a folder reach one of its `files` twice."""
    real_folder = functools.cache(lambda folder: os.path.join(os.path.realpath(folder), ""))
    seen: dict[str, str] = {}
    for path in files if len(files) > 1 and not is_url(entry) else ():
        folder, slash, name = path.rpartition("/")
        is_link = not listing.has(path) and os.path.islink(path)
        real = os.path.realpath(path) if is_link else real_folder(folder + slash) + name
        if seen.setdefault(real, path) != path:
            return (
                f"{entry}: {seen[real]} and {path} are the same file, so it would be read twice. "
                "Narrow the pattern; or to repeat a file on purpose, list the files one by one."
            )
    return None


def glob_matches(pattern: str) -> list[str]:
    """Like glob.glob, but a folder that can't be searched is an error, not a gap in the data."""
    if is_url(pattern):
        return _urls_matching(pattern)
    require_searchable(pattern)
    return glob.glob(pattern, recursive=True)


def _urls_matching(pattern: str) -> list[str]:
    root, path = urls.split(pattern)
    if urls.is_web(pattern):
        if "*" in path:
            raise ShardError(
                f"{pattern}: plain HTTP can't list files, so it takes no glob. Name each file, or "
                "the folder of a dataset that tokenfeed or litdata wrote."
            )
        remote.active().size_of(pattern)  # If there is no such file, this says why.
        return [pattern]

    def inside(folders: list[str]) -> list[str]:
        remote.active().list_together(folders)
        return [f"{folder}/{name}" for folder in folders for name in names_in(folder)]

    *parts, last = path.split("/") + ["*"] * path.endswith("**")
    folders = [root]
    for part in parts:
        if part == "**":
            level = folders
            while level := list(filter(is_folder, inside(level))):
                folders = folders + level
        elif glob.has_magic(part):
            folders = [url for url in inside(folders) if _is_named(url, part) and is_folder(url)]
        else:
            folders = [f"{folder}/{part}" for folder in folders]
    return [url for url in inside(folders) if _is_named(url, last)]


def _is_named(url: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(url.rpartition("/")[2], pattern)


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
