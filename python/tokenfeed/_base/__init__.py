"""What every other package uses: errors, checks of arguments, and help with threads and forks."""

from tokenfeed._base.errors import ConfigError, ShardError, StateError, TokenfeedError, warn
from tokenfeed._base.slow import logged_when_slow

__all__ = ["ConfigError", "ShardError", "StateError", "TokenfeedError", "logged_when_slow", "warn"]
