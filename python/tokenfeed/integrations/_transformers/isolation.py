"""Finds out whether a model treats each document of a batch as it treats that document alone."""

from typing import Any

import torch

from tokenfeed.integrations._transformers.borrowing import Borrowed, borrowed
from tokenfeed.integrations._transformers.sample import Sample, Trial, max_positions, sample_for

# The relative change of logits that rounding may explain: in float32, in the TF32 that a GPU may
# use for float32, and in 16 bits or fewer.
_ROUNDING_32, _ROUNDING_TF32, _ROUNDING_16 = 1e-3, 1e-2, 1e-1
# The least influence of other tokens on a document that counts, relative to that of its own.
_LEAST_INFLUENCE = 1e-7


def fault_of(module: Any, trial: Trial) -> str | None:
    """What goes wrong and how to avoid it, or None."""
    with borrowed(module) as model:
        sample = sample_for(model, trial)
        faults = []
        if shift := _shift_of_positions(model, sample):
            given = int(sample.batch["position_ids"][0, 0])
            faults.append(
                f"counts positions from {given + shift}, but the batch's position_ids start at "
                f"{given}. Give the Loader first_position={given + shift}."
            )
            sample.batch["position_ids"] = sample.batch["position_ids"] + shift
        if _differs_from_alone(model, sample) or _influence(model, sample) > _LEAST_INFLUENCE:
            is_packed = len(trial.layout[0]) > 1
            others = "the other documents" if is_packed else "the padding"
            faults.append(
                f"lets {others} in a row change a document's logits. Give the Loader "
                "packing='single' and fields=('input_ids', 'labels', 'attention_mask')"
                f"{'; or isolate=False, to allow that' * is_packed}."
            )
    if not faults:
        return None
    return f"with fields={trial.fields!r}, this {model.name} model " + " It also ".join(faults)


def _shift_of_positions(model: Borrowed, sample: Sample) -> int:
    """What to add to the batch's positions to get those that the model uses when given none."""
    if "position_ids" not in sample.batch:
        return 0
    row, slots = sample.documents[0]
    ids, given = (sample.batch[key][row, None, slots] for key in ("input_ids", "position_ids"))
    own = _alone(model, sample, ids)

    def error(shift: int) -> float:
        return float(_errors(_alone(model, sample, ids, position_ids=given + shift), own).max())

    if (unshifted := error(0)) <= _ROUNDING_32:
        return 0
    # RoBERTa and its relatives start just after the id of padding.
    after_padding = (getattr(model.config, "pad_token_id", None) or 0) + 1
    room = max_positions(model.config) - sample.batch["input_ids"].shape[1]
    shifts = [first - int(given[0, 0]) for first in (0, 1, 2, after_padding) if first <= room]
    return next((shift for shift in shifts if error(shift) < unshifted / 10), 0)


def _differs_from_alone(model: Borrowed, sample: Sample) -> bool:
    together = model.logits(**sample.batch)
    rounding = _rounding(model, together)
    for row, slots in sample.documents:
        ids = sample.batch["input_ids"][row, None, slots]
        alone = _alone(model, sample, ids)
        # The median, because rounding may send a few tokens to other experts of a mixture.
        error = _errors(together[row, slots], alone).median()
        if error > rounding and error > 4 * _jitter(model, sample, ids, alone, rounding / 10):
            return True
    return False


def _jitter(
    model: Borrowed, sample: Sample, ids: torch.Tensor, alone: torch.Tensor, size: float
) -> torch.Tensor:
    """How far a document's logits move if its embeddings change by about as much as in rounding.

    It is large in a deep model that magnifies rounding, and in one that is random in evaluation.
    """
    generator = torch.Generator().manual_seed(0)

    def shaken(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(output.shape, generator=generator, device="cpu")
        return output + size * noise.to(output) * output

    with model.embeddings.register_forward_hook(shaken):
        return _errors(_alone(model, sample, ids), alone).median()


def _influence(model: Borrowed, sample: Sample) -> float:
    """The gradient of some documents' logits at the other tokens, relative to that at their own.

    In an untrained model, a leak can change the logits less than rounding does. But the gradient
    is zero in any precision if there is no leak. This gives 0 for a model that has no gradients.
    """
    ids = sample.batch["input_ids"]
    is_own = torch.zeros_like(ids, dtype=torch.bool)
    # Of packed rows, take the documents that have a neighbour on each side.
    inner = sample.documents[1::3] if len(sample.documents) > len(ids) else sample.documents
    for place in inner:
        is_own[place] = True
    if is_own.all():
        return 0.0
    nudge = torch.zeros(ids.shape, device=ids.device, requires_grad=True)
    generator = torch.Generator().manual_seed(0)

    def noise(like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape[-1], generator=generator, device="cpu").to(like)

    def nudged(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        if output.shape[:-1] != ids.shape:
            return output
        return output + nudge.to(output)[..., None] * noise(output)

    with torch.enable_grad(), model.embeddings.register_forward_hook(nudged):
        try:
            logits = model.logits(**sample.batch)
            total = (logits[is_own.to(logits.device)] * noise(logits)).sum()
            [gradient] = torch.autograd.grad(total, nudge)
        except RuntimeError:  # Some kernels have no backward pass, as FlexAttention on a CPU.
            return 0.0
    return float(gradient[~is_own].abs().max() / gradient[is_own].abs().max())


def _alone(model: Borrowed, sample: Sample, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
    if "use_cache" in sample.batch:
        inputs["use_cache"] = False
    return model.logits(input_ids=ids, **inputs)[0]


def _errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """For each token, the distance between its two sets of logits, relative to their size."""
    errors: torch.Tensor = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return errors


def _rounding(model: Borrowed, logits: torch.Tensor) -> float:
    # Under autocast the parameters are float32, but the logits have passed through 16 bits.
    is_cast = any(logits.equal(logits.to(half).float()) for half in (torch.bfloat16, torch.float16))
    if is_cast or any(weights.element_size() < 4 for weights in model.module.parameters()):
        return _ROUNDING_16
    return _ROUNDING_32 if logits.is_cpu else _ROUNDING_TF32
