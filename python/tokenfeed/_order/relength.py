"""Lets a saved state of order 2 go on at another seq_len."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenfeed import _core
from tokenfeed._base import check, warn
from tokenfeed._order.order import Order


def at_new_length(
    saved: Mapping[str, Any], old_length: int, order: Order
) -> dict[str, dict[str, Any]]:
    """The `saved` entries of the sources, each moved to the start of its next round."""
    old_order = replace(order, seq_len=check.integer("seq_len", old_length, 1, check.MAX_SEQ_LEN))
    moved, skipped, padding = {}, 0, 0
    for name, entry in saved.items():
        num_tokens = entry["data"]["num_tokens"]
        cursor, tokens, slots = _core.relength(
            num_tokens, old_order, name, entry["cursor"], order.seq_len
        )
        total = entry.get("skipped_tokens", 0) + tokens
        moved[name] = {**entry, "cursor": cursor, "skipped_tokens": total}
        skipped, padding = skipped + tokens, padding + slots
    if skipped or padding:
        warn(
            f"seq_len changes from {old_length:,} to {order.seq_len:,}, so {skipped:,} tokens of "
            "the blocks that were being read are passed over for this epoch. The blocks that "
            f"are left of it will have {padding:,} slots of padding."
        )
    return moved
