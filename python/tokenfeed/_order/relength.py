"""Lets a saved state of order 2 go on at another seq_len."""

from collections.abc import Mapping
from typing import Any

from tokenfeed import _core
from tokenfeed._base import warn
from tokenfeed._order.order import Order


def at_new_length(
    saved: Mapping[str, Any], old_order: Order, seq_len: int
) -> dict[str, dict[str, Any]]:
    """The `saved` entries of the sources, each moved to the start of its next round."""
    moved, skipped, padding = {}, 0, 0
    for name, entry in saved.items():
        num_tokens = entry["data"]["num_tokens"]
        cursor, tokens, slots = _core.relength(
            num_tokens, old_order, name, entry["cursor"], seq_len
        )
        total = entry.get("skipped_tokens", 0) + tokens
        moved[name] = {**entry, "cursor": cursor, "anchor": cursor, "skipped_tokens": total}
        if not old_order.repeat:
            moved[name]["skipped_in_epoch"] = entry.get("skipped_in_epoch", 0) + tokens
        skipped, padding = skipped + tokens, padding + slots
    if skipped or padding:
        warn(
            f"seq_len changes from {old_order.seq_len:,} to {seq_len:,}, so {skipped:,} tokens of "
            "the blocks that were being read are passed over for this epoch. The blocks that "
            f"are left of it will have {padding:,} slots of padding."
        )
    return moved
