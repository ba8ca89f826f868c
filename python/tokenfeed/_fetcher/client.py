"""Single attempts to list and read buckets and web servers, with obstore."""

import base64
import functools
import re
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import unquote

from obstore.store import HTTPStore, from_url

from tokenfeed._fetcher import descriptors, urls
from tokenfeed._fetcher.clouds import CLOUDS
from tokenfeed._fetcher.clouds.cloud import Cloud
from tokenfeed._fetcher.clouds.login import Access
from tokenfeed._fetcher.failures import CHANGED, failure_for, failure_of_login, harmless_text
from tokenfeed._fetcher.messages import Entry, Failure

_Result = TypeVar("_Result")
_Get = Callable[..., Any]  # obstore's `get`, for one file.

# A request is given up when nothing has come for a while, however long it has taken in all.
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "20s", "timeout": "1h"}
_PART_BYTES = 1 << 19
# Our own retry would start a long listing again, so obstore tries each of its pages a few times.
_TRIES_OF_A_PAGE = 8
_PAUSES = {"init_backoff": timedelta(seconds=0.02), "max_backoff": timedelta(seconds=0.5)}
# obstore gives up a whole listing for one name that is no path, such as "a//b" or "a/../b".
_ODD_NAME = "EmptySegment|BadSegment"
# obstore takes these only within `client_options`, but other tools take them beside the keys.
_OF_THE_CLIENT = re.compile(
    r"(?:aws_|google_|azure_)?(allow_\w+|(?:\w+_)?timeout|(?:http[12]|pool|proxy)_\w+|user_agent"
    r"|default_content_type|root_certificate|randomize_addresses)"
)
_ACCESSES = 3  # A request may need the bucket's own region, and then new keys.


class Client:
    """For URLs with one corpus's `storage_options`. Any number of threads may use it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = self._store_options = options
        self._clouds: dict[str, Cloud] = {}
        self._first_seen: dict[tuple[str, str], Entry] = {}

    def listing(self, url: str) -> dict[str, Entry | None]:
        """The names in a folder, each with its entry, or with None if it is a folder too."""
        root, path = urls.split(url)
        cloud, prefix = self._cloud_of(root), path and f"{path}/"
        cloud.notice_files()  # Every new corpus starts with a listing.
        tries = 1 if "max_retries" in self.options.get("retry_config", {}) else _TRIES_OF_A_PAGE

        def whole_names(access: Access) -> dict[str, Entry | None]:
            try:
                found = _store(self, root, "", access, tries).list_with_delimiter(path or None)
            except Exception as error:
                if not re.search(_ODD_NAME, str(error)):
                    raise
                return cloud.listing(_bucket_of(root), prefix, access)
            files = {meta["path"]: _entry_of(meta) for meta in found["objects"]}
            return files | {f"{folder}/": None for folder in found["common_prefixes"]}

        names: dict[str, Entry | None] = {}
        for whole, entry in sorted(self._in_bucket(root, whole_names).items()):
            name = whole.removeprefix(prefix).removesuffix("/")
            # Some tools store an empty object for each folder, with or without the last slash.
            is_inside = whole.startswith(prefix) and not re.search(r"^\.{0,2}$|[\0-\37\177]", name)
            if is_inside and not ((file := names.get(name)) and file.size):
                names[name] = entry
        return names

    def entry(self, url: str) -> Entry:
        get = self._locate(url)
        try:
            # Not HEAD, which a signed URL doesn't allow, and which doesn't show that ranges work.
            result = get(options={"range": (0, 1)})
            result.bytes()
        except Exception as error:
            # An empty file has no first byte, so servers refuse the range or ignore it.
            if failure_for(error, {}).kind != "range":
                raise
            if (result := get()).meta["size"] and not _is_page(result):
                raise
        if _is_page(result):
            raise Failure("this is a web page, not a file. Check the URL.", "page")
        return _entry_of(result.meta)

    def read(self, url: str, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        return self._read(self._locate(url), url, entry, start, stop)

    def _read(self, get: _Get, url: str, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        condition = {"if_match": entry.etag} if entry.etag else {}
        result = get(options={"range": (start, stop), **condition})
        # The answer is compared too, as some servers ignore conditions.
        found = _entry_of(result.meta)
        if entry.promise and found.size == entry.size:
            entry = self._first_seen.setdefault((entry.promise, url), found)
        if not _is_same(entry, found) or result.range != (start, stop):
            raise Failure(CHANGED)
        yield from result.stream(_PART_BYTES)

    def _locate(self, url: str) -> _Get:
        if not urls.is_web(url):
            root, path = urls.split(url)
            return lambda **options: self._in_bucket(
                root, lambda access: _store(self, root, "", access, 1).get(path, **options)
            )
        plain, user, query = urls.secrets_of(url)
        return self._locate_on_web(
            urls.with_secrets(plain, "", query),
            user and "Basic " + base64.b64encode(unquote(user).encode()).decode(),
        )

    def _locate_on_web(self, url: str, authorization: str) -> _Get:
        root, path = (url, "") if "?" in url else urls.split(url)
        return functools.partial(_store(self, root, authorization, Access(), 1).get, unquote(path))

    def _cloud_of(self, root: str) -> Cloud:
        if (scheme := root.partition(":")[0]) not in self._clouds:
            self._clouds.setdefault(scheme, CLOUDS[scheme](self.options))
        return self._clouds[scheme]

    def _in_bucket(self, root: str, request: Callable[[Access], _Result]) -> _Result:
        """Makes the request again if its failure leads to other keys or another region."""
        cloud, bucket = self._cloud_of(root), _bucket_of(root)
        access = cloud.access(bucket)
        for _ in range(_ACCESSES - 1):
            try:
                return request(access)
            except Exception as error:
                cloud.learn_from(failure := failure_for(error, {}), bucket, access)
                if access == (access := cloud.access(bucket)):
                    if access.keys and "ExpiredToken" in failure.text:
                        raise failure_of_login(failure, cloud.scheme) from None  # It is waited for.
                    raise
        return request(access)

    def _make_store(self, root: str, authorization: str, access: Access, tries: int) -> Any:
        more = {} if urls.is_web(root) else self._cloud_of(root).arguments(access)
        retries = {"max_retries": tries - 1, "backoff": _PAUSES | {"base": 2}}
        try:
            options = self._store_options | {"retry_config": retries}
            client = {"allow_http": not root.startswith("https"), **_TIMEOUTS}
            client["pool_max_idle_per_host"] = str(descriptors.IDLE_SOCKETS_OF_A_STORE)
            client |= more.pop("client_options", {}) | (options.pop("client_options", None) or {})
            for name in list(options):
                if found := _OF_THE_CLIENT.fullmatch(name.lower()):
                    client[found[1]] = options.pop(name)
            if authorization:
                client["default_headers"] = {"Authorization": authorization}
            if urls.is_web(root):
                return HTTPStore(root, client_options=client, **options)  # type: ignore[arg-type]
            return from_url(root, client_options=client, **options | more)  # type: ignore[call-overload]
        except Exception as error:
            raise Failure(
                f"the store can't be set up ({harmless_text(error, self.options)}). Check the "
                "environment and any storage_options against obstore's documentation.",
                "options",
            ) from None


# One cache for all clients, as they share the limit on sockets.
_store = functools.lru_cache(descriptors.STORES)(Client._make_store)


def _bucket_of(root: str) -> str:
    return root.partition("://")[2]


def _is_page(result: Any) -> bool:
    return bool(result.attributes.get("Content-Type", "").startswith("text/html"))


def _entry_of(meta: Any) -> Entry:
    return Entry.of(meta["size"], meta["e_tag"], meta["last_modified"])


def _is_same(listed: Entry, found: Entry) -> bool:
    if listed.etag and found.etag:  # Azure quotes it in answers, but not in listings.
        return listed.size == found.size and listed.etag.strip('"') == found.etag.strip('"')
    return listed.size == found.size and listed.modified in (None, found.modified)
