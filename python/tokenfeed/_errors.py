"""The errors that tokenfeed raises, from Python and from the core."""


class TokenfeedError(Exception):
    """The base of tokenfeed's errors."""

    __module__ = "tokenfeed"


class ShardError(TokenfeedError):
    """A file is missing, unreadable, damaged, or not what it was said to be."""

    __module__ = "tokenfeed"


class ConfigError(TokenfeedError, ValueError):
    """An argument makes no sense, alone or with the others."""

    __module__ = "tokenfeed"


class StateError(TokenfeedError):
    """A saved position is damaged, or belongs to other data or settings."""

    __module__ = "tokenfeed"
