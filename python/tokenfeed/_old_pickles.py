"""Keeps the first release's pickles loading. They name private modules that have since moved.

Importing this module makes it answer to those modules' names. The two others that the pickles name
still exist: tokenfeed._corpus and tokenfeed._loader.
"""

import sys
from typing import Any

from tokenfeed._batches.masked_lm import MaskedLM as MaskedLM
from tokenfeed._corpus import Blend as Blend


class Source(tuple[Any, ...]):
    """A blend's source, which is now a plain tuple."""

    def __new__(cls, *parts: Any) -> Any:
        return parts


class Options(dict[str, Any]):
    """A corpus's arguments, which are now pickled as a plain dict."""

    __setstate__ = dict.update


for _name in ("_blend", "_companions", "_masked_lm"):
    sys.modules[f"tokenfeed.{_name}"] = sys.modules[__name__]
