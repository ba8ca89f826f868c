"""Single attempts to list and read buckets and web servers, with obstore."""

import base64
import functools
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from obstore.store import HTTPStore, from_url

from tokenfeed._fetcher import urls
from tokenfeed._fetcher.failures import CHANGED, failure_for, harmless_text
from tokenfeed._fetcher.messages import Entry, Failure

# A request is given up when nothing has come for a while, however long it has taken in all.
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "20s", "timeout": "1h"}
_PART_BYTES = 1 << 19
# Our own retry would start a long listing again, so obstore tries each of its pages a few times.
_TRIES_OF_A_PAGE = 8
_PAUSES = {"init_backoff": timedelta(seconds=0.02), "max_backoff": timedelta(seconds=0.5)}


class Client:
    """For URLs with one corpus's `storage_options`. Any number of threads may use it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = self._store_options = options
        # A store has its own connections, and each signed URL needs its own store.
        self._store = functools.lru_cache(256)(self._make_store)
        self._first_seen: dict[tuple[str, str], Entry] = {}

    def listing(self, url: str) -> dict[str, Entry | None]:
        """The names in a folder, each with its entry, or with None if it is a folder too."""
        root, path = urls.split(url)
        found = self._store(root, "", _TRIES_OF_A_PAGE).list_with_delimiter(path or None)
        # Some tools store an empty object for each folder, which shows under the folder's path.
        names: dict[str, Entry | None] = {
            meta["path"].rpartition("/")[2]: _entry_of(meta)
            for meta in found["objects"]
            if meta["path"] != path
        }
        for name in (folder.rpartition("/")[2] for folder in found["common_prefixes"]):
            if (entry := names.get(name)) is None or entry.size == 0:
                names[name] = None
        return names

    def entry(self, url: str) -> Entry:
        store, path = self._locate(url)
        try:
            # Not HEAD, which a signed URL doesn't allow, and which doesn't show that ranges work.
            result = store.get(path, options={"range": (0, 1)})
            result.bytes()
        except Exception as error:
            # An empty file has no first byte, so servers refuse the range or ignore it.
            if failure_for(error, {}).kind != "range":
                raise
            if (result := store.get(path)).meta["size"] and not _is_page(result):
                raise
        if _is_page(result):
            raise Failure("this is a web page, not a file. Check the URL.", "page")
        return _entry_of(result.meta)

    def read(self, url: str, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        return self._read(*self._locate(url), url, entry, start, stop)

    def _read(
        self, store: Any, path: str, url: str, entry: Entry, start: int, stop: int
    ) -> Iterator[bytes]:
        condition = {"if_match": entry.etag} if entry.etag else {}
        result = store.get(path, options={"range": (start, stop), **condition})
        # The answer is compared too, as some servers ignore conditions.
        found = _entry_of(result.meta)
        if entry.promise and found.size == entry.size:
            entry = self._first_seen.setdefault((entry.promise, url), found)
        if not _is_same(entry, found) or result.range != (start, stop):
            raise Failure(CHANGED)
        yield from result.stream(_PART_BYTES)

    def _locate(self, url: str) -> tuple[Any, str]:
        """A store, and the URL's path in it."""
        if not urls.is_web(url):
            root, path = urls.split(url)
            return self._store(root, ""), path
        plain, user, query = urls.secrets_of(url)
        return self._locate_on_web(
            urls.with_secrets(plain, "", query),
            user and "Basic " + base64.b64encode(unquote(user).encode()).decode(),
        )

    def _locate_on_web(self, url: str, authorization: str) -> tuple[Any, str]:
        root, path = (url, "") if "?" in url else urls.split(url)
        return self._store(root, authorization), unquote(path)

    def _make_store(self, root: str, authorization: str, tries: int = 1) -> Any:
        retries = {"max_retries": tries - 1, "backoff": _PAUSES | {"base": 2}}
        try:
            options = self._store_options | {"retry_config": retries}
            client = {"allow_http": not root.startswith("https"), **_TIMEOUTS}
            client |= options.pop("client_options", None) or {}
            if authorization:
                client["default_headers"] = {"Authorization": authorization}
            if urls.is_web(root):
                return HTTPStore(root, client_options=client, **options)  # type: ignore[arg-type]
            if root.startswith("s3") and (profile := _profile_in(options)):
                options["credential_provider"] = _keys_of(profile)
            return from_url(root, client_options=client, **options)  # type: ignore[call-overload]
        except Exception as error:
            raise Failure(
                f"the store can't be set up ({harmless_text(error, self.options)}). Check "
                "storage_options and the environment against obstore's documentation.",
                "options",
            ) from None


def _is_page(result: Any) -> bool:
    return bool(result.attributes.get("Content-Type", "").startswith("text/html"))


def _entry_of(meta: Any) -> Entry:
    etag = meta["e_tag"]
    is_strong = etag and not etag.startswith("W/")
    return Entry(meta["size"], etag if is_strong else None, int(meta["last_modified"].timestamp()))


def _is_same(listed: Entry, found: Entry) -> bool:
    if listed.etag and found.etag:  # Azure quotes it in answers, but not in listings.
        return listed.size == found.size and listed.etag.strip('"') == found.etag.strip('"')
    return listed.size == found.size and listed.modified in (None, found.modified)


def _profile_in(options: dict[str, Any]) -> str | None:
    """AWS_PROFILE, unless keys are given in another way."""
    variables = (name for name in os.environ if name.startswith("AWS_"))
    given = [*options, *options.get("config", ()), *variables]
    names = {name.lower().removeprefix("aws_") for name in given}
    has_keys = names & {"access_key_id", "skip_signature", "credential_provider"}
    return None if has_keys else os.environ.get("AWS_PROFILE")


def _keys_of(profile: str) -> Any:
    """obstore reads neither ~/.aws nor single sign-on by itself."""
    import boto3  # type: ignore[import-untyped]
    from obstore.auth.boto3 import Boto3CredentialProvider

    # obstore takes keys to last as long as `ttl`, and boto3 renews them ten minutes early.
    return Boto3CredentialProvider(boto3.Session(profile_name=profile), ttl=timedelta(minutes=8))
