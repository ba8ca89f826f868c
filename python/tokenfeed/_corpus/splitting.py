"""`Corpus.split`. Users' held-out sets depend on what it chooses, so that may never change."""

import itertools
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tokenfeed import _core
from tokenfeed._base import ConfigError, check
from tokenfeed._corpus.choosing import (
    extracts_around,
    extracts_in_mask,
    extracts_of,
    one_dimensional,
    refuse_reordered,
)
from tokenfeed._corpus.view import View
from tokenfeed._formats.documents import Numbers
from tokenfeed._formats.kinds import is_missing


def split(view: View, shares: Sequence[float], seed: int | None, groups: Any) -> list[View]:
    amounts = [Fraction(check.amount("each share", share)) for share in shares]
    if not any(amounts):
        raise ConfigError(f"split needs a share above zero, as in split(98, 1, 1): {shares}.")
    seed = check.optional_integer("seed", seed, 0, 2**64 - 1)
    if len(shares) == 1 and (seed is not None or groups is not None):
        raise ConfigError(
            f"split needs a share for each part, as in split(90, 10), not only {shares[0]}."
        )
    if groups is None and (files := view.metadata.scattering):
        raise ConfigError(
            f"{files.path}: this dataset was written from a selection that repeats documents, or "
            "parts those of one record, so a split could put them on both sides. Split before you "
            "write it; or pass groups, such as the column of ids."
        )
    reached = [each / sum(amounts) for each in itertools.accumulate(amounts, initial=Fraction(0))]

    def checked(cuts: list[int], whole: str) -> list[tuple[int, int]]:
        parts = list(itertools.pairwise(cuts))
        for i, (start, stop) in enumerate(parts):
            if amounts[i] and start == stop:
                raise ConfigError(
                    f"share {i} of split{shares} comes out empty: {whole} can't be cut that "
                    "finely. Make it larger, or zero."
                )
        return parts

    if seed is None and groups is None:
        size = view.native.num_tokens
        cuts = [_nearest_edge(view, round(size * share)) for share in reached]
        parts = checked(cuts, f"{size:,} tokens in whole documents")
        return _kept_apart([view.of(view.native.slice(*part)) for part in parts], view)
    view.require_documents("a split with seed or groups")
    units = _units_of(view, groups)
    count = len(view.documents) if units is None else int(units.max(initial=-1)) + 1
    whole = f"{count:,} {'record' if groups is None else 'group'}(s)"
    parts = checked([round(count * share) for share in reached], whole)
    return [view.select(extracts) for extracts in _extracts_of_parts(parts, seed, units)]


def _kept_apart(parts: list[View], whole: View) -> list[View]:
    """Returns consecutive parts of `whole`, unless two have the same record."""
    if not whole.native.is_in_order:
        records = np.concatenate([np.unique(whole.metadata.records(p.places())) for p in parts])
        if len(np.unique(records)) < len(records):
            raise ConfigError(
                "consecutive parts of this selection would share a record, as it repeats or "
                "reorders documents. Pass a seed, which keeps each record in one part; or split "
                "first, and then select."
            )
    return parts


def _nearest_edge(view: View, position: int) -> int:
    """The nearest place that is neither within a document nor within a record."""
    native = view.native
    if position in (0, native.num_tokens) or not native.has_documents:
        return position
    view.require_documents("split")

    def is_in_a_record(edge: int) -> bool:
        if not view.metadata.has_joins or edge in (0, native.num_tokens):
            return False
        before, after = view.metadata.records(native.in_files([edge - 1, edge]))
        return bool(before == after)

    start, stop = native.document_at(position)
    while is_in_a_record(start):
        start = native.document_at(start - 1)[0]
    while is_in_a_record(stop):
        stop = native.document_at(stop)[1]
    return start if position - start <= stop - position else stop


def _units_of(view: View, groups: Any) -> Numbers | None:
    """For each document, the number of its unit: a group, or else a record with all its copies.

    None if each document is a unit of its own, as then no array need be as long as the corpus.
    """
    is_plain = not (view.may_repeat or view.metadata.has_joins)
    records = None if is_plain else _numbered(view.metadata.records(view.places()))
    if groups is None:
        return records
    units = _numbered(_checked_labels(groups, len(view.documents)))
    if records is not None:
        firsts = np.unique(records, return_index=True)[1][records]
        if len(odd := np.flatnonzero(units != units[firsts])):
            raise ConfigError(
                f"groups has different labels for the documents {firsts[odd[0]]:,} and {odd[0]:,}, "
                "which come from one record, and must stay together. Give them one label."
            )
    return units


def _checked_labels(groups: Any, count: int) -> "np.ndarray[Any, Any]":
    if isinstance(groups, str):
        raise ConfigError(f"groups takes the labels themselves. Pass corpus.column({groups!r}).")
    refuse_reordered("groups", groups)
    if isinstance(groups, list | tuple):
        # NumPy would make strings of None and NaN, and torch's numbers hash by identity.
        groups = np.fromiter((g.tolist() if hasattr(g, "tolist") else g for g in groups), object)
    labels = one_dimensional("groups", groups, "a label for each document")
    if len(labels) != count:
        raise ConfigError(
            f"groups has {len(labels):,} labels, but the corpus has {count:,} documents. Give "
            "one for each, as column() does."
        )
    if labels.dtype == object:
        are_missing = [not isinstance(each, Hashable) or is_missing(each) for each in labels]
    else:
        are_missing = labels != labels
    if len(missing := np.flatnonzero(are_missing)):
        raise ConfigError(
            f"groups has {labels[missing[0]]!r} for document {missing[0]:,}, which is no label. "
            "Give each a string or a number, or first select those that have one."
        )
    return labels


def _numbered(labels: "np.ndarray[Any, Any]") -> Numbers:
    """Numbers the labels as they first come, so that their spelling has no effect."""
    if labels.dtype == object:
        seen: dict[Any, int] = {}
        return np.fromiter((seen.setdefault(each, len(seen)) for each in labels), np.int64)
    _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[inverse]


def _extracts_of_parts(
    parts: list[tuple[int, int]], seed: int | None, units: Numbers | None
) -> list[Numbers]:
    """Each part is a range in the list of all units, which a seed shuffles.

    The largest part is not drawn, but gets what is left. So a small part of a huge corpus is cheap.
    """
    count, largest = parts[-1][1], int(np.argmax(np.diff(parts)))
    drawn = [
        np.arange(start, stop) if seed is None else np.sort(_core.draw(count, seed, start, stop))
        for start, stop in (part if i != largest else (0, 0) for i, part in enumerate(parts))
    ]
    if units is None:
        extracts = list(map(extracts_of, drawn))
        extracts[largest] = extracts_around(np.sort(np.concatenate(drawn)), count)
        return extracts
    owners = np.full(count, largest)
    for i, chosen in enumerate(drawn):
        owners[chosen] = i
    return [extracts_in_mask(owners[units] == i) for i in range(len(parts))]
