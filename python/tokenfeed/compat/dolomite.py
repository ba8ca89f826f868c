"""A drop-in for dolomite-engine's Megatron loaders, with stand-ins for its argument classes."""

import functools
import itertools
import logging
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias

import torch

from tokenfeed._base import ConfigError, check
from tokenfeed._run import Batch, Contents
from tokenfeed._torch import Delivery, Ranks
from tokenfeed.compat._feeding import settings_for
from tokenfeed.compat._megatron import order
from tokenfeed.compat._megatron.fill_in_the_middle import FillInTheMiddle
from tokenfeed.compat._megatron.loader import Batching, SampleLoader, checked

__all__ = [
    "DatasetArgs",
    "DistributedArgs",
    "RandomArgs",
    "TrainingParameters",
    "get_megatron_gpt_dataloaders",
    "set_logger",
]

_PREFIXES = ("train", "val", "test")
_MARGIN = 1.005

# What one loader reads: each source with the start and stop of its sequences, and the sources'
# weights if they are blended.
_Group: TypeAlias = tuple[list[tuple[order.Source, int, int]], list[float] | None]


class _Arguments(SimpleNamespace):
    """Accepts any keyword. It has the original's defaults for those that this module reads."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {}

    def __init__(self, **values: Any) -> None:
        super().__init__(**(self._DEFAULTS | values))


class RandomArgs(_Arguments):
    _DEFAULTS: ClassVar = {"seed": 42}


class DatasetArgs(_Arguments):
    _DEFAULTS: ClassVar = {"class_args": None}


class TrainingParameters(_Arguments):
    _DEFAULTS: ClassVar = {
        "num_training_steps": None,
        "micro_batch_size": None,
        "gradient_accumulation_steps": 1,
        "eval_interval": None,
        "eval_during_training": True,
    }


class DistributedArgs(_Arguments):
    _DEFAULTS: ClassVar = {"tensor_parallel_size": 1}


def set_logger(level: int = logging.INFO, colored_log: bool = False) -> None:
    """Sends log messages to standard error, without colours."""
    logging.basicConfig(level=level)


def get_megatron_gpt_dataloaders(
    args: Any,
    tokenizer: Any,
    consumed_samples: int,
    *,
    rank: int | None = None,
    world_size: int | None = None,
) -> tuple[SampleLoader | None, list[SampleLoader | None], list[SampleLoader | None]]:
    """The training loader, and lists of validation and of test loaders.

    Args:
        args: Has `datasets`, `training_parameters`, `random_args` and `distributed_args`.
        tokenizer: Used only for fill-in-the-middle.
        consumed_samples: How many training samples all ranks together have already had.
        rank: The data-parallel rank, given with `world_size`; by default from torch.distributed.
    """
    datasets = _attribute(args, "datasets")
    options = getattr(datasets[0], "class_args", None) if len(datasets) == 1 else None
    if not isinstance(options, Mapping):
        raise ConfigError("args.datasets must have one entry, whose class_args name the data.")
    consumed_samples = check.integer("consumed_samples", consumed_samples, 0, check.MAX_COUNT)
    seq_len = check.integer("sequence_length", options.get("sequence_length"), 1, check.MAX_SEQ_LEN)
    seed = options["seed"] if "seed" in options else _attribute(args, "random_args.seed")
    builder = order.Builder(seq_len, seed, options.get("data_cache_path"))
    fim = None
    if fim_rate := check.amount("fim_rate", options.get("fim_rate", 0), 1):
        spm_rate = check.amount("fim_spm_rate", options.get("fim_spm_rate", 0.5), 1)
        fim = FillInTheMiddle(tokenizer, fim_rate, spm_rate, seed)

    is_pinned = torch.cuda.device_count() > 0  # This doesn't start CUDA.
    rows = _parameter(args, "micro_batch_size")
    settings = settings_for(
        seq_len + 1, rows, rank=rank, world_size=world_size, pin_memory=is_pinned
    )
    ranks = Ranks(settings)
    group_size = 1 if rank is not None else _tensor_parallel_size(args, ranks)
    # Only the first rank of each tensor-parallel group loads data.
    loads, likely_size = ranks.guess()[0] % group_size == 0, ranks.guess()[1] // group_size
    contents = Contents(settings, ({"text": "input_ids", "dataset_id": "source_ids"},), (0,))

    def data_parallel() -> tuple[int, int]:
        own, count = ranks.get()
        return own // group_size, count // group_size

    batching = Batching(contents, data_parallel, Delivery(settings))
    sizes = _sizes(args, options, settings.batch_size)

    def for_world(split: int, group: _Group | None, world_size: int) -> Any:
        return group and _samples(builder, split, group, sizes[split] * world_size)

    loaders: list[list[SampleLoader | None]] = [[], [], []]
    for split, groups in enumerate(_groups(builder, options)):
        for number, group in enumerate(groups):
            # Build the order now, so that errors come early. If init_process_group is still to
            # come and changes the world size, it is built again at the first use.
            build = functools.lru_cache(1)(functools.partial(for_world, split, group))
            if (samples := build(likely_size) if loads else None) is None:
                loaders[split].append(None)
                continue
            finish = functools.partial(_finish, samples.is_blend, fim, (split, number))
            first = consumed_samples if split == 0 else 0
            if ranks.is_known:
                checked(samples, first)
            loaders[split].append(SampleLoader(build, batching, first, finish, slowly=bool(fim)))
    return loaders[0][0], loaders[1], loaders[2]


def _finish(
    is_blend: bool, fim: FillInTheMiddle | None, key: tuple[int, ...], batch: Batch, first: int
) -> None:
    sources = batch.pop("dataset_id")
    if is_blend:
        batch["dataset_id"] = sources.to(torch.int16)
    for place, row in enumerate(batch["text"].numpy(), first) if fim else ():
        assert fim
        fim(row, (*key, *divmod(place, 2**32)))


def _attribute(args: Any, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), args)
    except AttributeError:
        raise ConfigError(f"args has no {path}. Give it that, as dolomite's has.") from None


def _parameter(args: Any, name: str, default: int | None = None) -> int:
    value = getattr(_attribute(args, "training_parameters"), name, None)
    if value is None and default is not None:
        return default
    return check.integer(name, value, 1, 2**40)


def _tensor_parallel_size(args: Any, ranks: Ranks) -> int:
    size = getattr(getattr(args, "distributed_args", None), "tensor_parallel_size", 1)
    size = check.integer("tensor_parallel_size", size, 1, check.MAX_WORLD_SIZE)
    # The ranks must be settled now, as they decide who gets a loader at all.
    if size > 1 and (world_size := ranks.get()[1]) % size:
        raise ConfigError(
            f"tensor_parallel_size is {size}, which does not divide the {world_size} rank(s). "
            "Call init_process_group first, or pass the data-parallel rank and world_size."
        )
    return size


def _sizes(args: Any, options: Mapping[str, Any], rows: int) -> tuple[int, int, int]:
    """How many samples a rank needs of each split. `rows` is a rank's batch."""
    steps = _parameter(args, "num_training_steps")
    step = rows * _parameter(args, "gradient_accumulation_steps", 1)
    evaluation = step * check.integer("eval_steps", options.get("eval_steps") or 0, 0, 2**40)
    evaluations = steps // _parameter(args, "eval_interval", steps + 1) + 1
    return steps * step, evaluations * evaluation, evaluation


def _groups(builder: order.Builder, options: Mapping[str, Any]) -> list[list[_Group | None]]:
    """For each split, what each of its loaders reads."""
    per_split = [options.get(f"{prefix}_data_path") for prefix in _PREFIXES]
    if options.get("data_path"):
        if any(per_split):
            raise ConfigError("class_args has both data_path and paths for each split. Keep one.")
        fractions = order.parse_split(options.get("split"))
        sources, weights = _blend(builder, "data_path", options["data_path"])
        edges = [_split_edges(fractions, len(source.lengths)) for source in sources]
        return [
            [
                ([(s, e[i], e[i + 1]) for s, e in zip(sources, edges, strict=True)], weights)
                if fraction
                else None
            ]
            for i, fraction in enumerate(fractions)
        ]
    if per_split[0]:
        blends = [
            _blend(builder, f"{prefix}_data_path", paths) if paths else None
            for prefix, paths in zip(_PREFIXES, per_split, strict=True)
        ]
        return [
            [blend and ([(s, 0, len(s.lengths)) for s in blend[0]], blend[1])] for blend in blends
        ]
    names = [f"{prefix}_weighted_split_paths" for prefix in _PREFIXES]
    if len(options.get(names[0]) or ()) != 1:
        raise ConfigError(
            f"class_args must have data_path, train_data_path, or one group in {names[0]}."
        )
    return [[_named_group(builder, name, g) for g in options.get(name) or ()] for name in names]


def _blend(
    builder: order.Builder, name: str, entries: Any
) -> tuple[list[order.Source], list[float] | None]:
    prefixes, weights = order.parse_blend(name, entries)
    if weights is None and len(prefixes) > 1:
        raise ConfigError(f"{name} has several prefixes. Put a weight before each.")
    return [builder.source(prefix) for prefix in prefixes], weights


def _split_edges(fractions: list[float], count: int) -> list[int]:
    """Where the splits start and end among `count` sequences.

    Each split's size is rounded on its own, and the training split makes up the difference.
    """
    ends = list(itertools.accumulate(round(fraction * count) for fraction in fractions))
    return [0, *(max(end - (ends[-1] - count), 0) for end in ends)]


def _named_group(builder: order.Builder, name: str, group: Any) -> _Group:
    try:
        [entries] = group.values()
        blend = [part for entry in entries for part in (entry["weight"], entry["path"])]
        spans = [tuple(map(float, entry["split"].split(":"))) for entry in entries]
        if not all(0 <= low <= high <= 1 for low, high in spans):
            raise ValueError
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ConfigError(
            f"each group of {name} must be like {{'web': [{{'path': 'prefix', 'weight': 1, "
            f"'split': '0:0.9'}}]}}, not {group!r}."
        ) from None
    sources, weights = _blend(builder, name, blend)
    shares = [
        (source, int(low * len(source.lengths)), int(high * len(source.lengths)))
        for source, (low, high) in zip(sources, spans, strict=True)
    ]
    return shares, weights if len(shares) > 1 else None


def _samples(builder: order.Builder, split: int, group: _Group, size: int) -> order.Samples | None:
    spans, weights = group
    weights = weights and order.normalised(weights)
    wanted = [math.ceil(size * weight * _MARGIN) for weight in weights] if weights else [size]
    shares = [order.Share(*span, count) for span, count in zip(spans, wanted, strict=True)]
    return builder.samples(order.SPLITS[split], shares, weights, sum(wanted))
