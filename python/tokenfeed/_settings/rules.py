"""The one table of the arguments that can't go together, and the limits on a batch's size."""

from collections.abc import Callable
from typing import NamedTuple

from tokenfeed._base import ConfigError, check
from tokenfeed._corpus import Source
from tokenfeed._corpus.blend import weights_of
from tokenfeed._settings.fields import IGNORE, LOSSES, NEXT_TOKEN, is_for_transformers
from tokenfeed._settings.settings import BLOCKS, Settings


class Rule(NamedTuple):
    """docs/reference.md lists the rules, and a test holds that list to this table."""

    arguments: str  # Their names, with spaces between. The error starts with their values.
    # Something true if the settings break the rule: the `Source` at fault, if there is one.
    is_broken: Callable[[Settings], object]
    advice: str  # The reason, and the way out.


# The arguments that would have no effect without one of these fields.
ACTED_ON = {
    "dtype": ("input_ids", "position_ids"),
    "first_position": ("position_ids",),
    "ignore_index": ("targets", "labels"),
    "max_segments": ("cu_seqlens", "cu_seqlens_unpadded", "max_seqlen"),
    "predict_bos": LOSSES,
    "transform": ("input_ids", "labels", "num_labels"),
}


def _without_effect(name: str) -> Rule:
    def is_broken(s: Settings) -> bool:
        is_given = getattr(s, name) not in (getattr(Settings, name), False)
        return is_given and not s.has_field(*ACTED_ON[name])

    fields = ", ".join(map(repr, ACTED_ON[name]))
    advice = f"It acts only on {fields}. Add such a field, or leave {name} out."
    return Rule(f"{name} fields", is_broken, advice)


def _pairs(s: Settings) -> Source | None:
    return s.source_with("has_pairs")


def _unlike_the_pairs(s: Settings) -> Source | None:
    trait = "has_logps" if s.source_with("has_logps") else "has_pairs"
    return s.source_with(trait) and s.source_with(trait, False)


def _for_transformers(s: Settings) -> bool:
    return is_for_transformers(s.keys)


def loses_bos(s: Settings) -> bool:
    """Whether the batches would have no place for the BOS that follows a document."""
    are_apart = s.packing == "single" or s.pad_segments_to > 1
    return are_apart and s.has_field("labels") and not s.has_field("targets")


RULES = (
    # The rows
    Rule(
        "shuffle packing",
        lambda s: s.shuffle == BLOCKS and s.has_windows,
        "Blocks need rows that can be counted without a pass over the data. Use packing='dense' "
        "or 'concat', or shuffle=True.",
    ),
    Rule(
        "lanes shuffle",
        lambda s: s.lanes and s.shuffle != BLOCKS,
        "Only shuffle='blocks' has lanes. Pass that, or leave lanes out.",
    ),
    Rule(
        "overflow packing",
        lambda s: s.overflow != "split" and not s.has_windows,
        "'concat' and 'dense' keep every token. Leave overflow out, or use another packing.",
    ),
    Rule(
        "random_offset packing",
        lambda s: s.random_offset and s.packing != "concat",
        "Other packings start their rows at documents. Leave one of the two out.",
    ),
    Rule(
        "drop_last repeat",
        lambda s: s.drop_last and s.repeat,
        "An endless loader has no short batch. Leave drop_last out.",
    ),
    Rule(
        "balance isolate",
        lambda s: s.balance and not s.isolate,
        "It goes by the documents in each row. Pass isolate=True, or leave balance out.",
    ),
    # The fields
    Rule(
        "fields packing",
        lambda s: s.is_packed and _for_transformers(s) and s.has_field("attention_mask"),
        "Given an 'attention_mask', transformers lets packed documents see each other. Leave the "
        "mask out, or use packing='single'.",
    ),
    Rule(
        "fields transform",
        lambda s: s.transform and s.has_field(*NEXT_TOKEN),
        "With MaskedLM there is no next token to predict. Use fields=('input_ids', 'labels').",
    ),
    Rule(
        "ignore_index fields",
        lambda s: s.ignore_index != IGNORE and _for_transformers(s),
        f"transformers' models ignore only {IGNORE}. Leave ignore_index out.",
    ),
    Rule(
        "max_segments batch_size",
        lambda s: s.max_segments and s.max_segments < s.batch_size,
        "It counts the whole batch, and each row has at least one segment. Raise max_segments.",
    ),
    Rule(
        "pad_id dtype",
        lambda s: not s.has_wide_ids and not -(2**31) <= s.pad_id < 2**31,
        "That id doesn't fit the type. Leave dtype out.",
    ),
    *map(_without_effect, ACTED_ON),
    # Trimmed batches
    Rule(
        "trim packing",
        lambda s: s.trim and s.packing != "single",
        "Other packings fill their rows. Pass packing='single', or leave trim out.",
    ),
    Rule(
        "trim context_parallel",
        lambda s: s.trim and s.context_parallel,
        "Slices need rows of a fixed width. Leave trim out.",
    ),
    Rule(
        "trim max_segments",
        lambda s: s.trim and s.max_segments,
        "One varies a batch's shape, and the other fixes it. Leave one of them out.",
    ),
    # Padded segments
    Rule(
        "pad_segments_to packing",
        lambda s: s.pad_segments_to > 1 and not s.has_windows,
        "'concat' and 'dense' fill every slot. Use packing='best_fit', 'greedy' or 'single'.",
    ),
    Rule(
        "pad_segments_to seq_len",
        lambda s: s.seq_len % s.pad_segments_to,
        "seq_len must be a multiple of pad_segments_to. Change one of them.",
    ),
    Rule(
        "pad_segments_to isolate",
        lambda s: s.pad_segments_to > 1 and not s.isolate,
        "It goes by the documents in each row. Pass isolate=True, or leave pad_segments_to out.",
    ),
    Rule(
        "pad_segments_to transform fields",
        lambda s: (
            s.pad_segments_to > 1
            and s.transform
            and _for_transformers(s)
            and not s.has_field("attention_mask")
        ),
        "With 'transformers', a document would see the padding after it. Leave pad_segments_to "
        "out.",
    ),
    # Preference pairs
    Rule(
        "data",
        _unlike_the_pairs,
        "Sources can't be blended if only some hold preference pairs, or their "
        "log-probabilities. Give each kind its own loader.",
    ),
    Rule(
        "data packing",
        lambda s: not s.has_windows and _pairs(s),
        "Preference pairs must stay whole. Pass packing='single', 'best_fit' or 'greedy'.",
    ),
    Rule(
        "data transform",
        lambda s: s.transform and _pairs(s),
        "Preference pairs can't be masked. Leave transform out.",
    ),
    Rule(
        "data isolate",
        lambda s: not s.isolate and s.packing != "single" and _pairs(s),
        "Packed preference pairs must not see each other. Leave isolate out.",
    ),
    Rule(
        "data overflow",
        lambda s: s.overflow == "crop" and _pairs(s),
        "Preference pairs can't be cropped. Pass overflow='truncate' or 'drop'.",
    ),
    Rule(
        "fields data",
        lambda s: (
            (s.has_field("pair_ids", "num_pairs") and not (s.is_packed and _pairs(s)))
            or (s.has_field("reference_logps") and not (s.is_packed and s.source_with("has_logps")))
        ),
        "Only packed preference pairs have 'pair_ids' and 'num_pairs', and 'reference_logps' if "
        "those are stored. Leave the field out.",
    ),
    # The BOS as a target
    Rule(
        "predict_bos isolate",
        lambda s: s.predict_bos and not s.isolate,
        "Only isolated documents lack that target. Leave predict_bos out.",
    ),
    Rule(
        "predict_bos transform",
        lambda s: s.predict_bos and s.transform,
        "With MaskedLM there is no next token to predict. Leave predict_bos out.",
    ),
    Rule(
        "predict_bos data",
        lambda s: s.predict_bos and (_pairs(s) or s.source_with("has_weights")),
        "Loss weights and preference pairs store no weight for that target. Leave predict_bos out.",
    ),
    Rule(
        "predict_bos data",
        lambda s: s.predict_bos and s.source_with("first_id", None),
        "It needs the id that the documents start with. Pass that to Corpus as bos_id.",
    ),
    Rule(
        "data fields",
        lambda s: loses_bos(s) and any(on := s.bos_targets) and s.sources[on.index(True)],
        "A model learns to end a document that has no EOS by predicting the next one's BOS. But "
        "'labels' can hold that only in the next slot, which is padding with packing='single' or "
        "pad_segments_to. Train on 'targets'; or pass predict_bos=False, to do without it.",
    ),
    # Ranks and devices
    Rule(
        "rank world_size",
        lambda s: (s.rank is None) != (s.world_size is None),
        "Give both, or neither to take them from torch.distributed.",
    ),
    Rule(
        "context_parallel process_group",
        lambda s: (
            s.context_parallel and s.rank is None and s.context_parallel._meets(s.process_group)
        ),
        "The ranks that share a row must have the same data-parallel rank. Pass the data-parallel "
        "group as process_group, or its rank and world_size.",
    ),
    Rule(
        "context_parallel pad_segments_to",
        lambda s: s.slice.layout == "zigzag_segments" and s.pad_segments_to % s.slice.parts,
        "'zigzag_segments' cuts each segment into two equal parts for each rank. Make "
        "pad_segments_to a multiple of 2 * size, with packing='best_fit', 'greedy' or 'single'.",
    ),
    Rule(
        "context_parallel seq_len",
        lambda s: s.seq_len % s.slice.parts,
        "Each row is cut into equal parts. Make seq_len a multiple of size, or in a zigzag of "
        "2 * size.",
    ),
    Rule(
        "context_parallel fields",
        lambda s: s.context_parallel and s.has_field("labels") and not s.transform,
        "A model would shift 'labels' within this rank's slice, and so predict the wrong tokens. "
        "Use 'targets', which are shifted already.",
    ),
    Rule(
        "cuda_expand device",
        lambda s: s.cuda_expand and not (type(s.device) is int or str(s.device).startswith("cuda")),
        "It needs a CUDA device. Pass device='cuda'.",
    ),
)


def enforce(settings: Settings) -> Settings:
    """Returns the settings, unless they break a rule."""
    for rule in RULES:
        if fault := rule.is_broken(settings):
            first, *others = (_named(name, settings, fault) for name in rule.arguments.split())
            clash = (
                f"can't go with {' and '.join(others)}"
                if others
                else "can't go with the other sources"
            )
            raise ConfigError(f"{first} {clash}. {rule.advice}")
    check_size(settings, settings.batch_size)
    return settings


def _named(name: str, settings: Settings, fault: object) -> str:
    if name == "data" and isinstance(fault, Source):
        return f"source {fault.name!r} ({fault.corpus._paths[0]})"
    if name == "repeat" and weights_of(settings.data):
        return "a blend with weights"
    value = repr(getattr(settings, name))
    return f"this {name}" if value.startswith("<") else f"{name}={value}"


def check_size(settings: Settings, batch_size: int, world_size: int = 0) -> None:
    """These limits depend on sizes that can change. `world_size` is 0 until it is known."""
    if batch_size * settings.seq_len > check.MAX_BATCH_TOKENS:
        raise ConfigError(
            f"batch_size={batch_size} rows of seq_len={settings.seq_len} are more than the limit "
            f"of {check.MAX_BATCH_TOKENS:,} tokens. batch_size counts rows on one rank."
        )
    rows = batch_size * world_size * (settings.balance or 1)
    if rows <= check.MAX_COUNTED_ROWS:
        return
    # With each of these, a rank goes through the rows of all ranks.
    causes = {
        "balance": settings.balance,
        "trim": settings.trim,
        "shuffle='blocks'": settings.shuffle == BLOCKS,
        "num_targets or num_labels": settings.has_field("num_targets", "num_labels"),
        "num_pairs": settings.is_packed and _pairs(settings),
    }
    for cause in filter(causes.get, causes):
        product = "balance x " * bool(settings.balance) + "batch_size x world_size"
        raise ConfigError(
            f"{product} is {rows:,}, over the limit of {check.MAX_COUNTED_ROWS:,} rows for "
            f"{cause}. Lower one of them."
        )
