"""A packed document gets the logits that it gets alone, in each model that the docs list."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tokenfeed import Loader

SIZES = dict(vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
SIZES.update(bos_token_id=1, eos_token_id=2, pad_token_id=0, initializer_range=0.2)
DECODER = dict(intermediate_size=32, num_key_value_heads=2, head_dim=16)
ESM = dict(intermediate_size=32, mask_token_id=3, position_embedding_type="rotary")
ESM.update(token_dropout=False)

KEPT_APART = [
    ("llama", DECODER),
    ("mistral", DECODER),
    ("qwen2", DECODER),
    ("qwen3", DECODER),
    ("olmo2", DECODER),
    ("phi3", DECODER),
    ("gpt_neox", {"intermediate_size": 32}),
    ("gpt2", {}),
    ("esm", ESM),
]
MIXED = [
    ("bloom", {}),
    ("esm", {**ESM, "position_embedding_type": "absolute"}),
    ("esm", {**ESM, "token_dropout": True}),
]


@pytest.fixture
def corpus(corpus_of):
    random = np.random.default_rng(0)
    lengths = [5, 9, 3, 14, 7, 2, 11, 6, 4, 8]
    return corpus_of(*([*random.integers(3, 12, length - 1), 2] for length in lengths))


def tiny_model(kind, sizes, attention):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **sizes)
    auto = transformers.AutoModelForMaskedLM if kind == "esm" else transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation=attention).eval().requires_grad_(False)


def spans(batch):
    """Each document's place in the flattened batch."""
    ids, edges = batch["input_ids"].flatten(), batch["cu_seq_lens_q"].tolist()
    found = [slice(*pair) for pair in itertools.pairwise(edges) if ids[pair[0]] != 0]
    assert len(found) >= 10
    return found


def largest_difference(model, corpus, packing):
    options = dict(seq_len=24, batch_size=4, packing=packing, isolate=True, fields="transformers")
    batch = next(Loader(corpus, **options))
    packed = model(**batch).logits.flatten(0, 1)
    return max(
        (model(batch["input_ids"].flatten()[None, span]).logits[0] - packed[span]).abs().max()
        for span in spans(batch)
    )


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("kind", "sizes"), KEPT_APART)
def test_these_models_keep_documents_apart(corpus, kind, sizes, attention, packing):
    assert largest_difference(tiny_model(kind, sizes, attention), corpus, packing) < 1e-4


@pytest.mark.parametrize(("kind", "sizes"), MIXED)
def test_these_do_not_but_single_with_a_mask_works(corpus, kind, sizes):
    model = tiny_model(kind, sizes, "eager")
    assert largest_difference(model, corpus, "best_fit") > 1e-2
    fields = ["input_ids", "attention_mask"]
    batch = next(Loader(corpus, seq_len=24, batch_size=10, packing="single", fields=fields))
    for logits, ids, mask in zip(model(**batch).logits, *batch.values(), strict=True):
        torch.testing.assert_close(
            logits[mask], model(ids[mask][None]).logits[0], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(("kind", "sizes"), [("llama", DECODER), ("gpt2", {})])
def test_the_loss_is_that_of_the_documents_alone(corpus, kind, sizes):
    model = tiny_model(kind, sizes, "sdpa")
    fields = ["transformers", "num_labels"]
    batch = next(Loader(corpus, seq_len=24, batch_size=4, packing="greedy", fields=fields))
    num_labels = batch.pop("num_labels")
    alone = [batch["input_ids"].flatten()[None, span] for span in spans(batch)]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    torch.testing.assert_close(model(**batch).loss, total / num_labels)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_a_flex_attention_mask_from_segment_ids(corpus):
    fields = ["transformers", "segment_ids"]
    batch = next(Loader(corpus, seq_len=24, batch_size=4, packing="best_fit", fields=fields))
    segments = batch["segment_ids"]
    mask = create_block_mask(
        lambda b, h, q, k: (segments[b, q] == segments[b, k]) & (q >= k), 4, None, 24, 24, "cpu"
    )

    def masked_attention(module, query, key, value, *_, **__):
        return flex_attention(query, key, value, block_mask=mask).transpose(1, 2), None

    transformers.AttentionInterface.register("by_segment_ids", masked_attention)
    flexible = tiny_model("llama", DECODER, "by_segment_ids")
    packed = flexible(batch["input_ids"], position_ids=batch["position_ids"]).logits.flatten(0, 1)
    plain = tiny_model("llama", DECODER, "eager")
    for span in spans(batch):
        alone = plain(batch["input_ids"].flatten()[None, span]).logits[0]
        torch.testing.assert_close(packed[span], alone, atol=1e-4, rtol=0)
