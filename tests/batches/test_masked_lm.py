import pickle

import numpy as np
import pytest
import torch

from support import model
from support.helpers import plain, rows_of
from tokenfeed import ConfigError, Loader, MaskedLM

FIELDS = ["input_ids", "labels", "attention_mask", "num_labels"]


@pytest.fixture
def make(corpus_of):
    corpus = corpus_of(*[[0, *[40] * 97, 2]] * 2000)
    defaults = dict(seq_len=256, batch_size=1000, packing="greedy", pad_id=50, fields=FIELDS)
    return lambda transform, **options: Loader(corpus, transform=transform, **defaults | options)


@pytest.mark.parametrize("shares", [(0.15, 0.8, 0.1), (0.5, 0.2, 0.7), (1, 1, 0), (0.3, 0, 0)])
def test_the_rates_hold_and_only_selected_tokens_change(make, shares):
    rate, mask_share, random_share = shares
    original = next(make(None))["input_ids"]
    batch = next(make(MaskedLM(32, range(4, 24), [0, 2], *shares)))
    ids, selected = batch["input_ids"], batch["labels"] != -100
    assert torch.equal(ids[~selected], original[~selected])
    assert set(batch["labels"][selected].tolist()) == set(original[selected].tolist()) == {40}
    assert batch["num_labels"] == selected.sum() == pytest.approx(rate * 194_000, rel=0.03)
    fates = np.bincount(ids[selected], minlength=41) / batch["num_labels"]
    assert fates[32] == pytest.approx(mask_share, abs=0.012)
    assert fates[4:24] == pytest.approx([random_share / 20] * 20, abs=0.003)
    assert fates[32] + fates[4:24].sum() + fates[40] == pytest.approx(1)


def test_rows_epochs_and_seeds_are_masked_independently(make):
    transform = MaskedLM(32, (4, 24), [0, 2], rate=0.5)
    loader = make(transform)
    masks = [
        batch["labels"][:, 1:98] != -100 for batch in (*loader, *loader, *make(transform, seed=1))
    ]
    for other in (masks[0].roll(1, 0), masks[0].roll(1, 1), masks[1], masks[2]):
        assert (masks[0] == other).float().mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_corruption_is_the_models(counting, dtype):
    transform = MaskedLM(1, (500, 600), [13], rate=0.5, mask_share=0.5, random_share=0.25)
    options = dict(seq_len=40, batch_size=2, fields=FIELDS[:2], transform=transform, dtype=dtype)
    loader = Loader(counting(80, 10), seed=9, **options)
    loader.set_epoch(4)
    expected = {"input_ids": [[], []], "labels": [[], []]}
    for row, slot in np.ndindex(2, 40):
        key, id = model.derive(0, 9, "data", "mask", 4, row), 10 + 40 * row + slot
        selected = model.below(key, 3 * slot, 2) == 0 and id != 13
        fates = [1, 1, 500 + model.below(key, 3 * slot + 2, 100), id]
        expected["input_ids"][row].append(
            fates[model.below(key, 3 * slot + 1, 4)] if selected else id
        )
        expected["labels"][row].append(id if selected else -100)
    assert plain(next(loader)) == expected


@pytest.mark.parametrize("rate", [0.15, 1e-9, 0])
def test_each_row_with_an_eligible_token_has_a_label(corpus_of, rate):
    corpus = corpus_of(*[[0, 5, 6, 7, 2]] * 200, [0, 2])
    options = dict(seq_len=5, batch_size=202, packing="single", fields="labels")
    *found, special, filler = rows_of(
        Loader(corpus, transform=MaskedLM(32, (4, 24), [0, 2], rate), **options), "labels"
    )
    assert special == filler == [-100] * 5
    for row, labels in enumerate(found):
        key = model.derive(0, 0, "data", "mask", 0, row)
        chances = {slot: model.bits(key, 3 * slot) / 2**64 for slot in (1, 2, 3)}
        selected = [slot for slot in chances if chances[slot] < rate]
        selected = selected or [min(chances, key=chances.get)] * (rate > 0)
        assert labels == [4 + slot if slot in selected else -100 for slot in range(5)]


def test_the_settings_change_only_by_set_transform(corpus_of):
    def masking(rate):
        return MaskedLM(32, (4, 24), [2], rate)

    def make(transform):
        corpus = corpus_of([5] * 999)
        return Loader(corpus, seq_len=100, batch_size=1, fields="labels", transform=transform)

    first = plain(next(loader := make(transform := masking(0.5))))
    with pytest.raises(ConfigError, match=r"rate .* can't be changed.*set_transform"):
        transform.rate = 0.9
    loader.set_transform(masking(0.9))
    copy = pickle.loads(pickle.dumps(loader))
    (same_script := make(masking(0.5))).load_state_dict(loader.state_dict())
    (other_script := make(masking(0.2))).load_state_dict(loader.state_dict())
    for each in (loader, copy, same_script):
        assert plain(next(each)) == plain(make(masking(0.9)).batch_at(1))
    assert plain(next(other_script)) == plain(make(masking(0.2)).batch_at(1))
    assert plain(same_script.batch_at(0)) == plain(other_script.batch_at(0)) == first
    for other, new in [(loader, None), (make(None), transform)]:
        with pytest.raises(ConfigError, match="replaces one MaskedLM by another"):
            other.set_transform(new)


def test_num_labels_counts_the_global_batch(make):
    transform = MaskedLM(32, (4, 24), [0, 2])
    batches = [next(make(transform, rank=rank, world_size=3)) for rank in range(3)]
    total = sum((batch["labels"] != -100).sum().item() for batch in batches)
    assert [batch["num_labels"] for batch in batches] == [total] * 3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mask_id", None),
        ("mask_id", 2**31),
        ("replace_range", 33),
        ("replace_range", (5, 5)),
        ("special_ids", 2),
        ("special_ids", [None]),
        ("rate", 15),
        ("mask_share", 0.95),
    ],
)
def test_senseless_settings(make, name, value):
    settings = {"mask_id": 32, "replace_range": (4, 24), "special_ids": [], name: value}
    with pytest.raises(ConfigError, match=name):
        make(MaskedLM(**settings), dtype=torch.int32)


def test_a_row_without_tokens_attends_to_its_first_slot(corpus_of):
    corpus = corpus_of([5, 6, 2], [7, 2]).without([1])
    options = dict(seq_len=4, batch_size=3, packing="single", fields=FIELDS)
    batch = plain(next(Loader(corpus, transform=MaskedLM(9, (3, 8), [2]), **options)))
    assert batch["attention_mask"] == [[1, 1, 1, 0], [1, 0, 0, 0], [1, 0, 0, 0]]
    assert batch["labels"][1:] == [[-100] * 4] * 2
    assert not next(Loader(corpus, **options))["attention_mask"][1:].any()
