"""All of a Loader's arguments. rules.py says which of them can't go together."""

import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, MISSING, dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from tokenfeed import _core
from tokenfeed._base import ConfigError, check
from tokenfeed._corpus import Blend, Corpus, Source, sources_of
from tokenfeed._corpus.blend import weights_of
from tokenfeed._settings import fields as field_names
from tokenfeed._settings.context_parallel import ContextParallel, Slice
from tokenfeed._settings.masked_lm import MaskedLM

BLOCKS = "blocks"
NO_DATA: Any = ()  # For the drop-ins, which plan their own rows.
SAVED = "saved"  # Marks an argument that a state holds, and resumes only with the same value of.
Device: TypeAlias = Any  # Whatever torch.device takes, or None.

_Check: TypeAlias = Callable[[str, Any], Any]  # From an argument's name and value to what is kept.
_DEFAULT_LANES = 1024


def _whole(low: int, high: int = check.MAX_COUNT) -> _Check:
    return lambda name, value: check.integer(name, value, low, high)


def _one_of(options: Collection[str]) -> _Check:
    return lambda name, value: check.choice(name, value, options)


def _instance(kind: type) -> _Check:
    def checked(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise ConfigError(f"{name} must be a tokenfeed.{kind.__name__} or None, not {value!r}.")
        return value

    return checked


def _shuffle(name: str, value: Any) -> bool | str:
    if isinstance(value, str) and value != BLOCKS:
        raise ConfigError(f"{name} must be True or False, or 'blocks', not {value!r}.")
    return value if isinstance(value, str) else check.flag(name, value)


def _dtype(name: str, value: Any) -> str:
    if (found := check.dtype_name(value)) not in ("int64", "int32"):
        raise ConfigError(
            f"{name} must be torch.int64 or torch.int32, not {value!r}. It is the batch's type; "
            "the files' type is an argument of Corpus."
        )
    return found


@dataclass(frozen=True)
class Settings:
    """Batches of rows from a corpus or a blend, the same on any number of ranks.

    Args:
        data: A `Corpus` or a `Blend`.
        seq_len: Slots in a row.
        batch_size: Rows in a batch, on this rank.
        packing: "concat", "dense", "greedy", "best_fit" or "single".
        overflow: For documents longer than a row: "split", "truncate", "crop", "drop" or "error".
            By default they are split; but cutting a record that has loss weights is an error, and
            so is cutting any document under "single".
        isolate: Whether each document in a row is a segment. On by default, except for "concat".
        pad_id: The id in the slots that hold no token.
        shuffle: Whether each epoch has its own order, which `seed` decides. "blocks" shuffles for
            large runs, in which each rank reads only a few long stretches of the data at a time.
        lanes: With "blocks", from how many places the data is read at once; by default 1,024.
        drop_last: Drop an epoch's incomplete global batch instead of topping it up with filler.
        repeat: Run the epochs together without end, as a blend with weights always does.
        num_batches: The step at which a loop stops.
        fields: The batch's keys; "transformers" stands for the set which that library needs.
        dtype: torch.int64 or torch.int32, for `input_ids` and `position_ids`.
        max_segments: Gives `cu_seqlens` a fixed size, for this many segments in a batch.
        transform: A `MaskedLM`.
        first_position: What each segment's `position_ids` start from: 2 for RoBERTa and ESM-1.
        ignore_index: The negative number that stands for "no loss" in `targets` and `labels`.
        pad_segments_to: Pads each document to a multiple of this many slots.
        context_parallel: A `ContextParallel`, to get only this rank's slice of each row.
        balance: The steps in one optimiser update. Its rows are dealt so that the ranks' attention
            takes about equally long at each step.
        predict_bos: Whether an isolated document's last token has `bos_id` as its target. On by
            default for documents that have a `bos_id` and no `eos_id`.
        random_offset: For "concat": each epoch cuts its rows at other places.
        trim: For "single": a batch is only as wide as the global batch's longest row, rounded up
            to a multiple of this.
        rank: Give it together with `world_size`. By default both come from `process_group`,
            torch.distributed, or the environment's RANK and WORLD_SIZE.
        device: Where batches are delivered.
        pin_memory: Whether batches are made in pinned memory. On by default for a CUDA device.
        cuda_expand: Send tokens to the GPU in their stored type, and write the fields there.
        num_threads: Threads that fill batches.
        prefetch: How many batches are filled ahead.
    """

    # These lines are Loader's signature. `Annotated` adds the argument's check, and perhaps SAVED.
    # A default of None passes unchecked. The arguments without a check need torch to be checked.
    data: Corpus | Blend
    _: KW_ONLY
    seq_len: Annotated[int, _whole(1, check.MAX_SEQ_LEN), SAVED]
    batch_size: Annotated[int, _whole(1)]
    packing: Annotated[str, _one_of(_core.PACKINGS), SAVED] = "concat"
    overflow: Annotated[str | None, _one_of(_core.OVERFLOWS), SAVED] = None
    isolate: Annotated[bool | None, check.flag] = None
    pad_id: Annotated[int, _whole(-check.MAX_ID - 1, check.MAX_ID)] = 0
    shuffle: Annotated[bool | Literal["blocks"], _shuffle, SAVED] = False
    seed: Annotated[int, _whole(0, 2**64 - 1), SAVED] = 0
    drop_last: Annotated[bool, check.flag] = False
    repeat: Annotated[bool, check.flag, SAVED] = False
    num_batches: Annotated[int | None, _whole(1)] = None
    fields: Annotated[str | Iterable[str], field_names.checked] = ("input_ids", "targets")
    dtype: Annotated[Any, _dtype] = "int64"
    max_segments: Annotated[int | None, _whole(1, check.MAX_BATCH_TOKENS)] = None
    transform: Annotated[MaskedLM | None, _instance(MaskedLM)] = None
    rank: int | None = None
    world_size: int | None = None
    process_group: Any = None
    device: Device = None
    pin_memory: Annotated[bool | None, check.flag] = None
    cuda_expand: Annotated[bool, check.flag] = False
    num_threads: Annotated[int | None, _whole(1, check.MAX_THREADS)] = None
    prefetch: Annotated[int | None, _whole(1, check.MAX_PREFETCH)] = None
    first_position: Annotated[int, _whole(0, check.MAX_SEQ_LEN)] = 0
    lanes: Annotated[int | None, _whole(1, _core.MOST_LANES)] = None
    ignore_index: Annotated[int, _whole(-(2**63), -1)] = field_names.IGNORE
    pad_segments_to: Annotated[int, _whole(1, check.MAX_SEQ_LEN), SAVED] = 1
    context_parallel: Annotated[ContextParallel | None, _instance(ContextParallel)] = None
    balance: Annotated[int | None, _whole(1, check.MAX_COUNTED_ROWS)] = None
    predict_bos: Annotated[bool | None, check.flag] = None
    random_offset: Annotated[bool, check.flag, SAVED] = False
    trim: Annotated[int | None, _whole(1, check.MAX_SEQ_LEN)] = None

    # These follow from the arguments. They are worked out once, as each is read often.
    sources: list[Source] = field(init=False)
    keys: dict[str, str] = field(init=False)  # Those that `fields` names, each with its field.
    bos_targets: list[bool] = field(init=False)  # For each source, or empty if all are false.

    def __post_init__(self) -> None:
        """Checks each argument alone, and fills in the defaults that depend on others."""
        values = vars(self)
        for name, (checked, *_) in _NOTES.items():
            is_optional = getattr(Settings, name, MISSING) is None
            if not (is_optional and values[name] is None):
                values[name] = checked(name, values[name])
        values["overflow"] = self.overflow or "split"
        if self.isolate is None:
            values["isolate"] = self.packing != "concat"
        if self.shuffle and self.packing == "dense":
            values["shuffle"] = BLOCKS
        values["repeat"] |= bool(weights_of(self.data))  # A blend with weights is always endless.
        values["sources"] = [] if self.data is NO_DATA else sources_of(self.data)
        values["keys"] = field_names.keys_for(self.fields)
        values["bos_targets"] = self._bos_targets()

    def arguments(self) -> dict[str, Any]:
        """What makes equal settings."""
        return {name: getattr(self, name) for name in inspect.signature(Settings).parameters}

    def saved(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name, notes in _NOTES.items() if SAVED in notes}

    def source_with(self, trait: str, value: Any = True) -> Source | None:
        """The first source with tokens whose corpus in the core has that value for `trait`."""
        used = (source for source in self.sources if source.corpus.num_tokens)
        return next((each for each in used if getattr(each.corpus._native, trait) == value), None)

    @property
    def has_windows(self) -> bool:
        """Whether rows are packed a window at a time, so that counting them takes a pass."""
        return self.packing not in ("concat", "dense")

    @property
    def num_lanes(self) -> int:
        """0 in order 1, and above 0 in order 2."""
        if self.shuffle == BLOCKS:
            return self.lanes or _DEFAULT_LANES
        return int(self.packing == "dense")

    @property
    def is_packed(self) -> bool:
        """Whether a row may hold several isolated documents."""
        return bool(self.isolate) and self.packing != "single"

    @property
    def has_wide_ids(self) -> bool:
        return bool(self.dtype == "int64")

    @property
    def slice(self) -> Slice:
        return self.context_parallel._slice if self.context_parallel else Slice()

    def has_field(self, *names: str) -> bool:
        return not set(names).isdisjoint(self.keys.values())

    def _bos_targets(self) -> list[bool]:
        """By default, `predict_bos` is on where nothing but the next BOS ends a document."""
        if self.predict_bos is False or not self.isolate or self.transform:
            return []
        chosen = [
            corpus.first_id is not None
            and bool(self.predict_bos or corpus.last_id is None)
            and not (corpus.has_weights or corpus.has_pairs)
            for corpus in (source.corpus._native for source in self.sources)
        ]
        return chosen if any(chosen) and self.has_field(*field_names.LOSSES) else []


_NOTES = {
    name: kind.__metadata__
    for name, kind in Settings.__annotations__.items()
    if hasattr(kind, "__metadata__")
}
