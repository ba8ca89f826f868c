"""The errors that tokenfeed raises, from Python and from the core, and its warnings."""

import itertools
import os
import re
import sys
import traceback
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + "/"
_URL = re.compile(r"""\b\w+://\S*[^\s'")\],.:]""")
_KEYS_ON_THE_WEB = re.compile(r"(?<=://)[^/]*(?=@)|(?<=\?).+")  # A user, or a query.
# Elsewhere "@" may follow a container or a repository, and "?" may be part of a glob.
_KEYS_ELSEWHERE = re.compile(r"(?<=://)[^/]*:[^@]*(?=@)|(?<=\?)[\w-]+=.*")


class TokenfeedError(Exception):
    """The base of tokenfeed's errors."""

    __module__ = "tokenfeed"


class ShardError(TokenfeedError):
    """A file is missing, unreadable, damaged, or not what it was said to be."""

    __module__ = "tokenfeed"


class ConfigError(TokenfeedError, ValueError):
    """An argument makes no sense, alone or with the others."""

    __module__ = "tokenfeed"

    def __init__(self, *parts: object) -> None:
        # These errors quote the wrong argument, which may hold a URL with its password.
        super().__init__(*(_URL.sub(_without_keys, str(part)) for part in parts))


class StateError(TokenfeedError):
    """A saved position is damaged, or belongs to other data or settings."""

    __module__ = "tokenfeed"


def _without_keys(url: re.Match[str]) -> str:
    keys = _KEYS_ON_THE_WEB if url[0].lower().startswith("http") else _KEYS_ELSEWHERE
    return keys.sub("…", url[0])


def warn(text: str) -> None:
    """Gives a warning that points at the user's call, however deep in tokenfeed it arises."""
    callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = list(itertools.takewhile(lambda file: file.startswith(_PACKAGE), callers))
    warnings.warn(text, stacklevel=len(ours) + 1)


def raise_if_out_of_memory(error: BaseException) -> None:
    """Native libraries report it in their own classes, which otherwise mean damaged data."""
    words = ("bad_alloc", "allocat", "malloc", "out of memory", "much memory", "map segment")
    if isinstance(error, MemoryError) or any(word in str(error).lower() for word in words):
        raise MemoryError(error) from None
