"""The default `overflow`: it splits long documents, but not where that would be a mistake."""

from typing import NamedTuple

import numpy as np

from tokenfeed import _core
from tokenfeed._base import ConfigError, logged_when_slow
from tokenfeed._corpus import scan
from tokenfeed._position.stream import Stream, Tally
from tokenfeed._settings import Settings

_WHY_SLOW = "takes one pass over the data, unless overflow is given"
_WHOLE = "packing='best_fit' cuts none that fits in a row"


class _Found(NamedTuple):
    number: int = 0
    longest: int = 0


def refuse_cuts(stream: Stream) -> None:
    """Raises if a record with loss weights would be cut, or any document under "single"."""
    for number, (_, corpus, _) in enumerate(stream.sources):
        native = corpus._native
        has_records = native.has_weights or native.has_pairs or stream.settings.packing == "single"
        if not has_records or not native.num_tokens:
            continue
        with logged_when_slow("making sure that no record is cut", _WHY_SLOW):
            if fault := _fault_of(stream, number):
                raise ConfigError(f"{corpus._paths[0]}: {fault}")


def _fault_of(stream: Stream, number: int) -> str | None:
    corpus, settings = stream.sources[number].corpus._native, stream.settings
    if corpus.has_pairs:
        stream.native.count_rows(number)  # The planner raises at a pair that is too long.
        return None
    if corpus.num_tokens <= settings.seq_len and not settings.random_offset:
        return None
    if not corpus.has_documents:
        return (
            "it has loss weights, but nothing says where its records end, so answers may be cut "
            "from their prompts. Pass overflow='split' to allow that; or give Corpus the eos_id "
            "that ends each record."
        )
    count, longest = _count(corpus, settings, only_cut=True)
    if settings.packing == "dense" and (cuts := Tally(*stream.native.audit(number)).cuts):
        weighted, longest = _count(corpus, settings, only_cut=False)
        if not weighted:
            return None
        return (
            f"packing='dense' would cut records at {cuts + count:,} place(s) or more, and so part "
            f"answers from their prompts. {weighted:,} record(s) have loss weights, and the "
            f"longest has {longest:,} tokens. {_WHOLE}; to allow the cuts, pass overflow='split'."
        )
    if not count:
        return None
    if not settings.has_windows:
        return (
            f"packing={settings.packing!r} would cut {count:,} record(s) that have loss weights, "
            f"and so part answers from their prompts. The longest has {longest:,} tokens. "
            f"{_WHOLE}; to allow the cuts, pass overflow='split'."
        )
    harm = (
        "document(s) would take several rows, so rows and documents would not match"
        if settings.packing == "single"
        else "record(s) that have loss weights would be cut, which parts answers from their prompts"
    )
    return (
        f"at seq_len={settings.seq_len}, {count:,} {harm}. The longest has {longest:,} tokens. "
        "Raise seq_len; or pass overflow='drop', 'truncate', 'crop' or 'split', to say what "
        "becomes of them."
    )


def _count(corpus: _core.Corpus, settings: Settings, *, only_cut: bool) -> _Found:
    """Of the documents that must stay whole. A dataset may have plain text among its chats."""
    found = _Found()
    for edges in scan.document_edges(corpus):
        starts, lengths = edges[:-1], np.diff(edges)
        first_slots = starts % settings.seq_len if settings.packing == "concat" else 0
        if settings.random_offset:  # In some epoch, a document starts in a row's last slot.
            first_slots = settings.seq_len - 1
        counts = first_slots + lengths > settings.seq_len * only_cut
        if counts.any() and settings.packing != "single":
            is_weighted = corpus.weights(int(edges[0]), int(edges[-1])) != 1
            counts &= np.logical_or.reduceat(is_weighted, starts - edges[0])
        longest = int(lengths[counts].max(initial=found.longest))
        found = _Found(found.number + int(counts.sum()), longest)
    return found
