"""tokenfeed turns token files into PyTorch training batches."""

import importlib as _importlib
from typing import TYPE_CHECKING

# Importing these registers the old pickles' names, and the frameworks' habits.
from tokenfeed import _old_pickles, integrations  # noqa: F401
from tokenfeed._base import ConfigError, ShardError, StateError, TokenfeedError
from tokenfeed._corpus import Blend, Corpus
from tokenfeed._settings.context_parallel import ContextParallel
from tokenfeed._settings.masked_lm import MaskedLM
from tokenfeed._tools.convert.api import convert
from tokenfeed._tools.prepare.api import prepare
from tokenfeed._write.writer import Writer

__version__ = "0.3.0"

if TYPE_CHECKING:
    from tokenfeed._loader import Loader
else:
    # Importing torch takes seconds, and only Loader needs it.

    def __getattr__(name: str) -> type:
        if name != "Loader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module("tokenfeed._loader").Loader

    def __dir__() -> list[str]:
        return [*globals(), "Loader"]


__all__ = [
    "Blend",
    "ConfigError",
    "ContextParallel",
    "Corpus",
    "Loader",
    "MaskedLM",
    "ShardError",
    "StateError",
    "TokenfeedError",
    "Writer",
    "convert",
    "prepare",
]
