"""Single attempts to list and read repositories on the Hugging Face Hub.

The Hub answers a request for a large file with a signed URL on another host, which lasts for about
an hour. It allows few such requests, so each file's URL is kept until it stops working.
"""

import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import huggingface_hub
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
)

from tokenfeed._fetcher import urls
from tokenfeed._fetcher.client import Client
from tokenfeed._fetcher.failures import failure_for
from tokenfeed._fetcher.messages import Entry, Failure

_OWN_OPTIONS = ("endpoint", "token")
_TIMEOUT = 20  # Seconds.


class HubClient(Client):
    """Every URL but that of `commit` names a commit, so no file can change.

    A file's `etag` is Git's hash of it, which outlasts commits. Its server sends another tag.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self._store_options = {k: v for k, v in options.items() if k not in _OWN_OPTIONS}
        self._api = huggingface_hub.HfApi(options.get("endpoint"), options.get("token"))
        self._locks: dict[str, threading.Lock] = {}
        self._locations: dict[str, str] = {}
        # For each listing that has failed, its names so far and the address of its next page.
        self._unfinished: dict[str, tuple[dict[str, Entry | None], str]] = {}

    def commit(self, url: str) -> str:
        return str(self._api.repo_info(**_arguments_for(url), timeout=_TIMEOUT).sha)

    def listing(self, url: str) -> dict[str, Entry | None]:
        """Not by `list_repo_tree`, which has no timeout, and waits for the Hub without a word."""
        repository = "{repo_type}s/{repo_id}/tree/{revision}".format(**_arguments_for(url))
        first = f"{self._api.endpoint}/api/{repository}/{quote(urls.split(url)[1], safe='')}"
        names, page = self._unfinished.pop(url, ({}, first.removesuffix("/")))
        try:
            while page:
                headers = build_hf_headers(token=self._api.token)
                hf_raise_for_status(
                    got := get_session().get(page, headers=headers, timeout=_TIMEOUT)
                )
                for each in got.json():
                    entry = Entry(each["size"], each["oid"]) if each["type"] == "file" else None
                    names[each["path"].rpartition("/")[2]] = entry
                page = got.links.get("next", {}).get("url", "")
        finally:
            if page:
                self._unfinished[url] = names, page
        return names

    def read(self, url: str, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        location, is_new = self._location_of(url)
        # The Hub serves small files itself. No other scheme or host may see the token.
        is_on_hub = urlsplit(location)[:2] == urlsplit(self._api.endpoint)[:2]
        token = build_hf_headers(token=self._api.token).get("authorization") if is_on_hub else ""
        try:
            get = self._locate_on_web(location, token or "")
            yield from self._read(get, url, entry._replace(etag=None), start, stop)
        except Exception as error:
            kind = failure_for(error, {}).kind
            has_expired = not is_new and kind not in ("busy", "unreachable")
            # obstore hides a refusal's headers. Asking for the location shows how long to wait.
            if has_expired or (is_on_hub and kind == "busy"):
                with self._locks[url]:
                    if self._locations.get(url) == location:
                        del self._locations[url]
            if has_expired:
                raise Failure("its signed URL has expired.", "busy") from None
            raise

    def _location_of(self, url: str) -> tuple[str, bool]:
        """Where the file is served, and whether this call has asked the Hub for that."""
        with self._locks.setdefault(url, threading.Lock()):
            if is_new := url not in self._locations:
                endpoint, token = self._api.endpoint, self._api.token
                address = huggingface_hub.hf_hub_url(
                    filename=urls.split(url)[1], endpoint=endpoint, **_arguments_for(url)
                )
                # Without this header, the Hub describes a file in its Xet storage and gives no URL.
                self._locations[url] = huggingface_hub.get_hf_file_metadata(
                    address, token=token, timeout=_TIMEOUT, headers={"Accept": "*/*"}
                ).location
            return self._locations[url], is_new


def _arguments_for(url: str) -> dict[str, Any]:
    repository = urls.repository_of(url)
    assert repository is not None
    kind, name, revision = repository
    return {"repo_type": kind, "repo_id": name, "revision": revision and unquote(revision)}
