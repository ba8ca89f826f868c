"""Applies loss weights other than 0 and 1, which `labels` can't hold."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad

from tokenfeed._base import ConfigError
from tokenfeed._loader import Loader
from tokenfeed._settings.fields import IGNORE

WEIGHTS = "loss_weights"


def file_with_weights(loader: Loader) -> str | None:
    """A shard gets a file of weights only if a mask of zeros and ones can't hold them."""
    for _, corpus, _ in loader._settings.sources:
        weighted = {files.path for files in corpus._files if files.weights}
        if weighted and (paths := weighted & {str(shard.path) for shard in corpus.shards}):
            return min(paths)
    return None


def check(trainer: Any, loader: Loader, has_own_loss: bool) -> None:
    """Raises if the data has such weights, and they can't be applied."""
    contents = loader._supply.contents
    if (path := file_with_weights(loader)) is None:
        return
    if has_own_loss and WEIGHTS in contents.sides[0].values():
        return
    args = trainer.args
    obstacles = {
        "a batch of MaskedLM has no place for them. Store only 0 and 1": contents.transform,
        "DPO's loss has no place for them. Store only 0 and 1": contents.has_pairs
        and not has_own_loss,
        f"your compute_loss doesn't get them. Add {WEIGHTS!r} to the Loader's fields, and apply "
        "them or pass them on to super().compute_loss": has_own_loss,
        "compute_loss_func doesn't get them. Leave it out": trainer.compute_loss_func,
        "label_smoothing_factor would ignore them. Leave it out": args.label_smoothing_factor,
        "loss_type='dft' has its own. Leave it out": getattr(args, "loss_type", "") == "dft",
        "Trainer's context parallelism doesn't slice them. Leave cp_size out": getattr(
            getattr(trainer.accelerator, "parallelism_config", None), "cp_enabled", False
        ),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise ConfigError(f"{path}: it has loss weights other than 0 and 1, but {obstacle}.")


@contextlib.contextmanager
def in_batches(loader: Loader) -> Iterator[None]:
    """Meanwhile, the loader's batches have the weights, if the data has any that matter."""
    contents = loader._supply.contents
    if WEIGHTS in contents.sides[0].values() or file_with_weights(loader) is None:
        yield
        return
    loader._supply.set_contents(replace(contents, sides=(contents.sides[0] | {WEIGHTS: WEIGHTS},)))
    try:
        yield
    finally:
        loader._supply.set_contents(contents)


def weighing(model: Any, weights: torch.Tensor, count: Any, config: Any) -> Callable[..., Any]:
    """A stand-in for `model` whose loss is weighted, and divided by `count` or its own labels.

    `weights` are those of each slot's target, and so of the next slot's label.
    """
    weights = weights[:, :-1]

    def run(**inputs: Any) -> Any:
        if "labels" not in inputs:
            return model(**inputs)
        if inputs.get("fused_lm_head"):  # TRL sums these itself. Prompt tuning's tokens come first.
            outputs = model(**inputs)
            extra = outputs.log_probs.shape[1] - weights.shape[1]
            outputs["log_probs"] = outputs.log_probs * pad(weights, (extra, 0))
            return outputs
        labels = inputs.pop("labels")[:, 1:]
        outputs = model(**inputs)
        logits = outputs.logits[:, -weights.shape[1] - 1 : -1].float()
        losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        total = (labels != IGNORE).sum() if count is None else torch.as_tensor(count)
        loss = (losses * weights.flatten()).sum() / total.clamp(min=1)
        if (balancing := outputs.get("aux_loss")) is not None:  # Of a mixture of experts.
            loss = loss + config.get_text_config().router_aux_loss_coef * balancing
        return {"loss": loss, **outputs}

    return run
