"""Imports the optional libraries that come with tokenfeed[prepare]."""

import importlib
from typing import Any

from tokenfeed._base.errors import ConfigError


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{purpose} needs {module.partition('.')[0]}, which can't be imported ({error}). "
            "Install the extra tokenfeed[prepare]: in a clone, pip install '.[prepare]'."
        ) from None
