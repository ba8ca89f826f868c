"""Runs a user's model without leaving a trace in it."""

import contextlib
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tokenfeed._base import ConfigError


class Borrowed:
    """A model, called as it would be in evaluation."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        core: Any = next((m for m in module.modules() if hasattr(m, "get_input_embeddings")), None)
        if core is None:
            raise ConfigError(
                f"model is a {type(module).__name__}, which holds no transformers model. Pass one, "
                "or a module that wraps one."
            )
        self.name: str = core.config.model_type or type(core).__name__
        self.config = core.config.get_text_config()
        self.embeddings = core.get_input_embeddings()
        # Some models start with a layer's output multiplied by zero, which hides whatever that
        # layer does until it has been trained. So random numbers stand in for such parameters.
        generator = torch.Generator().manual_seed(0)
        self._stand_ins = {
            name: (0.02 * torch.randn(weights.shape, generator=generator, device="cpu")).to(weights)
            for name, weights in module.named_parameters()
            if weights.is_floating_point() and weights.element_size() > 1 and not weights.any()
        }

    def logits(self, **inputs: Any) -> torch.Tensor:
        output = torch.func.functional_call(self.module, self._stand_ins, (), inputs)
        if isinstance(output, Mapping):
            output = output.get("logits", next(iter(output.values())))
        logits: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
        if logits.ndim != 3 or not logits.isfinite().any(-1).all():
            raise ConfigError(
                "model gives no finite logits for each token, so there is nothing to compare. "
                "Pass a language model, or the base model under its head."
            )
        # Prompt tuning puts its own tokens first, and some models rule ids out with -inf.
        return logits[:, -inputs["input_ids"].shape[1] :].float().nan_to_num(0, 0, 0)


@contextlib.contextmanager
def borrowed(model: Any) -> Iterator[Borrowed]:
    """Afterwards, each module's mode and the global random generators are as they were."""
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    module = _unwrapped(model)
    _check_is_whole(module)
    with contextlib.ExitStack() as stack:
        for part in module.modules():
            # Not eval(), which some modules override to merge weights.
            stack.callback(setattr, part, "training", part.training)
            part.training = False
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        devices = {weights.device for weights in module.parameters() if not weights.is_cpu}
        kind = next((device.type for device in devices), "cuda")
        stack.enter_context(torch.random.fork_rng(list(devices), device_type=kind))
        if hasattr(torch.compiler, "set_stance"):  # Since torch 2.6.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        yield Borrowed(module)


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Without DDP, which would wait for the other ranks, and torch.compile, which takes minutes."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(module.module)
    original = module._modules.get("_orig_mod")
    return module if original is None else _unwrapped(original)


def _check_is_whole(module: torch.nn.Module) -> None:
    # By name, as these classes move between versions of torch, and DeepSpeed may be absent.
    sharding = {"DTensor", "FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine"}
    parts = [*module.modules(), *module.parameters()]
    classes = {base.__name__ for kind in set(map(type, parts)) for base in kind.__mro__}
    if classes & sharding or any(w.is_meta or hasattr(w, "ds_id") for w in module.parameters()):
        raise ConfigError(
            "model is sharded, offloaded or on the meta device, so this process can't run it "
            "alone. Check it before it is sharded, or check a small model of the same kind."
        )
