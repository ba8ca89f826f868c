"""Keeps the first release's pickles loading. They name private modules that no longer exist.

Importing this module registers it in sys.modules under those modules' names. The pickles also name
tokenfeed._corpus and tokenfeed._loader, which do exist.
"""

import sys
from typing import Any

from tokenfeed._batches.masked_lm import MaskedLM as MaskedLM
from tokenfeed._corpus import Blend as Blend


class Source(tuple[Any, ...]):
    """Loads an old pickle's source of a blend as the plain tuple that Blend expects."""

    def __new__(cls, *parts: Any) -> Any:
        return parts


class Options(dict[str, Any]):
    """Loads an old pickle's arguments of a corpus as the dict that Corpus expects."""

    __setstate__ = dict.update


for _name in ("_blend", "_companions", "_masked_lm"):
    sys.modules[f"tokenfeed.{_name}"] = sys.modules[__name__]
