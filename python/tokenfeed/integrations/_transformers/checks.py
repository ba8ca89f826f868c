"""What Trainer would do wrongly with a Loader: the errors and the warnings."""

import logging
from types import ModuleType
from typing import Any, NamedTuple

from tokenfeed._base import ConfigError, warn
from tokenfeed._batches import TRANSFORMERS
from tokenfeed._batches.fields import IGNORE, Contents, is_for_transformers
from tokenfeed._loader import Loader, contents_of
from tokenfeed._order.position import position_of
from tokenfeed._torch.dataloader import check_context_parallelism
from tokenfeed.integrations._transformers import isolation, sample

_OPTIONAL_KEYS = ("attention_mask", "seq_idx")  # Other fields that transformers' models take.


def check_subclass(
    kind: type, mixin: type, trainer: type, library: ModuleType, oldest: tuple[int, int]
) -> None:
    """Of a class that has `mixin` as a base. `trainer` is the class of `library` that it serves."""
    order = kind.__mro__
    if trainer not in order:
        return
    if order.index(trainer) < order.index(mixin):
        raise ConfigError(
            f"{kind.__name__} lists {trainer.__name__} before {mixin.__name__}, which then has no "
            f"effect. Write class {kind.__name__}({mixin.__name__}, {trainer.__name__})."
        )
    if tuple(map(int, library.__version__.split(".")[:2])) < oldest:
        raise ConfigError(
            f"{mixin.__name__} needs {library.__name__} {oldest[0]}.{oldest[1]} or later, not "
            f"{library.__version__}. Upgrade {library.__name__}."
        )


def check_arguments(args: Any, loader: Loader) -> None:
    """Of the TrainingArguments, for the loader that is trained on."""
    if args.auto_find_batch_size:
        raise ConfigError("auto_find_batch_size can't change a Loader's. Set its batch_size.")
    if getattr(args, "include_tokens_per_second", False):  # Only transformers 4 has it.
        raise ConfigError(
            "include_tokens_per_second makes Trainer use up batches to count their tokens. Set "
            "include_num_input_tokens_seen instead."
        )
    position = position_of(loader)
    if args.gradient_accumulation_steps % (position.stream.balance or 1):
        raise ConfigError(
            f"the Loader has balance={position.stream.balance}, but an update has "
            f"gradient_accumulation_steps={args.gradient_accumulation_steps}, so some updates "
            "would get only long documents. Give both the same value."
        )
    is_one_pass = position.has_end and args.num_train_epochs == 1
    if position.is_endless and args.max_steps <= 0 and not is_one_pass:
        raise ConfigError(
            "an endless Loader has no epochs to count. Set max_steps; or give the Loader "
            "num_batches, and set num_train_epochs=1."
        )


def check_start(loader: Loader) -> None:
    if update := position_of(loader).update_under_way():
        raise ConfigError(
            f"the Loader is at step {loader.step:,}, within one of balance's updates, so all of "
            f"Trainer's updates would cut across those. Call loader.seek({update.start}) first."
        )


def check_loader(trainer: Any, loader: Loader) -> None:
    if trainer.args.n_gpu > 1:
        raise ConfigError(
            "Trainer would cut each batch up for DataParallel. Start one process for each GPU, "
            "with torchrun, or set CUDA_VISIBLE_DEVICES."
        )
    contents = contents_of(loader)
    if contents.slice.size > 1 or contents.ignore_index != IGNORE:
        raise ConfigError(
            f"Trainer needs whole rows, with {IGNORE} for no loss. Leave the Loader's "
            f"{'context_parallel' if contents.slice.size > 1 else 'ignore_index'} out."
        )
    check_context_parallelism(contents)
    if (ranks := _data_parallel_ranks(trainer)) != loader.world_size:
        raise ConfigError(
            f"the Loader has world_size={loader.world_size}, but Trainer has {ranks} "
            "data-parallel ranks. Leave its ranks out, or pass their process_group."
        )
    _warn_of_weights(loader)


def check_fields(kind: Any, contents: Contents, *, needs_labels: bool) -> None:
    """For a trainer of class `kind` that passes a batch to the model as it is."""
    if not str(kind.compute_loss.__module__).startswith(("transformers.", "trl.")):
        return  # The user's own compute_loss may want any fields.
    owner = kind.compute_loss.__qualname__.partition(".")[0]
    keys = {key for side in contents.sides for key in side}
    if owner not in ("Trainer", "SFTTrainer"):
        raise ConfigError(
            f"TrainerMixin serves Trainer and SFTTrainer, not {owner}. For DPOTrainer, use "
            "tokenfeed.integrations.trl.DPOMixin; for others, override compute_loss."
        )
    if contents.has_pairs:
        raise ConfigError(
            f"the Loader holds preference pairs, for which {owner} has no loss. Use DPOTrainer "
            "with tokenfeed.integrations.trl.DPOMixin, or override compute_loss."
        )
    needed = {"input_ids", "labels"} if needs_labels else {"input_ids"}
    if contents.is_packed:
        needed |= TRANSFORMERS.keys()
    elif owner == "SFTTrainer" and "position_ids" not in keys:
        needed.add("attention_mask")  # It counts tokens by one of the two.
    if not needed <= keys <= {*TRANSFORMERS, *_OPTIONAL_KEYS}:
        raise ConfigError(
            f"the Loader's fields are {', '.join(sorted(keys))}, but Trainer passes them to "
            "the model as they are. Use fields='transformers'; or, with packing='single', "
            "('input_ids', 'labels', 'attention_mask'); or override compute_loss."
        )


def check_pairs(contents: Contents, args: Any) -> None:
    """For DPOMixin. `args` is the DPOConfig."""
    keys = contents.sides[0].keys()
    if not contents.has_pairs:
        raise ConfigError(
            "DPOMixin needs preference pairs, but the Loader's corpus holds documents. Prepare "
            "records that have 'chosen' and 'rejected'."
        )
    if not keys >= (
        set(TRANSFORMERS) if contents.is_packed else {"chosen_input_ids", "chosen_labels"}
    ):
        raise ConfigError(
            f"the Loader's fields are {', '.join(sorted(keys))}, but DPOMixin needs the model's "
            "inputs and labels. Use fields='transformers'."
        )
    if not args.precompute_ref_log_probs:
        return
    if keys.isdisjoint({"reference_logps", "reference_chosen_logps"}):
        raise ConfigError(
            "precompute_ref_log_probs=True uses the log-probabilities that are stored with a "
            "Loader's pairs, and this corpus has none. Leave it out, or prepare records that have "
            "'ref_chosen_logps' and 'ref_rejected_logps'."
        )
    if args.ld_alpha is not None:
        raise ConfigError(
            "ld_alpha weighs the reference model's tokens, but only their sums are stored. Leave "
            "precompute_ref_log_probs out."
        )


def _warn_of_weights(loader: Loader) -> None:
    """`labels` can only say whether a token has loss, not how much."""
    if "loss_weights" in contents_of(loader).sides[0].values():
        return
    for _, corpus, weight in position_of(loader).stream.sources:
        # A shard gets a file of weights only if a mask of zeros and ones can't hold them.
        weighted = {files.path for files in corpus._files if files.weights}
        if weight and weighted and (paths := weighted & {str(s.path) for s in corpus.shards}):
            warn(
                f"{min(paths)}: it has loss weights other than 0 and 1, but Trainer counts each "
                "of them as 1. To apply them, add 'loss_weights' to the Loader's fields, and "
                "override compute_loss."
            )
            return


class Trial(NamedTuple):
    """The kind of batch on which to try a model."""

    layout: sample.Layout
    fields: tuple[str, ...]
    first_position: int


def trial_for(loader: Loader) -> Trial | None:
    """Rows like the loader's, or None unless it is up to the model to find their segments."""
    contents = contents_of(loader)
    keys = contents.sides[0]
    # With segment_ids, the user's compute_loss makes its own attention mask.
    if not is_for_transformers(keys) or "segment_ids" in keys:
        return None
    is_concat = position_of(loader).stream.order.packing == "concat"
    layout = sample.PACKED if contents.is_packed else sample.FULL if is_concat else sample.PADDED
    fields = ("transformers", *(key for key in _OPTIONAL_KEYS if key in keys))
    # Some kernels take packed documents only in a batch of one row.
    return Trial(layout[: loader.batch_size], fields, contents.first_position)


def warn_of_model(trainer: Any, trial: Trial) -> None:
    """Does what `check_isolation` does, if that can do no harm, but only warns."""
    log = logging.getLogger("tokenfeed").info
    if _needs_other_processes(trainer):
        log("tokenfeed: check_isolation was not run, as this process can't run the model alone.")
        return
    try:
        fault = isolation.fault_of(
            trainer.model, trial.layout, fields=trial.fields, first_position=trial.first_position
        )
    except Exception as error:
        # A model that can't take the made-up batch may still train well on the real ones.
        log("tokenfeed: check_isolation could not run the model: %s", error)
        return
    if fault:
        warn(fault)


def _parallelism(trainer: Any) -> Any:
    return getattr(trainer.accelerator, "parallelism_config", None)


def _data_parallel_ranks(trainer: Any) -> int:
    rows = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
    ranks: int = trainer.get_total_train_batch_size(trainer.args) // rows
    # transformers 4 forgets that the ranks of context parallelism share a batch.
    if (config := _parallelism(trainer)) and not hasattr(trainer, "get_cp_size"):
        ranks //= config.cp_size
    return ranks


def _needs_other_processes(trainer: Any) -> bool:
    config = _parallelism(trainer)
    return bool(
        trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or trainer.get_tp_size() > 1
        or (config and config.non_data_parallel_size > 1)
        or trainer.args.device.type == "xla"
    )
