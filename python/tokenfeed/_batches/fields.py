"""Which fields a batch has, and how they are filled."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tokenfeed import _core
from tokenfeed._base import ConfigError, check
from tokenfeed._batches import pairs, predict_bos
from tokenfeed._batches.masked_lm import MaskedLM
from tokenfeed._order.stream import Stream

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
_CHOICES = {name: {name: name} for name in _core.FIELDS if name != "side_logps"}
_CHOICES["transformers"] = TRANSFORMERS
_NEXT_TOKEN_FIELDS = ("targets", "loss_weights", "num_targets", NUM_ITEMS)
_GLOBAL_COUNTS = {"num_targets", "num_labels"}
_LABELS = {"labels", "num_labels"}
# The arguments that are refused without any of these fields, as they would have no effect.
ACTED_ON = {
    "dtype": ("input_ids", "position_ids"),
    "first_position": ("position_ids",),
    "ignore_index": ("targets", "labels"),
    "max_segments": ("cu_seqlens", "cu_seqlens_unpadded", "max_seqlen"),
    "predict_bos": predict_bos.FIELDS,
    "transform": ("input_ids", "labels", "num_labels"),
}
IGNORE = -100  # The value for "no loss" that PyTorch and transformers expect.


class Slice(NamedTuple):
    """Which slots of each row this rank gets; see csrc/fill/slice.h. By default, all of them."""

    rank: int = 0
    size: int = 1
    layout: str = "contiguous"


_WHOLE = Slice()


def is_for_transformers(keys: Mapping[str, str]) -> bool:
    """Whether the batch's keys come from fields="transformers"."""
    return keys.keys() >= TRANSFORMERS.keys()


def keys_for(fields: str | Iterable[str]) -> dict[str, str]:
    """The keys that `fields` names, each with the field that it holds."""
    is_list = isinstance(fields, Iterable) and not isinstance(fields, str)
    keys: dict[str, str] = {}
    for name in fields if is_list else [fields]:
        keys |= _CHOICES[check.choice("each of fields", name, _CHOICES)]
    return keys


def _resolve(
    fields: str | Iterable[str], *, packed: bool, masked: bool, paired: bool
) -> dict[str, str]:
    """The batch's keys, each with the field that it holds.

    `packed` says that a row may hold several isolated documents, and `masked` that MaskedLM is on.
    """
    keys = keys_for(fields)
    if not keys:
        raise ConfigError("fields is empty. Name at least one, such as 'input_ids'.")
    if packed and is_for_transformers(keys) and "attention_mask" in keys:
        raise ConfigError(
            "fields has both 'transformers' and 'attention_mask', but given a mask, transformers "
            "lets packed documents see each other. Leave the mask out, or use packing='single'."
        )
    if masked and (refused := [name for name in _NEXT_TOKEN_FIELDS if name in keys]):
        raise ConfigError(
            f"fields has {refused[0]!r}, but with MaskedLM there is no next token to predict. "
            "Use fields=('input_ids', 'labels')."
        )
    if is_for_transformers(keys) and not (masked or paired or "num_labels" in keys):
        keys[NUM_ITEMS] = NUM_ITEMS
    return keys


def _check_segments(stream: Stream, keys: dict[str, str], *, isolate: bool, masked: bool) -> None:
    is_padded = stream.order.pad_segments_to > 1
    if not isolate and (is_padded or stream.balance):
        raise ConfigError(
            f"{'pad_segments_to' if is_padded else 'balance'} goes by the documents in each row, "
            "which are not isolated. Pass isolate=True, or leave it out."
        )
    if is_padded and masked and is_for_transformers(keys) and "attention_mask" not in keys:
        raise ConfigError(
            "with MaskedLM and fields='transformers', a document would see the padding that "
            "pad_segments_to puts after it. Leave pad_segments_to out."
        )


def _checked_ignore_index(ignore_index: Any, keys: dict[str, str]) -> int:
    number = check.integer("ignore_index", ignore_index, -(2**63), -1)
    if number != IGNORE and is_for_transformers(keys):
        raise ConfigError(
            f"ignore_index is {number}, but with fields='transformers' it must be {IGNORE}, the "
            "only value that those models ignore. Leave it out."
        )
    return number


@dataclass(frozen=True)
class Contents:
    """All that decides a batch's contents, apart from its rows and their number."""

    # For each side, its keys and the field that each holds. A plain batch has one side. A batch of
    # pairs that are not packed has two, chosen and rejected, each with its own set of fields.
    sides: tuple[dict[str, str], ...]
    seq_len: int
    wide_ids: bool  # Whether input_ids and position_ids are int64 rather than int32.
    pad_ids: tuple[int, ...]  # One for each side.
    segmentation: str = "row"  # Or "pieces" or "documents"; see csrc/fill/spec.h.
    max_segments: int | None = None
    transform: _core.MaskedLM | None = None
    is_packed: bool = False  # Whether a row may hold several isolated documents.
    end_of_document: _core.EndOfDocument | None = None
    compact: str | None = None  # With cuda_expand, the type in which tokens are sent to the GPU.
    first_position: int = 0
    ignore_index: int = IGNORE
    pad_segments_to: int = 1
    slice: Slice = _WHOLE
    predict_bos: tuple[bool, ...] = ()  # For each source; or empty, if it is off for all.
    is_cropped: bool = False

    @property
    def has_pairs(self) -> bool:
        return len(self.sides) > 1 or "pair_ids" in self.sides[0]

    @property
    def has_losses_by_id(self) -> bool:
        """Whether a row's ids, and not only its documents' lengths, decide which have loss."""
        is_by_bos = any(self.predict_bos) and not _LABELS.isdisjoint(self.sides[0].values())
        return self.transform is not None or self.is_cropped or is_by_bos

    def sliced(self, part: Slice) -> "Contents":
        """For a rank of context parallelism."""
        parts = part.size * (1 if part.layout == "contiguous" else 2)
        cuts = f"context_parallel with layout={part.layout!r} on {part.size:,} ranks cuts each"
        if part.layout == "zigzag_segments" and self.pad_segments_to % parts:
            raise ConfigError(
                f"{cuts} segment into {parts:,} equal parts, so pad_segments_to must be a multiple "
                f"of {parts:,}, not {self.pad_segments_to:,}. That takes packing='best_fit', "
                "'greedy' or 'single'."
            )
        if self.seq_len % parts:
            raise ConfigError(
                f"{cuts} row into {parts:,} equal parts, so seq_len must be a multiple of "
                f"{parts:,}, not {self.seq_len:,}."
            )
        if "labels" in self.sides[0].values() and self.transform is None:
            raise ConfigError(
                "fields has 'labels', which a model would shift within this rank's slice of "
                "context_parallel, and so predict the wrong tokens. Use 'targets', which are "
                "shifted already."
            )
        return replace(self, slice=part)

    def grown(self, first_size: int, batch_size: int) -> "Contents":
        """With room for as many segments in a row as a batch of `first_size` rows has."""
        if self.max_segments is None or batch_size <= first_size:
            return self
        segments = -(-self.max_segments * batch_size // first_size)
        return replace(self, max_segments=min(segments, check.MAX_BATCH_TOKENS))

    def check_batch_size(self, batch_size: int) -> int:
        batch_size = check.integer("batch_size", batch_size, 1, check.MAX_COUNT)
        if batch_size * self.seq_len > check.MAX_BATCH_TOKENS:
            raise ConfigError(
                f"batch_size={batch_size} rows of seq_len={self.seq_len} are more than the limit "
                f"of {check.MAX_BATCH_TOKENS:,} tokens. batch_size counts rows on one rank."
            )
        if self.max_segments is not None and self.max_segments < batch_size:
            raise ConfigError(
                f"max_segments is {self.max_segments}, but it counts the whole batch, and each of "
                f"its {batch_size} rows has at least one segment. Raise max_segments."
            )
        return batch_size

    def counts_from_ids(self, stores_boundaries: bool, packing: str) -> bool:
        """Whether a count over the global batch needs the ids of the other ranks' rows."""
        is_scanned = not stores_boundaries and (
            self.segmentation == "documents" or packing == "dense"
        )
        has_count = not _GLOBAL_COUNTS.isdisjoint(self.sides[0].values())
        return has_count and (is_scanned or self.has_losses_by_id)

    def check_global_batch(self, rows: int) -> None:
        counts = {*_GLOBAL_COUNTS, "num_pairs"} & set(self.sides[0].values())
        if counts and rows > check.MAX_COUNTED_ROWS:
            raise ConfigError(
                f"{min(counts)} counts the global batch, but batch_size x world_size is "
                f"{rows:,}, over the limit of {check.MAX_COUNTED_ROWS:,}. Leave it out, or "
                "lower batch_size."
            )


def _highest_id(wide_ids: bool) -> int:
    return 2**63 - 1 if wide_ids else 2**31 - 1


def bind_transform(transform: MaskedLM, stream: Stream, wide_ids: bool) -> _core.MaskedLM:
    names = [source.name for source in stream.sources]
    return transform._bind(stream.order.seed, names, _highest_id(wide_ids))


def contents_for(
    stream: Stream,
    fields: str | Iterable[str],
    isolate: bool | None,
    pad_id: int,
    dtype: Any,
    max_segments: int | None,
    transform: MaskedLM | None,
    first_position: int,
    ignore_index: int,
    ends_with_bos: bool | None,
) -> Contents:
    """Makes the Contents from a Loader's arguments, checked against each other and the data."""
    order = stream.order
    concat = order.packing == "concat"
    isolate = not concat if isolate is None else check.flag("isolate", isolate)
    if (dtype_name := check.dtype_name(dtype)) not in ("int64", "int32"):
        raise ConfigError(
            f"dtype must be torch.int64 or torch.int32, not {dtype!r}. It is the batch's type; "
            "the files' type is an argument of Corpus."
        )
    highest_id = _highest_id(wide_ids := dtype_name == "int64")
    if transform is not None and not isinstance(transform, MaskedLM):
        raise ConfigError(f"transform must be a tokenfeed.MaskedLM or None, not {transform!r}.")
    is_packed = isolate and order.packing != "single"
    paired = any(source.corpus._native.has_pairs for source in stream.sources)
    keys = _resolve(fields, packed=is_packed, masked=transform is not None, paired=paired)
    _check_segments(stream, keys, isolate=isolate, masked=transform is not None)
    if isolate or not concat:
        purpose = "isolate=True" if concat else f"packing={order.packing!r}"
        for source in stream.sources:
            source.corpus._require_documents(purpose)
    sides = pairs.sides_of(stream, keys, isolate=isolate, masked=transform is not None)
    contents = Contents(
        sides,
        order.seq_len,
        wide_ids,
        (check.integer("pad_id", pad_id, -highest_id - 1, highest_id),) * len(sides),
        ("documents" if concat else "pieces") if isolate else "row",
        check.optional_integer("max_segments", max_segments, 1, check.MAX_BATCH_TOKENS),
        None if transform is None else bind_transform(transform, stream, wide_ids),
        is_packed,
        first_position=check.integer("first_position", first_position, 0, check.MAX_SEQ_LEN),
        ignore_index=_checked_ignore_index(ignore_index, keys),
        pad_segments_to=order.pad_segments_to,
        predict_bos=predict_bos.for_each_source(
            ends_with_bos, stream, keys, isolate=isolate, masked=transform is not None
        ),
        is_cropped=order.overflow == "crop",
    )
    _refuse_unused(contents, ends_with_bos)
    return contents


def _refuse_unused(contents: Contents, ends_with_bos: bool | None) -> None:
    is_given = {
        "dtype": not contents.wide_ids,
        "first_position": contents.first_position,
        "ignore_index": contents.ignore_index != IGNORE,
        "max_segments": contents.max_segments,
        "predict_bos": ends_with_bos,
        "transform": contents.transform,
    }
    for name, fields in ACTED_ON.items():
        if is_given[name] and set(fields).isdisjoint(contents.sides[0].values()):
            raise ConfigError(
                f"{name} would have no effect, as it acts only on {', '.join(map(repr, fields))}. "
                f"Add such a field to fields, or leave {name} out."
            )
