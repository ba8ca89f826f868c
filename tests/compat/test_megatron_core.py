"""compat.megatron beside the real megatron-core, the only independent check of its order."""

import shutil

import pytest

from support import megatron_model as model
from support.helpers import plain
from support.megatron_core import build_datasets
from support.shards import SHARED, needs_samples

pytestmark = pytest.mark.filterwarnings("ignore")  # megatron-core gives many.


def compare(path, options):
    keys = ("tokens", "labels", "loss_mask", "position_ids")
    expected = [
        None
        if dataset is None
        else [
            plain({key: item[key] for key in keys})
            for item in map(dataset.__getitem__, range(len(dataset)))
        ]
        for dataset in build_datasets(path, **options)
    ]
    model.check_loaders(path, options, expected)


def compare_random_case(seed, folder):
    """Seeds from 220 on give blends without weights."""
    _, _, path, options = model.random_case(seed, folder, unweighted=seed >= 220)
    compare(path, options)


@pytest.mark.parametrize("seed", [*range(32), *range(220, 228)])
def test_random_configurations(tmp_path, seed):
    compare_random_case(seed, tmp_path)


@needs_samples
@pytest.mark.parametrize("weights", [None, (0.3, 0.7)])
def test_openwebtext(tmp_path, weights):
    for suffix in ("bin", "idx"):
        shutil.copy(
            SHARED / f"data/shards/meg-gpt2-openwebtext_text_document.{suffix}",
            tmp_path / f"a.{suffix}",
        )
    path = (
        [tmp_path / "a"]
        if weights is None
        else [part for w in weights for part in (w, tmp_path / "a")]
    )
    options = dict(
        seq_len=2048, batch_size=4, num_samples=(1500, 40, 9), split="949,50,1", seed=1234
    )
    rules = dict(eod_id=4999, reset_position_ids=True, eod_mask_loss=True)
    compare(path, dict(**options, **rules, consumed_samples=123, world_size=2))
