import pickle

import numpy as np
import pytest
import torch

from support import shards
from support.originals import load_gigagpt
from support.shards import SHARED, needs_samples
from tokenfeed import ConfigError, ShardError
from tokenfeed.compat.gigagpt import NumpyMmapDataset, Sharder, get_dataloader


@pytest.fixture
def counting(tmp_path):
    return lambda count, first=0: shards.raw(tmp_path / f"{count}.bin", range(first, first + count))


def samples(loader):
    return [int(first) // 4 for inputs, _ in loader for first in inputs[:, 0]]


def as_rank(monkeypatch, rank, world_size):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(world_size))


def test_the_reference_epochs(counting):
    loader = get_dataloader(counting(21), 4, 1)
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert [samples(loader) for _ in range(3)] == [
        [4, 0, 1, 3, 2],
        [2, 4, 1, 3, 0],
        [1, 0, 4, 2, 3],
    ]


def test_a_batch_is_a_pair_of_contiguous_int32_tensors(counting):
    [batch] = get_dataloader(counting(10, 65000), 4, 2)
    assert [(part.dtype, part.is_contiguous()) for part in batch] == [(torch.int32, True)] * 2
    assert (
        batch[1].tolist()
        == (batch[0] + 1).tolist()
        == [[*range(65001, 65005)], [*range(65005, 65009)]]
    )


def test_ranks_get_equal_counts_of_different_batches(counting, monkeypatch):
    whole = samples(get_dataloader(counting(13), 4, 1))
    for rank in range(2):
        as_rank(monkeypatch, rank, 2)
        loader = get_dataloader(counting(13), 4, 1)
        assert (len(loader), samples(loader)) == (1, [whole[rank]])
        assert (len(Sharder("abcde")), "".join(Sharder("abcde"))) == (2, ["ac", "bd"][rank])


def test_start_step_resumes(counting):
    loader = get_dataloader(counting(21), 4, 1, start_step=7)
    assert [samples(loader) for _ in range(2)] == [[1, 3, 0], [1, 0, 4, 2, 3]]


@pytest.mark.parametrize(("tokens", "batch_size"), [(4, 1), (0, 1), (9, 3)])
@pytest.mark.filterwarnings("ignore:.*the file is empty")
def test_too_little_data_is_an_error(counting, tokens, batch_size):
    with pytest.raises(ConfigError, match=rf"{tokens}\.bin: .*too few"):
        get_dataloader(counting(tokens), 4, batch_size)


def test_the_dataset_has_bounds_and_pickles_as_its_path(counting):
    dataset = pickle.loads(pickled := pickle.dumps(NumpyMmapDataset(counting(11), 4)))
    assert [part.tolist() for part in dataset[1]] == [[4, 5, 6, 7], [5, 6, 7, 8]]
    for i in (2, 9, -1):
        with pytest.raises(IndexError):
            dataset[i]
    assert len(pickle.dumps(NumpyMmapDataset(counting(60_000), 4))) < len(pickled) + 20


def test_wide_tokens_and_headers_are_not_misread(tmp_path):
    tokens = [70000, 1, 2] * 200
    with pytest.raises(ShardError, match="look like uint32"):
        NumpyMmapDataset(bare := shards.raw(tmp_path / "a.bin", tokens, "uint32"), 2)
    headed = shards.llmc(tmp_path / "b.bin", tokens, "uint32")
    for dataset in (NumpyMmapDataset(bare, 2, dtype="uint32"), NumpyMmapDataset(headed, 2)):
        assert dataset[0][0].tolist() == [70000, 1]


@needs_samples
@pytest.mark.parametrize(
    ("seq_len", "batch_size", "seed", "rank", "world_size", "workers"),
    [(2048, 8, 0, 0, 1, 0), (128, 7, 5, 0, 1, 2), (1000, 5, 2**40, 2, 3, 0), (999, 17, 1, 0, 2, 0)],
)
def test_the_originals_batches(monkeypatch, seq_len, batch_size, seed, rank, world_size, workers):
    arguments = SHARED / "data/shards/tiny_shakespeare_train.bin", seq_len, batch_size, seed
    original = load_gigagpt(workers=workers, rank=rank, world_size=world_size).get_dataloader(
        *arguments
    )
    as_rank(monkeypatch, rank, world_size)
    ours = get_dataloader(*arguments)
    for epoch in range(4):
        expected, found = (
            [next(iter(each))] if epoch == 1 else list(each) for each in (original, ours)
        )
        assert np.array_equal(expected, found)
        assert (type(found[0]), found[0][0].dtype) == (type(expected[0]), expected[0][0].dtype)
