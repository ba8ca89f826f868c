"""The names that `fields` takes, and what each stands for."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenfeed import _core
from tokenfeed._base import ConfigError, check

IGNORE = -100  # The value for "no loss" that PyTorch and transformers expect.
# The keyword arguments of a transformers model, each with the field that it is given. use_cache is
# not a real field, and is always False.
TRANSFORMERS = {
    "input_ids": "input_ids",
    "labels": "labels",
    "position_ids": "position_ids",
    "cu_seq_lens_q": "cu_seqlens",
    "cu_seq_lens_k": "cu_seqlens",
    "max_length_q": "max_seqlen",
    "max_length_k": "max_seqlen",
    "use_cache": "use_cache",
}
# "transformers" has this too, unless the loss is not that of a causal model, or has its own count.
NUM_ITEMS = "num_items_in_batch"
NEXT_TOKEN = ("targets", "loss_weights", "num_targets", NUM_ITEMS)
LOSSES = (*NEXT_TOKEN, "labels", "num_labels")
PACKED_PAIRS = ("pair_ids", "num_pairs", "reference_logps")

_CHOICES = {name: {name: name} for name in _core.FIELDS if name != "side_logps"}
_CHOICES["transformers"] = TRANSFORMERS


def checked(name: str, fields: Any) -> tuple[str, ...]:
    is_list = isinstance(fields, Iterable) and not isinstance(fields, str)
    given = fields if is_list else [fields]
    if not (names := tuple(check.choice(f"each of {name}", each, _CHOICES) for each in given)):
        raise ConfigError(f"{name} is empty. Name at least one, such as 'input_ids'.")
    return names


def keys_for(fields: str | Iterable[str]) -> dict[str, str]:
    """The keys that `fields` names, each with the field that it holds."""
    chosen = (_CHOICES[name] for name in checked("fields", fields))
    return {key: field for keys in chosen for key, field in keys.items()}


def is_for_transformers(keys: Mapping[str, str]) -> bool:
    """Whether the batch's keys come from fields="transformers"."""
    return keys.keys() >= TRANSFORMERS.keys()
