"""`random_offset`, by literal cases. The properties in tests/contract cover it too."""

import itertools

import pytest

from support import model, shards
from support.helpers import geometry, plain, rows_of, take, written
from tokenfeed import Blend, ConfigError, Corpus, Loader, StateError

FIELDS = ["input_ids", "targets", "labels", "position_ids"]


def seed_for(offset, bound):
    keys = ((seed, model.derive(0, seed, "data", "offset")) for seed in itertools.count())
    return next(seed for seed, key in keys if model.below(key, 0, bound) == offset)


@pytest.fixture
def ten(tmp_path):
    return Corpus(shards.llmc(tmp_path / "a.bin", range(10, 20)), eos_id=15)


def test_each_token_keeps_its_own_target(ten):
    options = dict(seq_len=4, batch_size=3, fields=FIELDS, random_offset=True, seed=seed_for(3, 4))
    assert plain(next(Loader(ten, **options))) == {
        "input_ids": [[13, 14, 15, 16], [17, 18, 19, 10], [11, 12, 0, 0]],
        "targets": [[14, 15, 16, 17], [18, 19, -100, 11], [12, 13, -100, -100]],
        "labels": [[-100, 14, 15, 16], [-100, 18, 19, -100], [-100, 12, -100, -100]],
        "position_ids": [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 0, 1]],
    }
    isolated = next(Loader(ten, isolate=True, **options))
    assert isolated["position_ids"].tolist() == [[0, 1, 2, 0], [0, 1, 2, 0], [0, 1, 0, 1]]


def test_every_offset_comes_and_depends_on_the_seed_and_the_name(ten):
    def offsets(name="a", seq_len=4, **options):
        size = -(-10 // seq_len)
        blend = Blend({name: (ten, 1)})
        loader = Loader(blend, seq_len=seq_len, batch_size=size, random_offset=True, **options)
        return [int(batch["input_ids"][0, 0]) - 10 for batch in take(loader, 100)]

    assert set(offsets()) == {0, 1, 2, 3}
    assert set(offsets(seq_len=50)) == set(range(10))
    assert offsets("b") != offsets() != offsets(seed=1)


@pytest.mark.filterwarnings("ignore:.*passed over")
def test_an_offset_lasts_across_a_new_seq_len(tmp_path):
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", range(1, 161)))
    options = dict(batch_size=1, shuffle="blocks", lanes=1, random_offset=True, seed=seed_for(3, 4))
    with geometry(blocks=(16, 1, 1)):
        short, long = (Loader(corpus, seq_len=n, **options) for n in (4, 8))
    seen = rows_of(take(short, 4))  # One round, so nothing is passed over.
    long.load_state_dict(short.state_dict())
    seen += rows_of(long)
    assert sorted(itertools.chain(*seen)) == list(range(1, 161))
    assert {row[0] % 4 for row in seen} == {0}


def test_a_state_from_without_it_is_refused_and_the_other_way_round(ten):
    loaders = [Loader(ten, seq_len=4, batch_size=1, random_offset=on) for on in (False, True)]
    for saved, other in itertools.permutations(loaders):
        with pytest.raises(StateError, match="random_offset was"):
            other.load_state_dict(saved.state_dict())


def test_it_does_not_cut_chats_unasked(tmp_path):
    chats = written(tmp_path, ([1, 2], [0, 1]), ([3, 4], [0, 1]))
    for seq_len in 2, 4:
        assert next(Loader(chats, seq_len=seq_len, batch_size=1))
        with pytest.raises(ConfigError, match="would cut 2 record"):
            Loader(chats, seq_len=seq_len, batch_size=1, random_offset=True)
