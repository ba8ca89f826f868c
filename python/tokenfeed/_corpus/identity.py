"""How a checkpoint or a pickle recognises its data, without paths."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenfeed import _core

BOTH_IDS = "bos_id=eos_id"  # In the boundary rule of one id that starts and ends each document.
_STRETCHES = 16
_STRETCH_TOKENS = 1 << 16


def sample_hash(corpus: _core.Corpus, rule: str) -> str:
    """The hash that a corpus of these tokens and documents has under that boundary rule."""
    return f"{corpus.fingerprint(rule == 'stored'):016x}"


def has_same_documents(corpus: _core.Corpus, saved: Mapping[str, Any]) -> bool:
    """Whether `corpus` is the saved data, with its documents marked in another way.

    For example, `tokenfeed convert` stores the boundaries that were found by `eos_id` before.
    """
    old, new = saved["boundaries"], corpus.boundary_rule
    # The other way round can't be told: the state has too few of the boundaries that were stored.
    fits = "=" in old and new.startswith("stored") and _is_cut_at(corpus, *_delimiter_in(old))
    return fits and sample_hash(corpus, old) == saved["sample_hash"]


def _delimiter_in(rule: str) -> tuple[str, int]:
    """Gives ("eos_id", 2) for "eos_id=2", and for "stored or eos_id=2"."""
    name, _, delimiter = rule.split()[-1].rpartition("=")
    return name, int(delimiter)


def _is_cut_at(corpus: _core.Corpus, name: str, delimiter: int) -> bool:
    """Whether, in evenly spaced stretches, documents start just where the delimiter says."""
    length = min(corpus.num_tokens, _STRETCH_TOKENS)
    for i in range(_STRETCHES):
        start = (corpus.num_tokens - length) * i // (_STRETCHES - 1)
        is_delimiter = corpus.tokens(start, start + length) == delimiter
        follows_edge = is_delimiter[1:] if name == "bos_id" else is_delimiter[:-1]
        expected = start + 1 + np.flatnonzero(follows_edge)
        edges = corpus.edges_around(start, start + length)
        if name == BOTH_IDS:  # No document ends after the id that starts it.
            expected = np.setdiff1d(expected, edges + 1)
        if not np.array_equal(edges[1:-1], expected):
            return False
    return True
