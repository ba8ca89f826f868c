"""check_isolation on models as users have them. test_models.py has its verdict on each family."""

import copy
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from support import trainer_runs as runs
from support.tiny_models import IS_OLD, tiny_model
from tokenfeed import ConfigError
from tokenfeed.integrations.transformers import check_isolation

LEAK = "lets the other documents in a row change"


class Wrapper(torch.nn.Module):
    """Calls a model under autocast, and returns a bare tensor of float32."""

    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, **inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return self.inner(**inputs).logits.float()


def never_compile(*_):
    pytest.fail("the check compiled the model")


def compiled_in_place(model):
    model.model.layers[0].compile(backend=never_compile)
    return model


def checkpointed(model):
    (model.gradient_checkpointing_enable if IS_OLD else model.activation_checkpointing_enable)()
    return model.train()


WRAPPINGS = {
    "autocast": Wrapper,
    "float16": lambda model: model.half(),
    "frozen": lambda model: model.requires_grad_(False),
    "without a head": lambda model: model.model,
    "compiled": lambda model: torch.compile(model, backend=never_compile),
    "compiled in place": compiled_in_place,
    "checkpointed": checkpointed,
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_wrapped_models(wrap):
    check_isolation(wrap(tiny_model("Llama")))
    with pytest.raises(ConfigError, match=LEAK):
        check_isolation(wrap(tiny_model("LFM2")))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_leak_below_rounding_is_found_even_where_gradients_are_off(mode):
    model, ids = tiny_model("LFM2").bfloat16().eval(), torch.arange(5, 25)[None]
    positions = torch.arange(10).repeat(1, 2)
    packed = model(ids, position_ids=positions, use_cache=False).logits[:, 10:]
    torch.testing.assert_close(packed, model(ids[:, 10:]).logits, atol=4e-3, rtol=0)
    with mode(), pytest.raises(ConfigError, match=LEAK):
        check_isolation(model)


def test_rounding_that_a_deep_model_magnifies_is_no_leak():
    def round_by_shape(_, __, output):  # As a GPU does, which has other kernels for other shapes.
        generator = torch.Generator().manual_seed(output.numel())
        return output + 0.005 * torch.randn(output.shape, generator=generator).to(output) * output

    model = tiny_model("Llama", num_hidden_layers=12, initializer_range=0.5).bfloat16().eval()
    model.model.layers[0].input_layernorm.register_forward_hook(round_by_shape)
    ids = torch.arange(5, 25)[None]
    once, twice = model(ids).logits[0], model(ids.repeat(2, 1)).logits[0]
    assert ((twice - once).norm(dim=-1) / once.norm(dim=-1)).median() > 0.1
    check_isolation(model)


def test_a_leak_behind_weights_that_start_at_zero():
    model = tiny_model("LFM2")
    gate = torch.nn.init.zeros_(model.model.layers[0].conv.out_proj.weight)
    with pytest.raises(ConfigError, match=LEAK):
        check_isolation(model)
    assert model.model.layers[0].conv.out_proj.weight is gate
    assert not gate.any()


def test_a_model_without_a_backward_pass_is_judged_by_its_logits():
    def refuse(_):
        raise NotImplementedError

    def watch(_, __, logits):
        if logits.requires_grad:
            logits.register_hook(refuse)

    def without_backward(model):
        model.lm_head.register_forward_hook(watch)
        return model

    check_isolation(without_backward(tiny_model("Llama")))
    with pytest.raises(ConfigError, match=LEAK):
        check_isolation(without_backward(tiny_model("Mamba2")))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_flex_attention_passes_without_a_warning():
    check_isolation(tiny_model("Llama", "flex_attention"))


def test_it_leaves_no_trace():
    def add_noise(_, __, output):  # Even in evaluation.
        return output + 0.01 * (torch.randn_like(output) + random.random() * np.random.rand())

    model = tiny_model("GPT-2", resid_pdrop=0.5).train()
    model.transformer.h[0].eval()
    model.lm_head.register_forward_hook(add_noise)

    def traces():
        return (
            [(part.training, len(part._forward_hooks)) for part in model.modules()],
            [(weights.tolist(), weights.grad) for weights in model.parameters()],
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
            np.random.get_state()[2],
        )

    before = traces()
    check_isolation(model)
    assert traces() == before
    with pytest.raises(ConfigError, match=LEAK):
        check_isolation(model, fields=["input_ids"])
    assert traces() == before


@pytest.mark.parametrize(
    "fields",
    [
        ("input_ids", "labels", "attention_mask"),
        ("input_ids", "position_ids", "attention_mask"),
        ("input_ids", "position_ids"),  # The model then makes a cache.
    ],
)
def test_other_fields_leak_even_in_llama(fields):
    with pytest.raises(ConfigError, match=LEAK):
        check_isolation(tiny_model("Llama"), fields=iter(fields))


def test_a_model_may_make_its_own_mask_from_other_fields():
    class Masked(Wrapper):
        def forward(self, input_ids, position_ids=None, segment_ids=None):
            mask = None
            if segment_ids is not None:
                mask = (segment_ids[:, None, :, None] == segment_ids[:, None, None, :]).tril()
            return self.inner(input_ids, attention_mask=mask, position_ids=position_ids)

    model = Masked(tiny_model("Llama", "sdpa"))
    check_isolation(model, fields=("input_ids", "position_ids", "segment_ids"))
    with pytest.raises(ConfigError, match=LEAK):
        check_isolation(model, fields=("input_ids", "position_ids"))


def test_it_stays_within_a_short_table_of_positions():
    check_isolation(tiny_model("GPT-2", max_position_embeddings=16))
    with pytest.raises(ConfigError, match=LEAK):
        check_isolation(tiny_model("GPT-2", max_position_embeddings=16), fields="input_ids")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "gpt2", "must be a torch.nn.Module"),
        (lambda: torch.nn.Linear(2, 2), "holds no transformers model"),
        (lambda: tiny_model("Llama").to("meta"), "on the meta device"),
        (lambda: tiny_model("GPT-2", max_position_embeddings=8), "only 8 positions"),
        (
            lambda: transformers.LlamaForSequenceClassification(tiny_model("Llama").config),
            "logits for each token",
        ),
    ],
)
def test_a_model_that_cannot_be_checked_does_not_pass(make, cause):
    with pytest.raises(ConfigError, match=cause):
        check_isolation(make())


@pytest.fixture
def folder(tmp_path):
    runs.write_data(tmp_path)
    with mock.patch.dict(os.environ):  # transformers 4 leaves bf16=True there.
        yield tmp_path


def trained(folder, model, arguments=None, **options):
    loader = runs.loader_in(folder, **{"packing": "best_fit"} | options)
    arguments = dict(max_steps=2, save_strategy="no") | (arguments or {})
    runs.trainer_of(folder, model, loader, **arguments).train()
    assert loader.stats()["batches"] == 2
    return [weights.tolist() for weights in model.parameters()]


@pytest.mark.parametrize("arguments", [{}, {"bf16": True}], ids=["float32", "autocast"])
def test_the_mixin_refuses_a_model_that_leaks(folder, arguments):
    trained(folder, tiny_model("Llama"), arguments)
    with pytest.raises(ConfigError, match=f"lfm2 model {LEAK}.*packing='single'.*isolate=False"):
        trained(folder, tiny_model("LFM2"), arguments)
    trained(folder, tiny_model("LFM2"), arguments, isolate=False)


def test_the_mixin_checks_in_evaluation_too(folder):
    trainer = runs.trainer_of(folder, tiny_model("LFM2"), None)
    with pytest.raises(ConfigError, match=LEAK):
        trainer.evaluate(runs.loader_in(folder, packing="greedy"))


def test_the_mixin_tries_rows_like_the_loaders_own(folder):
    for packing in ("single", "concat"):  # No row has isolated documents.
        trained(folder, tiny_model("LFM2"), packing=packing)
    encoder = tiny_model("ESM with rotary positions" if IS_OLD else "ModernBERT")
    with pytest.raises(ConfigError, match="lets the padding"):
        trained(folder, encoder, packing="single")
    trained(folder, encoder, packing="single", fields=("transformers", "attention_mask"))


@pytest.mark.skipif(IS_OLD, reason="its RoBERTa refuses the fields")
@pytest.mark.parametrize("packing", ["best_fit", "single", "concat"])
def test_the_mixin_names_robertas_first_position(folder, packing):
    with pytest.raises(ConfigError, match=r"first_position=2\.$"):
        trained(folder, tiny_model("RoBERTa"), packing=packing)
    trained(folder, tiny_model("RoBERTa"), packing=packing, first_position=2)


def test_the_check_does_not_change_a_run(folder):
    def refuse(model, _):
        if not model.training:
            raise ValueError("this model only trains")

    checked = tiny_model("GPT-2")  # It has dropout.
    unchecked = copy.deepcopy(checked)
    unchecked.register_forward_pre_hook(refuse)
    assert trained(folder, checked) == trained(folder, unchecked)
