"""What Trainer would do wrongly with a Loader: each is an error."""

import logging
import sys
from typing import Any

from tokenfeed._base import ConfigError
from tokenfeed._loader import Loader
from tokenfeed._run import Contents
from tokenfeed._settings.fields import IGNORE, NUM_ITEMS, TRANSFORMERS, is_for_transformers
from tokenfeed.integrations._accelerate import check_context_parallelism
from tokenfeed.integrations._transformers import isolation, sample, weights
from tokenfeed.integrations._transformers.tokenizer import check_tokenizer

_OPTIONAL_KEYS = ("attention_mask", "seq_idx")  # Other fields that transformers' models take.
_TESTED = "transformers 4.57.1 and 5.27.1, and TRL 1.20"
_OLDEST = {"Trainer": (4, 57), "DPOTrainer": (1, 20)}  # Versions of the class's library.
# The private methods that the mixins override or call, for each class that has them.
_PRIVATE = {
    "Trainer": (
        "_get_num_items_in_batch",
        "_get_output_dir",
        "_load_callback_state",
        "_prepare_inputs",
        "_save_checkpoint",
    ),
    "SFTTrainer": ("_prepare_dataset", "_reject_skip_prepare_without_labels"),
    "DPOTrainer": ("_prepare_dataset", "_precompute_ref_logps"),
}


def check_bases(kind: type, mixin: type, trainer: type) -> None:
    """Of a class that has `mixin` as a base. `trainer` is the stock class that it serves."""
    order = kind.__mro__
    if trainer in order and order.index(trainer) < order.index(mixin):
        raise ConfigError(
            f"{kind.__name__} lists {trainer.__name__} before {mixin.__name__}, which then has no "
            f"effect. Write class {kind.__name__}({mixin.__name__}, {trainer.__name__})."
        )


def check_versions(kind: type) -> None:
    """Of the libraries whose trainers `kind` derives from."""
    for base in filter(_is_stock, kind.__mro__):
        library = base.__module__.partition(".")[0]
        version, oldest = sys.modules[library].__version__, _OLDEST.get(base.__name__, (0, 0))
        if tuple(map(int, version.split(".")[:2])) < oldest:
            raise ConfigError(
                f"tokenfeed's {base.__name__} needs {library} {oldest[0]}.{oldest[1]} or later, "
                f"not {version}. Upgrade {library}."
            )
        for name in _PRIVATE.get(base.__name__, ()):
            if not hasattr(base, name):
                raise ConfigError(
                    f"tokenfeed needs {base.__name__}.{name}, which the installed version "
                    f"doesn't have. Install a version that it was tested with: {_TESTED}."
                )


def _is_stock(thing: Any) -> bool:
    return str(thing.__module__).startswith(("transformers.", "trl."))


def stock_loss_of(kind: type, after: type | None = None) -> str | None:
    """The name of the class whose compute_loss a trainer uses; None if that is the user's.

    With `after`, one of its bases, this is about the method that `super()` gives there.
    """
    bases = kind.__mro__[kind.__mro__.index(after or kind) :]
    owners = (base for base in bases if "compute_loss" in vars(base))
    owner = next(base for base in owners if not base.__module__.startswith("tokenfeed."))
    return owner.__name__ if _is_stock(owner) else None


def check_arguments(args: Any, loader: Loader) -> None:
    """Of the TrainingArguments, for the loader that is trained on."""
    if args.auto_find_batch_size:
        raise ConfigError("auto_find_batch_size can't change a Loader's. Set its batch_size.")
    if getattr(args, "include_tokens_per_second", False):  # Only transformers 4 has it.
        raise ConfigError(
            "include_tokens_per_second makes Trainer use up batches to count their tokens. Set "
            "include_num_input_tokens_seen instead."
        )
    tracker = loader._tracker
    if args.gradient_accumulation_steps % (tracker.settings.balance or 1):
        raise ConfigError(
            f"the Loader has balance={tracker.settings.balance}, but an update has "
            f"gradient_accumulation_steps={args.gradient_accumulation_steps}, so some updates "
            "would get only long documents. Give both the same value."
        )
    is_one_pass = tracker.has_end and args.num_train_epochs == 1
    if tracker.is_endless and args.max_steps <= 0 and not is_one_pass:
        raise ConfigError(
            "an endless Loader has no epochs to count. Set max_steps; or give the Loader "
            "num_batches, and set num_train_epochs=1."
        )


def check_start(loader: Loader, args: Any, is_resumed: bool) -> None:
    end = loader._settings.num_batches
    if loader._tracker.is_endless and end and not is_resumed:
        updates = -(-(end - loader.step) // args.gradient_accumulation_steps)
        if updates < args.max_steps:
            raise ConfigError(
                f"max_steps is {args.max_steps:,}, but the Loader's num_batches={end:,} leaves "
                f"only {updates:,} update(s) from step {loader.step:,}. Leave num_batches out."
            )
    if update := loader._tracker.update_under_way():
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
    settings = loader._settings
    if settings.slice.size > 1 or settings.ignore_index != IGNORE:
        raise ConfigError(
            f"Trainer needs whole rows, with {IGNORE} for no loss. Leave the Loader's "
            f"{'context_parallel' if settings.slice.size > 1 else 'ignore_index'} out."
        )
    check_context_parallelism(settings)
    if getattr(_parallelism(trainer), "sp_size", 1) > 1:
        raise ConfigError(
            "DeepSpeed's Ulysses (sp_size above 1) makes several steps of each batch, so Trainer "
            "would repeat rows and lose its place in the Loader. Leave sp_size out, or use cp_size."
        )
    if (ranks := _data_parallel_ranks(trainer)) != loader.world_size:
        raise ConfigError(
            f"the Loader has world_size={loader.world_size}, but Trainer has {ranks} "
            "data-parallel ranks. Leave its ranks out, or pass their process_group. Without GPUs, "
            "Trainer joins other processes only if its arguments have use_cpu=True."
        )
    weights.check(trainer, loader, has_own_loss=stock_loss_of(type(trainer)) is None)
    check_tokenizer(trainer.processing_class, loader._tracker.stream.data)


def check_fields(kind: Any, contents: Contents, *, needs_labels: bool) -> None:
    """For a trainer of class `kind` that passes a batch to the model as it is."""
    if (owner := stock_loss_of(kind)) is None:
        return  # The user's own compute_loss may want any fields.
    keys = {key for side in contents.sides for key in side} - {NUM_ITEMS, weights.WEIGHTS}
    if owner not in ("Trainer", "SFTTrainer"):
        raise ConfigError(
            f"TrainerMixin serves Trainer and SFTTrainer, not {owner}. For DPOTrainer, use "
            "tokenfeed.integrations.trl.DPOTrainer; for others, override compute_loss."
        )
    if contents.has_pairs:
        raise ConfigError(
            f"the Loader holds preference pairs, for which {owner} has no loss. Use "
            "tokenfeed.integrations.trl.DPOTrainer, or override compute_loss."
        )
    needed = {"input_ids", "labels"} if needs_labels else {"input_ids"}
    if contents.settings.is_packed:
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
            "DPOTrainer needs preference pairs, but the Loader's corpus holds documents. Prepare "
            "records that have 'chosen' and 'rejected'."
        )
    if not keys >= (
        set(TRANSFORMERS) if contents.settings.is_packed else {"chosen_input_ids", "chosen_labels"}
    ):
        raise ConfigError(
            f"the Loader's fields are {', '.join(sorted(keys))}, but DPOTrainer needs the "
            "model's inputs and labels. Use fields='transformers'."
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


def trial_for(loader: Loader) -> sample.Trial | None:
    """Rows like the loader's, or None unless it is up to the model to find their segments."""
    settings, keys = loader._settings, loader._supply.contents.sides[0]
    # With segment_ids, the user's compute_loss makes its own attention mask.
    if not is_for_transformers(keys) or "segment_ids" in keys:
        return None
    is_concat = settings.packing == "concat"
    layout = sample.PACKED if settings.is_packed else sample.FULL if is_concat else sample.PADDED
    fields = ("transformers", *(key for key in _OPTIONAL_KEYS if key in keys))
    # Some kernels take packed documents only in a batch of one row.
    return sample.Trial(layout[: loader.batch_size], fields, settings.first_position)


def check_model(trainer: Any, trial: sample.Trial) -> None:
    """Does what `check_isolation` does, if that can do no harm."""
    log = logging.getLogger("tokenfeed").info
    if _needs_other_processes(trainer):
        log("tokenfeed: check_isolation was not run, as this process can't run the model alone.")
        return
    try:
        fault = isolation.fault_of(trainer.model, trial)
    except Exception as error:
        # A model that can't take the made-up batch may still train well on the real ones.
        log("tokenfeed: check_isolation could not run the model: %s", error)
        return
    if fault:
        raise ConfigError(fault)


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
