"""tokenfeed turns token files into PyTorch training batches."""

from typing import TYPE_CHECKING

from tokenfeed import _old_pickles  # noqa: F401
from tokenfeed._base import ConfigError, ShardError, StateError, TokenfeedError
from tokenfeed._batches.masked_lm import MaskedLM
from tokenfeed._corpus import Blend, Corpus
from tokenfeed._tools.prepare.api import prepare
from tokenfeed._write.writer import Writer

if TYPE_CHECKING:
    from tokenfeed._loader import Loader
else:

    def __getattr__(name: str) -> type:
        # Importing torch takes seconds, and only the loader needs it.
        if name != "Loader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tokenfeed._loader import Loader

        return Loader

    def __dir__() -> list[str]:
        return [*globals(), "Loader"]


__all__ = [
    "Blend",
    "ConfigError",
    "Corpus",
    "Loader",
    "MaskedLM",
    "ShardError",
    "StateError",
    "TokenfeedError",
    "Writer",
    "prepare",
]
