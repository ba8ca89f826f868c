"""What a user's URL means.

`urllib.parse.urlsplit` won't do here. It would end an object's key or a glob at a "?" or "#", and
it refuses some passwords, such as one with brackets, in an error that may show them.
"""

import re

SCHEMES = ("s3", "gs", "az", "http", "https", "hf")
_URL = re.compile(f"(?i)({'|'.join(SCHEMES)})://")
_HUB_ROOT = re.compile(r"hf://(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)(?:@([^/]+))?(?=/|$)")
_ROOT = re.compile(r"\w+://[^/?]*")
_WEB = re.compile(r"(\w+://)(?:([^/?#]*)@)?([^?#]*)(?:\?([^#]*))?")


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def is_web(url: str) -> bool:
    """Whether the URL is read by plain HTTP, which can't list."""
    return url.startswith("http")


def split(url: str) -> tuple[str, str]:
    """The URL's root, which is its bucket, host or repository; and its path under that."""
    root = _HUB_ROOT.match(url) or _ROOT.match(url)
    assert root is not None
    return root[0], url[root.end() :].removeprefix("/")


def repository_of(url: str) -> tuple[str, str, str | None] | None:
    """For hf://datasets/a/b@v1/c.bin: "dataset", "a/b" and "v1". None if it names no repository."""
    found = _HUB_ROOT.match(url)
    return (found[1] or "model", found[2], found[3]) if found else None


def secrets_of(url: str) -> tuple[str, str, str]:
    """For https://me:pw@host/a?sig=1: "https://host/a", "me:pw" and "sig=1"."""
    found = _WEB.match(url)
    assert found is not None
    return found[1] + found[3], found[2] or "", found[4] or ""


def without_secrets(path: str) -> str:
    return secrets_of(path)[0] if is_url(path) and is_web(path.lower()) else path


def with_secrets(url: str, user: str, query: str) -> str:
    return url.replace("://", f"://{user}@" if user else "://", 1) + (query and f"?{query}")
