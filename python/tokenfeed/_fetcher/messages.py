"""What the trainer and the fetcher tell each other. Both ends pickle these."""

from datetime import datetime
from typing import NamedTuple


class Entry(NamedTuple):
    """A file as it was when it was listed."""

    size: int
    etag: str | None = None  # Only a strong one, which changes whenever the bytes do.
    modified: int | None = None  # In seconds.
    # For a file whose size is known from a manifest alone, some text that only one corpus has. The
    # fetcher notes the file's version under it at the first read.
    promise: str | None = None

    @staticmethod
    def of(size: int, etag: str | None, modified: datetime) -> "Entry":
        is_strong = etag and not etag.startswith("W/")
        return Entry(size, etag if is_strong else None, int(modified.timestamp()))


class Read(NamedTuple):
    """Asks for a range of a file's bytes, unless the file has changed."""

    url: str
    entry: Entry


class Look(NamedTuple):
    """Asks about several URLs at once. The answer is a list, with a result or a Failure for each.

    `method` is one of `Client`'s: "listing", "entry" or "commit".
    """

    method: str
    urls: list[str]


class Failure(Exception):
    """Its text has the cause and the way out, and never a key. The trainer puts the URL before it.

    `kind` is "missing", "denied", "page" (HTML), "range" (it can't be read by range), "options",
    "region", "unreachable", "busy", "login" or "other". "unreachable", "busy" and "login" are worth
    another try, after `wait` seconds if the server said so.
    """

    def __init__(self, text: str, kind: str = "other", wait: float = 0) -> None:
        super().__init__(text, kind, wait)
        self.text, self.kind, self.wait = text, kind, wait

    @property
    def is_fatal(self) -> bool:
        """False if it may only mean that the URL is no file's."""
        return self.kind not in ("missing", "denied", "page", "range")
