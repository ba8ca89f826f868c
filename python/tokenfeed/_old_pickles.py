"""Keeps the pickles of releases 0.1 and 0.2 loading.

Some name private modules that no longer exist. Importing this module registers it in sys.modules
under their names. They also name tokenfeed._corpus, _loader and _torch, which exist.
"""

import importlib
import sys
from typing import Any

from tokenfeed._corpus import Blend as Blend
from tokenfeed._settings import Settings, rules
from tokenfeed._settings.context_parallel import Slice as Slice
from tokenfeed._settings.masked_lm import MaskedLM as MaskedLM


def upgraded(
    arguments: dict[str, Any], state: Any, is_restored: bool, in_loop: bool
) -> tuple[Any, ...]:
    """A Loader's pickle in today's form, with arguments that give the batches that it had."""
    # Leave out those that had no effect, and are now refused.
    old = Settings(**arguments)
    idle = {name for name, fields in rules.ACTED_ON.items() if not old.has_field(*fields)}
    idle |= {"overflow"} if old.packing == "concat" else set()
    idle |= {"drop_last"} if old.repeat else set()
    kept: dict[str, Any] = {"overflow": "split"} | {
        k: v for k, v in arguments.items() if k not in idle
    }
    kept["predict_bos"] = bool(kept.get("predict_bos")) and not rules.loses_bos(old)
    loop = dict(taken=0, is_held=True, start=None) if in_loop else None
    masking = kept["transform"]._arguments() if kept.get("transform") else None
    choices = dict(size=[kept["batch_size"]] * 2, masking=masking)
    return kept, state, dict(is_restored=is_restored, is_settled=False, loop=loop, **choices)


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


class Contents:
    """An old pickle of a drop-in's loader holds one, which is no longer used."""


def __getattr__(name: str) -> Any:
    """The classes behind `as_dataloader()`. They need torch, so they are imported only if named."""
    if name not in ("Batches", "LoaderView", "Sampler"):
        raise AttributeError(name)
    return getattr(importlib.import_module("tokenfeed._torch.dataloader"), name)


for _name in ("_blend", "_companions", "_dataloader", "_masked_lm", "_batches.fields"):
    sys.modules[f"tokenfeed.{_name}"] = sys.modules[__name__]
