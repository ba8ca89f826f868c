"""What a batch holds: its keys, and all that the core needs to fill them."""

from dataclasses import dataclass, replace

from tokenfeed import _core
from tokenfeed._base import check
from tokenfeed._settings import Settings
from tokenfeed._settings.fields import NUM_ITEMS, PACKED_PAIRS, is_for_transformers
from tokenfeed._settings.masked_lm import MaskedLM


@dataclass(frozen=True)
class Contents:
    """The settings, with what follows from them and the data. A drop-in gives its own sides."""

    settings: Settings
    # For each side, its keys and the field that each holds. A plain batch has one side. A batch of
    # pairs that are not packed has two, chosen and rejected, each with its own set of fields.
    sides: tuple[dict[str, str], ...]
    pad_ids: tuple[int, ...]  # One for each side.
    transform: _core.MaskedLM | None = None
    end_of_document: _core.EndOfDocument | None = None
    compact: str | None = None  # With cuda_expand, the type in which tokens are sent to the GPU.
    documents: tuple[_core.Ends, ...] = ()  # For document_numbers: those of each source.

    @staticmethod
    def of(settings: Settings) -> "Contents":
        if settings.isolate or settings.packing != "concat":
            is_concat = settings.packing == "concat"
            purpose = "isolate=True" if is_concat else f"packing={settings.packing!r}"
            for source in settings.sources:
                source.corpus._view.require_documents(purpose)
        sides = _sides_of(settings)
        pad_ids = (settings.pad_id,) * len(sides)
        compact, documents = _compact_dtype(settings), _documents_of(settings)
        contents = Contents(settings, sides, pad_ids, compact=compact, documents=documents)
        return contents.masked_by(settings.transform) if settings.transform else contents

    def masked_by(self, transform: MaskedLM) -> "Contents":
        settings = self.settings
        names = [source.name for source in settings.sources]
        return replace(self, transform=transform._bind(settings.seed, names, settings.has_wide_ids))

    @property
    def segmentation(self) -> str:
        """See csrc/fill/spec.h."""
        if not self.settings.isolate:
            return "row"
        return "documents" if self.settings.packing == "concat" else "pieces"

    @property
    def has_pairs(self) -> bool:
        return len(self.sides) > 1 or "pair_ids" in self.sides[0]

    @property
    def has_losses_by_id(self) -> bool:
        """Whether a row's ids, and not only its documents' lengths, decide which have loss."""
        settings = self.settings
        has_labels = settings.has_field("labels", "num_labels", NUM_ITEMS)
        is_by_bos = bool(settings.bos_targets) and has_labels
        return self.transform is not None or settings.overflow == "crop" or is_by_bos

    def max_segments(self, batch_size: int) -> int | None:
        """In a batch that has grown, each row has as much room for segments as it had."""
        most, first_size = self.settings.max_segments, self.settings.batch_size
        if most is None or batch_size <= first_size:
            return most
        return min(-(-most * batch_size // first_size), check.MAX_BATCH_TOKENS)


def _sides_of(settings: Settings) -> tuple[dict[str, str], ...]:
    """Unless pairs are packed, each of their keys is a chosen_* and a rejected_*."""
    keys, has_logps = settings.keys, settings.source_with("has_logps") is not None
    if not settings.source_with("has_pairs"):
        is_counted = is_for_transformers(keys) and not (settings.transform or "num_labels" in keys)
        return (keys | {NUM_ITEMS: NUM_ITEMS} if is_counted else keys,)
    if settings.is_packed:
        return (keys | {name: name for name in PACKED_PAIRS[: 2 + has_logps]},)
    return tuple(
        {f"{side}_{key}": field for key, field in keys.items()}
        | ({f"reference_{side}_logps": "side_logps"} if has_logps else {})
        for side in ("chosen", "rejected")
    )


def _documents_of(settings: Settings) -> tuple[_core.Ends, ...]:
    sources = settings.sources if settings.has_field("document_numbers") else ()
    for source in sources:
        source.corpus._view.require_documents("the field 'document_numbers'")
    return tuple(source.corpus._view.searchable_ends for source in sources)


def _compact_dtype(settings: Settings) -> str | None:
    """None unless cuda_expand's kernel can write these batches. The host then writes the same."""
    if not settings.cuda_expand:
        return None
    dtype, *others = {s.corpus._native.dtype for s in settings.sources if s.corpus.num_tokens}
    obstacles = (
        others or dtype.endswith("64"),
        settings.transform,
        settings.pad_segments_to > 1,
        settings.overflow == "crop",
        settings.bos_targets,
        settings.slice.size > 1,
        settings.trim,
        settings.has_field("document_numbers"),
        *map(settings.source_with, ("has_weights", "has_exclusions", "has_pairs")),
    )
    return None if any(obstacles) else dtype
