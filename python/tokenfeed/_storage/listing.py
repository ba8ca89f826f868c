"""Answers "is there such a file?" from one listing of its folder, where that has been made.

Opening a shard asks it for each companion that the shard may have. A `stat` for each question would
take longer than opening the shard, and far longer on a shared file system.
"""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class _Listing(NamedTuple):
    files: set[str]  # The names of its plain files, without links.
    suffixes: set[str]  # Of all its entries, in lower case, as some file systems ignore case.


_folders: ContextVar[dict[str, _Listing] | None] = ContextVar("folders", default=None)


@contextlib.contextmanager
def remembered() -> Iterator[None]:
    """Listings are kept only inside this, so it must not last while files are written."""
    token = _folders.set({})
    try:
        yield
    finally:
        _folders.reset(token)


def learn(folder: str, absolute: str) -> None:
    """Lists a folder, which may later be named in either of these two ways."""
    if (folders := _folders.get()) is not None and folder not in folders:
        with contextlib.suppress(OSError), os.scandir(absolute) as entries:
            found = _Listing(set(), set())
            for entry in entries:
                found.suffixes.add(entry.name.rpartition(".")[2].lower())
                if entry.is_file(follow_symlinks=False):
                    found.files.add(entry.name)
            folders[folder] = folders[absolute] = found


def has(path: str) -> bool | None:
    """True for a plain file, False if nothing is there, and None if the file system must say."""
    folder, slash, name = path.rpartition("/")
    if not (folders := _folders.get()) or (found := folders.get(folder + slash)) is None:
        return None
    if (suffix := name.rpartition(".")[2]) and suffix.lower() not in found.suffixes:
        return False
    return name in found.files or None
