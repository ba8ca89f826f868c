"""Makes URLs look like files and folders."""

import functools
import glob
import importlib.util
import io
import os
import pickle
import re
import secrets
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, BinaryIO

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError, extras, warn
from tokenfeed._fetcher import urls
from tokenfeed._fetcher.messages import Entry, Failure, Look, Read
from tokenfeed._storage.fetching import checked_options, store_for
from tokenfeed._storage.ranges import RangeFile

# Plain HTTP can't list. There, a folder is known by a file that lists its shards.
_FOLDER_MARKS = ("tokenfeed.json", "index.json")
_ABSENT = Failure("it does not exist. Check the URL, or restore it.", "missing")


class Remote:
    """What one corpus knows of its URLs. A folder is listed once, which pins its files.

    A URL that has passed `adopt` has no secrets, and so may be shown.

    Args:
        options: The user's storage_options, which are checked here.
        addresses: `self.addresses` of the corpus that this one is a copy of.
    """

    def __init__(self, options: Any = None, addresses: dict[str, Any] | None = None) -> None:
        self.options = checked_options(options)
        # What must be added to URLs to ask for them. For a file or folder on the web, that is its
        # user and query. For a repository on the Hub, it is its commit.
        self.addresses = dict(addresses or {})
        self._is_copy = addresses is not None
        self._named: set[str] = set()  # The URLs on the web that the user gave.
        self._given: dict[str, None] = {}  # The expected URLs, without their suffixes.
        self._listings: dict[str, dict[str, Entry | None] | Failure] = {}
        self._entries: dict[str, Entry | Failure] = {}  # Of files that no listing has.
        self._has_warned = False

    @property
    def is_used(self) -> bool:
        return bool(self._given)

    def adopt(self, name: str, url: str) -> str:
        """Checks a URL from the argument `name`, and keeps its secrets. Returns it without them."""
        scheme, _, rest = url.partition("://")
        url = f"{scheme.lower()}://{rest}"
        if urls.is_web(url):
            url, *hidden = urls.secrets_of(url)
            url = url.rstrip("/")
            if url in self._named and self.addresses.get(url) != hidden and not self._is_copy:
                raise ConfigError(
                    f"{name} has {url} twice, with different queries or users. A file is known by "
                    "its URL without those, so give each file its own path."
                )
            if not self._is_copy:  # A copy is given the URLs without their secrets.
                self.addresses[url] = hidden
            self._named.add(url)
            self.addresses.setdefault(url.rpartition("/")[0], hidden)  # For its companions.
        elif re.match(r"[^/]*:[^@]*@|.*\?[\w-]+=", rest):
            raise ConfigError(f"{name} has a URL with keys in it. Pass them as storage_options.")
        else:
            url = f"{scheme.lower()}://{re.sub('//+', '/', rest)}"
        if not re.match(r"\w+://[^/]", url) or (url[:2] == "hf" and not urls.repository_of(url)):
            raise ConfigError(
                f"{name} has {url!r}, which names no bucket, host or repository. Write it like "
                "s3://bucket/a.bin, or hf://datasets/owner/name/a.bin."
            )
        self.expect([url := url.rstrip("/")])
        return url

    def expect(self, wanted: Iterable[str]) -> None:
        """Says that these URLs will be asked about, so that they are looked up all at once."""
        self._given.update((os.path.splitext(url)[0], None) for url in wanted)

    def is_file(self, url: str) -> bool:
        entry = self._entry(url)
        # A companion that is there must not pass for absent. What the user named may be a folder.
        if isinstance(entry, Failure) and entry.kind == "range" and url not in self._named:
            raise _error(url, entry)
        return isinstance(entry, Entry)

    def is_refused(self, url: str) -> bool:
        """Many servers refuse what they don't have, so `is_file` takes that for absent."""
        return isinstance(entry := self._entry(url), Failure) and entry.kind == "denied"

    def is_folder(self, url: str) -> bool:
        folder, _, name = url.rpartition("/")
        if isinstance(siblings := self._listings.get(folder), dict) and not urls.is_web(url):
            return name in siblings and siblings[name] is None
        return isinstance(names := self._listing(url), dict) and bool(names)

    def names_in(self, folder: str) -> list[str]:
        if isinstance(names := self._listing(folder), Failure):
            raise _error(folder, names)
        return [name for name in names if not name.startswith(".")]

    def glob(self, pattern: str) -> list[str]:
        root, path = urls.split(pattern)
        if urls.is_web(pattern):
            if "*" in path:
                raise ShardError(
                    f"{pattern}: plain HTTP can't list files, so it takes no glob. Name each file, "
                    "or the folder of a dataset that tokenfeed or litdata wrote."
                )
            self.size_of(pattern)  # If there is no such file, this says why.
            return [pattern]

        def matches(folders: list[str], part: str) -> list[str]:
            self._list_together(folders)
            inside = ((folder, name) for folder in folders for name in self.names_in(folder))
            return [f"{folder}/{name}" for folder, name in inside if fnmatchcase(name, part)]

        *parts, last = path.split("/") + ["*"] * path.endswith("**")
        folders = [root]
        for part in parts:
            if part == "**":
                level = folders
                while level := list(filter(self.is_folder, matches(level, "*"))):
                    folders = folders + level
            elif glob.has_magic(part):
                folders = list(filter(self.is_folder, matches(folders, part)))
            else:
                folders = [f"{folder}/{part}" for folder in folders]
        return matches(folders, last)

    def size_of(self, url: str, promised: int | None = None) -> int:
        """`promised` is the size that a manifest lists. Plain HTTP takes its word until a read."""
        if promised is not None and urls.is_web(url):
            self.expect([url])
            self._entries.setdefault(url, Entry(promised, promise=secrets.token_hex(8)))
        if isinstance(entry := self._entry(url), Entry):
            return entry.size
        # A folder or a Megatron prefix seems to be missing if the files that show it are refused.
        for other, result in self._entries.items() if entry.kind == "missing" else ():
            is_refused = isinstance(result, Failure) and result.kind == "denied"
            if is_refused and other.startswith((f"{url}/", f"{url}.")):
                raise _error(other, result)  # type: ignore[arg-type]
        raise _error(url, entry)

    def version_of(self, url: str) -> str:
        """A text that changes whenever the file does, as far as its server tells."""
        entry = self._pinned(url)
        return entry.etag or str(entry.modified)

    def open(self, url: str, *, ahead: bool) -> BinaryIO:
        fetch = functools.partial(self._store.ask, url, self._read(url))
        # Python 3.14's usual buffer is 128 KiB, which a look at a file's head would fetch in vain.
        return io.BufferedReader(RangeFile(self.size_of(url), fetch, ahead=ahead), 1 << 13)

    def file_at(self, path: str) -> _core.RemoteFile | None:
        """What the core reads a URL by. None for a path on this machine."""
        if not urls.is_url(path):
            return None
        return _core.RemoteFile(self._store, self._read(path), self.size_of(path))

    def _read(self, url: str) -> bytes:
        return pickle.dumps(Read(self._address(url), self._pinned(url)))

    def _pinned(self, url: str) -> Entry:
        if isinstance(entry := self._entry(url), Failure):
            raise _error(url, entry)
        if entry.etag is None and entry.modified is not None and not self._has_warned:
            self._has_warned = True
            warn(
                f"{url}: the server gives no strong ETag, so a change to the file is noticed only "
                "if its size or Last-Modified changes. Don't overwrite it during the run."
            )
        return entry

    def _entry(self, url: str) -> Entry | Failure:
        folder, _, name = url.rpartition("/")
        if folder not in self._listings and not urls.split(url)[1]:
            return _ABSENT
        if not urls.is_web(url):
            if isinstance(names := self._listing(folder), dict):
                return names.get(name) or _ABSENT
            if url.startswith("hf"):
                return names
        # Plain HTTP can't list, and some keys may read a bucket but not list it.
        if url not in self._entries:
            new = [each for each in self._like(url) if each not in self._entries]
            self._entries.update(zip(new, self._look("entry", new), strict=True))
        return self._entries[url]

    def _like(self, url: str) -> list[str]:
        """`url`, and those that will be wanted next: for a.idx, also b.idx if b.bin is given."""
        stem = url
        while stem not in self._given and stem != (stem := os.path.splitext(stem)[0]):
            pass
        stems = self._given if stem in self._given else [stem]
        others = (each + url[len(stem) :] for each in stems)
        return [each for each in others if urls.split(each)[0] == urls.split(url)[0]]

    def _listing(self, folder: str) -> dict[str, Entry | None] | Failure:
        if urls.is_web(folder):
            return {name: None for name in _FOLDER_MARKS if self.is_file(f"{folder}/{name}")}
        if folder not in self._listings:
            # The user's other URLs will need their folders too.
            others = (url for url in self._given if not urls.is_web(url) and urls.split(url)[1])
            self._list_together([folder, *(url.rpartition("/")[0] for url in others)])
        return self._listings[folder]

    def _list_together(self, folders: Iterable[str]) -> None:
        """Lists these folders all at once, for later calls."""
        if new := [folder for folder in dict.fromkeys(folders) if folder not in self._listings]:
            for folder, names in zip(new, self._look("listing", new), strict=True):
                is_absent = isinstance(names, Failure) and names.kind == "missing"
                # The Hub has no empty folders. In a bucket, it would be the bucket that is missing.
                self._listings[folder] = {} if is_absent and folder[:2] == "hf" else names

    def _address(self, url: str) -> str:
        """The URL as the fetcher asks for it."""
        if urls.is_web(url):
            nearest = url
            while nearest and nearest not in self.addresses:
                nearest = nearest.rpartition("/")[0]
            return urls.with_secrets(url, *self.addresses.get(nearest, ("", "")))
        root, path = urls.split(url)
        if not root.startswith("hf"):
            return url
        if root not in self.addresses:
            [commit] = self._ask("commit", [root], [root])
            if isinstance(commit, Failure):
                raise _error(root, commit)
            self.addresses[root] = commit
        return f"{root.partition('@')[0]}@{self.addresses[root]}/{path}"

    def _look(self, method: str, shown: list[str]) -> list[Any]:
        return self._ask(method, shown, list(map(self._address, shown)))

    def _ask(self, method: str, shown: list[str], addresses: list[str]) -> list[Any]:
        """Raises any failure but those which can mean that there is no such file."""
        needs = ["obstore", *["huggingface_hub"] * any(url[:2] == "hf" for url in shown)]
        for module in needs:
            if importlib.util.find_spec(module) is None:
                extras.require(module, f"{shown[0]}: reading a URL", "remote")
        answer = self._store.ask(shown[0], pickle.dumps(Look(method, addresses)), 0, 0)
        for url, result in zip(shown, results := pickle.loads(answer), strict=True):
            if isinstance(result, Failure) and result.is_fatal:
                raise _error(url, result)
        return list(results)

    @functools.cached_property
    def _store(self) -> _core.Store:
        return store_for(self.options)


def _error(url: str, failure: Failure) -> Exception:
    return (ConfigError if failure.kind == "options" else ShardError)(f"{url}: {failure.text}")
