"""Lists and reads files, on this machine or behind URLs. Its failures are ShardErrors."""

import contextlib
import fnmatch
import functools
import glob
import hashlib
import json
import os
import re
import stat
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from tokenfeed._base import ShardError
from tokenfeed._fetcher.urls import SCHEMES, is_url
from tokenfeed._storage.paths import Paths, absolute, as_path, entries_of, require_searchable
from tokenfeed._storage.remote import Remote

_SCHEMES = ", ".join(f"{scheme}://" for scheme in SCHEMES[:-1]) + f" or {SCHEMES[-1]}://"
_MOST_JSON = 1 << 30  # Bytes. A manifest of a million shards has about half of that.


class _Listing(NamedTuple):
    names: list[str]  # Of a folder's entries, but for those that start with a dot.
    files: set[str]  # The names of its plain files, without links.
    suffixes: set[str]  # Of all its entries, in lower case, as some file systems ignore case.


class Storage:
    """The files of one corpus. Whatever finds or reads them is given this object.

    A user's path must first pass `location` or `locations`, which take a URL's secrets out of it.
    Without a `remote`, they refuse URLs.
    """

    def __init__(self, remote: Remote | None = None) -> None:
        self.remote = remote or Remote()
        self._takes_urls = remote is not None
        self._listings: dict[str, _Listing] | None = None

    def locations(self, name: str, paths: Paths) -> list[str]:
        """`paths`, which is one path or several, as a list. Errors call the argument `name`."""
        return [self.location(*named) for named in entries_of(name, paths)]

    def location(self, name: str, entry: Any) -> str:
        if isinstance(entry, str) and is_url(entry) and self._takes_urls:
            return self.remote.adopt(name, entry)
        path = as_path(name, entry)
        if (scheme := re.match(r"\s*\w\w+:(?=/)", path)) and not os.path.lexists(scheme[0]):
            shown = re.sub(r"(?<=/)[^/]*@|\?.*", "", path)
            raise ShardError(
                f"{shown!r}: no such file. A URL must be a str, not a Path, and start with "
                f"{_SCHEMES}."
            )
        return path

    def exists(self, path: str) -> bool:
        """Whether there is a file, a folder or a link, even a dead one. At a URL, only a file."""
        if (known := self._listed(path)) is not None:
            return known
        return self.remote.is_file(path) if is_url(path) else os.path.lexists(path)

    def is_file(self, path: str) -> bool:
        if (known := self._listed(path)) is not None:
            return known
        return self.remote.is_file(path) if is_url(path) else os.path.isfile(path)

    def is_folder(self, path: str) -> bool:
        if self._listed(path) is not None:
            return False
        return self.remote.is_folder(path) if is_url(path) else os.path.isdir(path)

    def is_readable(self, path: str) -> bool:
        return self.remote.is_file(path) if is_url(path) else os.access(path, os.R_OK)

    def names_in(self, folder: str) -> list[str]:
        """The names in a folder, except those that start with a dot."""
        if is_url(folder):
            return self.remote.names_in(folder)
        try:
            return [name for name in os.listdir(folder) if not name.startswith(".")]
        except OSError as error:
            raise ShardError(
                f"{folder}: cannot be listed ({error.strerror}). Check that you may read it."
            ) from None

    def glob(self, pattern: str) -> list[str]:
        """Like glob.glob, but a folder that can't be searched is an error, and not a gap."""
        if is_url(pattern):
            return self.remote.glob(pattern)
        require_searchable(pattern)
        folder, slash, name = pattern.rpartition("/")
        is_in_one_folder = not glob.has_magic(folder) and not name.startswith((".", "**"))
        if is_in_one_folder and glob.has_magic(name) and (found := self._list(folder + slash)):
            prefix = os.path.join(os.path.dirname(pattern), "")
            return [prefix + match for match in fnmatch.filter(found.names, name)]
        return glob.glob(pattern, recursive=True)

    def twins_among(self, entry: str, files: list[str]) -> str | None:
        """The text of an error, if links make a glob or a folder reach one of its `files` twice."""
        first = files[0][: files[0].rfind("/") + 1] if files else ""
        listing = (self._listings or {}).get(first)
        if listing and listing.files.issuperset(path.removeprefix(first) for path in files):
            return None  # They are all in one folder, and none is a link.
        real_folder = functools.cache(lambda folder: os.path.join(os.path.realpath(folder), ""))
        seen: dict[str, str] = {}
        for path in files if len(files) > 1 and not is_url(entry) else ():
            folder, slash, name = path.rpartition("/")
            is_link = not self._listed(path) and os.path.islink(path)
            real = os.path.realpath(path) if is_link else real_folder(folder + slash) + name
            if seen.setdefault(real, path) != path:
                return (
                    f"{entry}: {seen[real]} and {path} are the same file, so it would be read "
                    "twice. Narrow the pattern; or to repeat a file on purpose, list the files one "
                    "by one."
                )
        return None

    @contextlib.contextmanager
    def open(self, path: str, *, ahead: bool = False) -> Iterator[BinaryIO]:
        """With `ahead`, threads fetch what follows while a URL is read from start to end."""
        if is_url(path):
            with self.remote.open(path, ahead=ahead) as file:
                yield file
            return
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            with open(
                path, "rb", opener=lambda name, mode: os.open(name, mode | os.O_NONBLOCK)
            ) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise ShardError(f"{path}: this is not a regular file. Save the data to one.")
                yield file
        except OSError as error:
            raise ShardError(
                f"{path}: cannot be read ({error.strerror or error}). Check that it exists, that "
                "it is whole and that you may read it."
            ) from None

    def size_of(self, path: str, promised: int | None = None) -> int:
        """`promised` is a manifest's size for it, which spares a request if nothing is listed."""
        if is_url(path):
            return self.remote.size_of(path, promised)
        with self.open(path) as file:
            return os.fstat(file.fileno()).st_size

    def read(self, path: str, size: int = -1) -> bytes:
        """The whole file, or its first `size` bytes."""
        with self.open(path) as file:
            return file.read(size)

    def tail_of(self, path: str, size: int) -> bytes:
        with self.open(path) as file:
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read()

    def sha256_of(self, path: str) -> str:
        digest = hashlib.sha256()
        with self.open(path) as file:
            while part := file.read(1 << 20):
                digest.update(part)
        return digest.hexdigest()

    def crc_of(self, path: str, offset: int = 0) -> int:
        crc = 0
        with self.open(path) as file:
            file.seek(offset)
            while part := file.read(1 << 20):
                crc = zlib.crc32(part, crc)
        return crc

    @contextlib.contextmanager
    def json_in(self, path: str) -> Iterator[Any]:
        """Gives the file's parsed JSON, within `parsing`."""
        with self.open(path) as file:
            if (size := file.seek(0, os.SEEK_END)) > _MOST_JSON:
                raise _damaged(path, f"it has {size:,} bytes, and the limit is {_MOST_JSON:,}")
            file.seek(0)
            text = file.read()
        with parsing(path):
            yield json.loads(text)

    @contextlib.contextmanager
    def keeping_listings(self) -> Iterator[None]:
        """Only within this are listings kept. It must not last while files are written."""
        self._listings = {}
        try:
            yield
        finally:
            self._listings = None

    def list_folders_of(self, paths: list[str], at_least: int = 1) -> None:
        """Lists each folder on this machine that holds `at_least` that many of these files.

        Opening a shard asks for each companion that it may have. A `stat` for each question would
        take longer than opening the shard, and far longer on a shared file system.
        """
        for folder, count in Counter([path[: path.rfind("/") + 1] for path in paths]).items():
            if count >= at_least:
                self._list(folder)

    def may_hold(self, folder: str, suffix: str, *, prefix: str = "") -> bool:
        """False if the listing of `folder`, which ends in a slash, has no such name."""
        if (found := (self._listings or {}).get(folder)) is None:
            return True
        has_suffix = suffix.rpartition(".")[2] in found.suffixes
        return has_suffix and (not prefix or any(name.startswith(prefix) for name in found.names))

    def _list(self, folder: str) -> _Listing | None:
        if self._listings is None or is_url(folder):
            return None
        if folder not in self._listings:
            with contextlib.suppress(OSError), os.scandir(absolute(folder)) as scan:
                entries = list(scan)
                names = [entry.name for entry in entries]
                # The folder may later be named in either of these two ways.
                self._listings[folder] = self._listings[absolute(folder)] = _Listing(
                    [name for name in names if name[0] != "."],
                    {entry.name for entry in entries if entry.is_file(follow_symlinks=False)},
                    {suffix.lower() for suffix in {name.rpartition(".")[2] for name in names}},
                )
        return self._listings.get(folder)

    def _listed(self, path: str) -> bool | None:
        """True for a plain file, False if nothing is there, or None if the file system must say."""
        folder, slash, name = path.rpartition("/")
        if not self._listings or (found := self._listings.get(folder + slash)) is None:
            return None
        if name in found.files:
            return True
        suffix = name.rpartition(".")[2]
        return False if suffix and suffix.lower() not in found.suffixes else None


LOCAL = Storage()  # For files that can only be on this machine, such as those that we write.


@contextlib.contextmanager
def parsing(path: str) -> Iterator[None]:
    """Reports a KeyError, a TypeError or the like in the `with` body as a damaged file.

    So callers needn't check that the file's content has the shape that they expect.
    """
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise _damaged(path, f"{type(error).__name__}: {error}") from None
    except ValueError as error:
        raise _damaged(path, str(error)) from None


def _damaged(path: str, cause: str) -> ShardError:
    return ShardError(f"{path}: the file is damaged ({cause[:200]}). Copy or make it again.")
