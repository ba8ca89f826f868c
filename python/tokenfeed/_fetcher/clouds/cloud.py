"""What all clouds have in common."""

import abc
import os
import re
from typing import Any, ClassVar

from tokenfeed._fetcher.clouds.login import Access, Login, Source
from tokenfeed._fetcher.messages import Entry, Failure

_OFF = ("", "none", "false", "0", "no", "n", "off")
_logins: dict[tuple[Any, ...], Login] = {}


class Cloud(abc.ABC):
    """One cloud, with one corpus's `storage_options`."""

    scheme: ClassVar[str]
    prefix: ClassVar[str]  # Of its variables. obstore's options have the same names, or drop it.

    def __init__(self, options: dict[str, Any]) -> None:
        # `options` and `given` use names without the prefix. `given` also has the environment's.
        self.options = self._named((options.get("config") or {}) | options)
        own = {k: v for k, v in os.environ.items() if k.isupper() and re.match(self.prefix, k)}
        self.given = self._named(own) | self.options
        self.given = {k: v for k, v in self.given.items() if str(v).lower() not in _OFF}
        self._login: Login | None = None

    def access(self, bucket: str) -> Access:
        return self._login.access() if self._login else Access()

    def notice_files(self) -> None:
        if self._login:
            self._login.notice_files()

    def learn_from(self, failure: Failure, bucket: str, used: Access) -> None:
        """After this, `access` may give something better than `used`."""
        if self._login and failure.kind == "denied":
            self._login.notice_refusal(used)

    def arguments(self, access: Access) -> dict[str, Any]:
        """For obstore. New keys get a new store, so a store's keys never expire."""
        keys = dict(access.keys, expires_at=None)
        return dict(access.settings) | (
            {"credential_provider": lambda: keys} if access.keys else {}
        )

    @abc.abstractmethod
    def listing(self, bucket: str, prefix: str, access: Access) -> dict[str, Entry | None]:
        """By the cloud's own library, for a folder with a name that obstore refuses.

        It has whole names. Those of folders end with a slash.
        """

    @staticmethod
    @abc.abstractmethod
    def start(*arguments: Any) -> Source:
        """Walks the chain of credentials of the cloud's own library."""

    def use_login(self, files: list[str], *arguments: Any) -> None:
        start = self.start
        login = Login(self.scheme, lambda: start(*arguments), list(map(os.path.expanduser, files)))
        self._login = _logins.setdefault((self.scheme, *arguments), login)

    def first(self, *names: str) -> Any:
        """The value of the first of these settings that is given, or None."""
        places = (self.options.keys() & self.given.keys(), self.given)
        return next((self.given[n] for place in places for n in names if n in place), None)

    def _named(self, values: dict[str, Any]) -> dict[str, Any]:
        return {re.sub(f"(?i)^{self.prefix}", "", k).lower(): v for k, v in values.items()}
