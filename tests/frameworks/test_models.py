"""A packed document gets the logits that it gets alone, in each model that the docs list.

`check_isolation` must agree, though it gets untrained models, in which a leak is much weaker.
"""

import itertools

import numpy as np
import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from support.helpers import documents, written
from support.shards import ROOT
from support.tiny_models import IS_OLD, KEPT_APART, MIXED, SHIFTED, tiny_model
from tokenfeed import ConfigError, Loader
from tokenfeed.integrations.transformers import check_isolation


@pytest.fixture
def corpus(corpus_of):
    random = np.random.default_rng(0)
    lengths = [5, 9, 3, 14, 7, 2, 11, 6, 4, 8]
    return corpus_of(*([*random.integers(3, 12, length - 1), 2] for length in lengths))


def sensitive(name, attention=None):
    """With weights so large that any leak shows in the logits."""
    model = tiny_model(name, attention).eval().requires_grad_(False)
    for weights in model.parameters():
        weights += 0.2 * torch.randn_like(weights)
    return model


def untrained(name):
    return [tiny_model(name), tiny_model(name).bfloat16()]


def spans(batch):
    """Each document's place in the flattened batch."""
    ids, edges = batch["input_ids"].flatten(), batch["cu_seq_lens_q"].tolist()
    found = [slice(*pair) for pair in itertools.pairwise(edges) if ids[pair[0]] != 0]
    assert len(found) >= 10
    return found


def largest_difference(model, corpus, packing, first_position=0):
    options = dict(seq_len=24, batch_size=4, packing=packing, isolate=True, fields="transformers")
    batch = next(Loader(corpus, first_position=first_position, **options))
    packed = model(**batch).logits.flatten(0, 1)
    return max(
        (model(batch["input_ids"].flatten()[None, span]).logits[0] - packed[span]).abs().max()
        for span in spans(batch)
    )


@pytest.mark.parametrize("name", KEPT_APART)
def test_these_models_keep_documents_apart(corpus, name):
    for attention, packing in itertools.product(["eager", "sdpa"], ["best_fit", "concat"]):
        assert largest_difference(sensitive(name, attention), corpus, packing) < 1e-4
    for model in untrained(name):
        check_isolation(model)


def test_each_piece_of_a_dense_row_gets_the_loss_that_it_gets_alone(corpus_of):
    random = np.random.default_rng(0)  # No two documents of seven fit a row, so some must be cut.
    corpus = corpus_of(*([*random.integers(3, 12, 6), 2] for _ in range(10)))
    model, options = sensitive("Llama"), dict(packing="dense", fields="transformers")
    loader = Loader(corpus, seq_len=10, batch_size=7, shuffle=True, **options)
    assert loader.audit()["data"]["cuts"] > 0
    pieces = [corpus.tokens(at, at + length) for row in loader.explain(0) for _, at, length in row]
    alone = [torch.tensor(piece, dtype=torch.int64)[None] for piece in pieces if len(piece) > 1]
    expected = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    found = model(**(batch := next(loader))).loss * batch["num_items_in_batch"]
    assert found.item() == pytest.approx(float(expected), rel=1e-5)


def test_ranks_that_have_only_filler_change_neither_the_mean_loss_nor_its_gradient(corpus_of):
    corpus, model = corpus_of([5, 6, 7, 2], [8, 9, 2]), sensitive("Llama")
    weights = model.lm_head.weight.requires_grad_()
    options = dict(seq_len=4, batch_size=1, packing="best_fit", fields="transformers", world_size=5)
    ranks = [model(**next(Loader(corpus, rank=rank, **options))).loss for rank in range(5)]
    alone = [model(ids := torch.tensor(d)[None], labels=ids).loss for d in documents(corpus)]
    found, expected = (torch.stack(losses).mean() for losses in (ranks, alone))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (found, expected)))


@pytest.mark.parametrize(("name", "first"), SHIFTED.items())
def test_these_need_another_first_position(corpus, name, first):
    assert largest_difference(sensitive(name), corpus, "best_fit") > 1e-2
    assert largest_difference(sensitive(name), corpus, "best_fit", first) < 1e-4
    for model in untrained(name):
        with pytest.raises(ConfigError, match=rf"first_position={first}\.$"):
            check_isolation(model)
        check_isolation(model, first_position=first)


def test_a_first_position_that_a_model_does_not_want_is_found():
    with pytest.raises(ConfigError, match=r"first_position=0\.$"):
        check_isolation(next(iter(untrained("GPT-2"))), first_position=2)


@pytest.mark.parametrize("name", MIXED)
def test_these_do_not(corpus, name):
    assert largest_difference(sensitive(name), corpus, "best_fit") > 1e-2
    for model in untrained(name):
        with pytest.raises(ConfigError, match=r"model lets the other documents.*packing='single'"):
            check_isolation(model)


@pytest.mark.parametrize("name", [*MIXED, *SHIFTED])
def test_but_single_with_a_mask_works(corpus, name):
    if name == "ESM with token dropout" and IS_OLD:
        pytest.skip("transformers 4 ignores the mask when it rescales")
    model = sensitive(name)
    fields = ["input_ids", "attention_mask"]
    batch = next(Loader(corpus, seq_len=24, batch_size=10, packing="single", fields=fields))
    for logits, ids, mask in zip(model(**batch).logits, *batch.values(), strict=True):
        torch.testing.assert_close(
            logits[mask], model(ids[mask][None]).logits[0], atol=1e-4, rtol=0
        )


@pytest.mark.skipif(IS_OLD, reason="the table is of the newest transformers")
def test_the_docs_list_these_models():
    lines = (ROOT / "docs" / "trainers.md").read_text().splitlines()
    for start, names in [("| kept apart |", KEPT_APART), ("| **not** kept apart |", MIXED)]:
        [row] = (line for line in lines if line.startswith(start))
        assert [name for name in names if name not in row] == []


@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
def test_the_loss_is_that_of_the_documents_alone(corpus, name):
    model = sensitive(name, "sdpa")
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
    flexible = sensitive("Llama", "by_segment_ids")
    packed = flexible(batch["input_ids"], position_ids=batch["position_ids"]).logits.flatten(0, 1)
    plain = sensitive("Llama", "eager")
    for span in spans(batch):
        alone = plain(batch["input_ids"].flatten()[None, span]).logits[0]
        torch.testing.assert_close(packed[span], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["Llama", "Qwen2"])
@pytest.mark.parametrize("packing", ["greedy", "best_fit"])
def test_each_side_of_a_packed_pair_has_the_log_probability_that_it_has_alone(
    tmp_path, name, packing
):
    model, random, pairs = sensitive(name), np.random.default_rng(0), []

    def alone(prompt, completion):
        scores = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        return scores.log_softmax(-1)[range(len(completion)), completion].sum().item()

    for _ in range(20):
        prompt, *sides = (random.integers(3, 50, random.integers(1, 7)).tolist() for _ in range(3))
        logps = [alone(prompt, side) for side in sides]
        pairs.append((*(prompt + side for side in sides), len(prompt), logps))
    options = dict(seq_len=48, batch_size=3, packing=packing, fields="transformers")
    seen = 0
    for batch in Loader(written(tmp_path, *pairs), **options):
        sides, expected = batch.pop("pair_ids")[:, 1:], batch.pop("reference_logps")
        seen += batch.pop("num_pairs")
        logits = model(**batch).logits[:, :-1]
        losses = torch.nn.functional.cross_entropy(
            logits.mT, batch["labels"][:, 1:], reduction="none"
        )
        found = [-losses[sides == side].sum().item() for side in range(expected.numel())]
        assert found == pytest.approx(expected.flatten().tolist(), abs=1e-4)
    assert seen == 20
