"""The keys of a batch of preference pairs."""

from tokenfeed._base import ConfigError
from tokenfeed._order.stream import Stream

PACKED_FIELDS = ("pair_ids", "num_pairs", "reference_logps")


def sides_of(
    stream: Stream, keys: dict[str, str], *, isolate: bool, masked: bool
) -> tuple[dict[str, str], ...]:
    """The keys of each side. Unless pairs are packed, each key is a chosen_* and a rejected_*."""
    kinds = {
        (corpus._native.has_pairs, corpus._native.has_logps): name
        for name, corpus, _ in stream.sources
        if corpus.num_tokens
    }
    if len(kinds) > 1:
        raise ConfigError(
            "sources {!r} and {!r} can't be blended: only one of them holds preference pairs, or "
            "their log-probabilities. Give each its own loader.".format(*kinds.values())
        )
    [(has_pairs, has_logps)] = kinds
    is_packed = has_pairs and stream.order.packing != "single"
    added = {name: name for name in PACKED_FIELDS[: 2 + has_logps] if is_packed}
    if absent := [name for name in PACKED_FIELDS if name in keys and name not in added]:
        raise ConfigError(
            f"fields has {absent[0]!r}, which only preference pairs under packing='best_fit' or "
            f"'greedy' have{', if it is stored' * is_packed}. Leave it out."
        )
    if not has_pairs:
        return (keys,)
    _check_options(stream, isolate=isolate, masked=masked)
    if is_packed:
        return (keys | added,)
    return tuple(
        {f"{side}_{key}": field for key, field in keys.items()}
        | ({f"reference_{side}_logps": "side_logps"} if has_logps else {})
        for side in ("chosen", "rejected")
    )


def _check_options(stream: Stream, *, isolate: bool, masked: bool) -> None:
    order = stream.order
    obstacles = {
        f"packing={order.packing!r}. Pass packing='single', 'best_fit' or 'greedy'": (
            not order.has_windows
        ),
        "a transform. Leave it out, and pass packing='single', 'best_fit' or 'greedy'": masked,
        "isolate=False when they are packed. Leave it out": not isolate
        and order.packing != "single",
        "overflow='crop'. Pass overflow='truncate' or 'drop'": order.overflow == "crop",
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise ConfigError(f"the corpus holds preference pairs, which can't go with {obstacle}.")
