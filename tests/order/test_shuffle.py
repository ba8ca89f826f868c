"""A shuffle must be a good one, not merely a permutation. Bounds are about five sigma."""

import itertools
from collections import Counter

import numpy as np
import pytest

from support import model, shards
from support.helpers import geometry
from tokenfeed import Corpus, Loader


@pytest.fixture
def orders(tmp_path):
    """Makes a function from a seed and an epoch to the order of `size` one-token documents."""

    def make(size, packing):
        np.save(tmp_path / "counting.npy", np.arange(size, dtype="int32"))
        if packing != "concat":
            shards.megatron(tmp_path / "counting", [[i] for i in range(size)], "int32")
        corpus = Corpus(tmp_path / ("counting.npy" if packing == "concat" else "counting"))

        def order(seed, epoch=0):
            loader = Loader(
                corpus, seq_len=1, batch_size=size, packing=packing, shuffle=True, seed=seed
            )
            loader.set_epoch(epoch)
            return next(loader)["input_ids"].numpy().ravel()

        return order

    return make


def assert_even(counts, freedom=None):
    counts = np.asarray(counts, float).ravel()
    freedom = freedom or len(counts) - 1
    chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(chi_squared - freedom) < 5 * (2 * freedom) ** 0.5


def assert_unrelated(one, two, size):
    table = np.histogram2d(one, two, bins=16, range=[[0, size]] * 2)[0]
    assert_even(table, 15 * 15)
    assert_even(np.histogram2d(one % 16, two % 16, bins=16, range=[[0, 16]] * 2)[0], 15 * 15)


@pytest.mark.parametrize("size", [1, 2, 3, 4095, 4096, 4097, 8191, 8192, 8193, 16385, 65537])
def test_it_is_the_models_permutation_around_powers_of_two(orders, size):
    order = orders(size, "concat")(7, epoch=3).tolist()
    assert sorted(order) == list(range(size))
    assert order == model.permutation(size, model.derive(0, 7, "data", "rows", 3))


@pytest.mark.parametrize("packing", ["concat", "single"])
def test_all_orders_of_four_rows_are_equally_likely(orders, packing):
    order = orders(4, packing)
    for draws in (map(order, range(1200)), (order(0, epoch) for epoch in range(1200))):
        counts = Counter(map(tuple, draws))
        assert_even([counts[each] for each in itertools.permutations(range(4))])


@pytest.mark.parametrize("packing", ["concat", "single"])
@pytest.mark.parametrize("size", [4000, 4112, 65536])
def test_place_neighbours_seed_and_epoch_tell_nothing(orders, packing, size):
    order = orders(size, packing)
    first = order(0)
    assert_unrelated(np.arange(size), first, size)
    for gap in (1, 2, 64, 256):
        assert_unrelated(first, np.roll(first, gap), size)
    assert (abs(np.diff(first)) == 1).sum() < 12
    for one, two in itertools.combinations([first, order(1), order(0, 1), order(1, 1)], 2):
        assert_unrelated(one, two, size)
        assert (one == two).sum() < 8


def test_each_row_is_equally_likely_to_come_first_in_a_large_shuffle(orders):
    order = orders(5000, "concat")
    assert_even(np.bincount([order(seed)[0] // 250 for seed in range(600)], minlength=20))


def test_every_window_samples_the_whole_corpus_and_epochs_reorder_them(orders):
    order = orders(16384, "single")
    with geometry(8, 1024):
        epochs = [order(0, epoch).reshape(16, 1024) for epoch in range(2)]
        other_seed = order(1).reshape(16, 1024)
    for window in epochs[0]:
        assert np.bincount(window // 128).tolist() == [8] * 128
        assert abs(np.corrcoef(window, range(1024))[0, 1]) < 0.16
        assert max(len(np.intersect1d(window, other)) for other in other_seed) < 256
    contents = [[sorted(window) for window in epoch] for epoch in epochs]
    assert contents[0] != contents[1]
    assert sorted(contents[0]) == sorted(contents[1])


def test_shuffled_packing_parts_neighbouring_documents(tmp_path):
    corpus = Corpus(shards.megatron(tmp_path / "a", [[i] for i in range(8192)]))
    for packing in ("greedy", "best_fit"):
        loader = Loader(corpus, seq_len=2, batch_size=4096, packing=packing, shuffle=True)
        assert_unrelated(*next(loader)["input_ids"].numpy().T, 8192)
