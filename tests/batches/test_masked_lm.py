import numpy as np
import pytest
import torch

from support import model
from support.helpers import plain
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


def test_num_labels_counts_the_global_batch(make):
    transform = MaskedLM(32, (4, 24), [0, 2])
    batches = [next(make(transform, rank=rank, world_size=3)) for rank in range(3)]
    total = sum((batch["labels"] != -100).sum().item() for batch in batches)
    assert [batch["num_labels"] for batch in batches] == [total] * 3


@pytest.mark.parametrize("field", ["targets", "loss_weights", "num_targets"])
def test_next_token_fields_are_refused(make, field):
    with pytest.raises(ConfigError, match=f"'{field}', but with MaskedLM"):
        make(MaskedLM(32, (4, 24), []), fields=field)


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
