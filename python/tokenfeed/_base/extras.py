"""Imports the optional libraries that come with tokenfeed's extras."""

import importlib
from typing import Any

from tokenfeed._base.errors import ConfigError, raise_if_out_of_memory


def require(module: str, purpose: str, extra: str = "prepare") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise_if_out_of_memory(error)
        raise ConfigError(
            f"{purpose} needs {module.partition('.')[0]}, which can't be imported ({error}). "
            f"Install the extra tokenfeed[{extra}]: in a clone, pip install '.[{extra}]'."
        ) from None
