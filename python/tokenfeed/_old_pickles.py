"""Keeps the first release's pickles loading. They name private modules that no longer exist.

Importing this module registers it in sys.modules under those modules' names. The pickles also name
tokenfeed._corpus and tokenfeed._loader, which do exist.
"""

import importlib
import sys
from typing import Any

from tokenfeed._batches.masked_lm import MaskedLM as MaskedLM
from tokenfeed._corpus import Blend as Blend


class Source(tuple[Any, ...]):
    """Loads an old pickle's source of a blend as the plain tuple that Blend expects."""

    def __new__(cls, *parts: Any) -> Any:
        return parts

    def __reduce__(self) -> Any:  # Protocols 0 and 1 make a real Source, without calling __new__.
        return tuple, (list(self),)


class Options:
    """Loads an old pickle's arguments of a corpus as the mapping that Corpus expects."""

    def keys(self) -> Any:
        return vars(self)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


def __getattr__(name: str) -> Any:
    """The classes behind `as_dataloader()`. They need torch, so they are imported only if named."""
    if name not in ("Batches", "LoaderView", "Sampler"):
        raise AttributeError(name)
    return getattr(importlib.import_module("tokenfeed._torch.dataloader"), name)


for _name in ("_blend", "_companions", "_dataloader", "_masked_lm"):
    sys.modules[f"tokenfeed.{_name}"] = sys.modules[__name__]
