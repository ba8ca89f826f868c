"""Gives a state's content the shape in which users store it, and takes it out again."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from tokenfeed._base import StateError

VERSION = 3
_NEWEST = {"version": VERSION, "order_version": 2}
# The keys of state version 1. Never add to them: torch.distributed.checkpoint can't load an old
# checkpoint into a state that has more keys. Anything new goes inside "position".
_PLAIN = (*_NEWEST, "order", "step", "anchor_step", "anchor_rows", "global_batch")


def seal(content: Mapping[str, Any]) -> dict[str, Any]:
    """Makes the state: the cursors and a checksum go into one JSON string, under "position".

    They are one string for the sake of torch.distributed.checkpoint, for two reasons:
    - It takes each value of a state from any rank, and a failing file can leave ranks with
      different cursors. One string can't be mixed from two ranks.
    - It flattens lists into keys, so a list of sources would not load into a blend of another size.
    """
    plain = {key: value for key, value in content.items() if key in _PLAIN}
    position = {key: value for key, value in content.items() if key not in _PLAIN}
    position["checksum"] = _checksum(content)
    return plain | {"position": json.dumps(position, separators=(",", ":"))}


def _checksum(content: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(content, sort_keys=True).encode()):08x}"


def unseal(state: Any) -> dict[str, Any]:
    """The reverse of `seal`. Raises if the state's version is too new or its checksum is wrong."""
    if not isinstance(state, Mapping) or not _NEWEST.keys() <= state.keys():
        raise StateError(
            f"this {type(state).__name__} is not a loader's state. Pass what state_dict() returned."
        )
    for key, known in _NEWEST.items():
        if type(state[key]) is int and state[key] > known:
            raise StateError(
                f"the state has {key} {state[key]}, but this tokenfeed reads up to {known}. "
                "Upgrade tokenfeed."
            )
    try:
        content = dict(state)
        content = json.loads(content.pop("position")) | content
        intact = content.pop("checksum") == _checksum(content)
    except (KeyError, TypeError, ValueError, RecursionError):
        intact = False
    if not intact:
        raise StateError(
            "the state is damaged or was edited: its checksum does not match. Load it exactly as "
            "state_dict() returned it, or load an earlier one and seek()."
        )
    return content
