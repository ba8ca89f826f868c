"""Changes to a running loader. test_changing_runs.py has random sequences of them."""

import json
import pickle

import numpy as np
import pytest

from support.helpers import firsts, take
from tokenfeed import Blend, ConfigError, Loader, MaskedLM, StateError


@pytest.fixture
def make(counting):
    """Loaders over sources whose rows count up: A from 1000 and B from 2000."""
    corpora = {"A": counting(500, 1000), "B": counting(500, 2000)}

    def loader(state=None, **weights):
        blend = Blend({name: (corpora[name], weight) for name, weight in weights.items()})
        made = Loader(blend, seq_len=1, batch_size=4)
        if state is not None:
            made.load_state_dict(json.loads(json.dumps(state)))
        return made

    return loader


def next_rows(loader):
    return sorted(firsts([next(loader)]))


def test_new_weights_apply_from_the_next_batch_and_the_others_keep_their_scale(make):
    loader = make(A=10, B=10)
    assert next_rows(loader) == [1000, 1001, 2000, 2001]
    loader.set_weights({"B": 30})
    assert next_rows(loader) == [1002, 2002, 2003, 2004]
    loader.set_weights({"B": 0})
    assert next_rows(loader) == [1003, 1004, 1005, 1006]
    loader.set_weights({"A": 0, "B": 1})
    assert next_rows(loader) == [2005, 2006, 2007, 2008]


def test_the_blend_itself_keeps_its_weights(counting):
    blend = Blend({"A": (counting(5), 1), "B": (counting(5), 1)})
    Loader(blend, seq_len=1, batch_size=4).set_weights({"A": 9})
    assert repr(blend) == "<Blend of 'A': 0.5, 'B': 0.5>"


@pytest.mark.parametrize(
    ("made_with", "expected"),
    [
        (dict(A=1, B=1), [1002, 2002, 2003, 2004]),
        (dict(B=0.5, A=0.5), [1002, 2002, 2003, 2004]),
        (dict(A=3, B=1), [1002, 1003, 1004, 2002]),
    ],
    ids=["the same script", "another scale", "other weights"],
)
def test_a_state_restores_the_weights_unless_the_script_has_others(make, made_with, expected):
    next(saver := make(A=1, B=1))
    saver.set_weights({"B": 3})
    assert next_rows(make(saver.state_dict(), **made_with)) == expected


def test_restored_weights_take_the_new_loaders_scale(make):
    (saver := make(A=1, B=1)).set_weights({"B": 3})
    (loader := make(saver.state_dict(), A=100, B=100)).set_weights({"A": 300})
    assert next_rows(loader) == [1000, 1001, 2000, 2001]


def test_a_roll_back_in_the_same_loader_brings_the_old_weights_back(make):
    state = (loader := make(A=1, B=1)).state_dict()
    loader.set_weights({"A": 0})
    next(loader)
    loader.load_state_dict(state)
    assert next_rows(loader) == [1000, 1001, 2000, 2001]


def test_a_roll_back_to_another_scripts_state_brings_this_scripts_weights_back(make):
    (loader := make(A=1, B=1)).set_weights({"B": 50})
    loader.load_state_dict(make(A=1).state_dict())
    assert next_rows(loader) == [1000, 1001, 2000, 2001]


def test_a_pickle_keeps_the_new_weights(make):
    (loader := make(A=1, B=1)).set_weights({"A": 0})
    assert next_rows(pickle.loads(pickle.dumps(loader))) == [2000, 2001, 2002, 2003]


def test_the_state_does_not_grow_with_a_change_at_every_step(make):
    loader, sizes = make(A=1, B=1), []
    for step in range(200):
        loader.set_weights({"A": 2 + step})
        loader.set_batch_size(1 + step % 3)
        next(loader)
        sizes.append(len(json.dumps(loader.state_dict())))
    assert max(sizes) < sizes[1] + 50  # Its numbers have more digits.


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1}, "has 'a', but the sources are 'A', 'B'"),
        ({"A": -1}, "the weight of source 'A'"),
        ({"A": float("nan")}, "the weight of source 'A'"),
        ({"A": 0, "B": 0}, "above zero"),
        ([1, 2], "must be a dict"),
    ],
)
def test_bad_weights_change_nothing(make, weights, message):
    next(loader := make(A=1, B=1))
    with pytest.raises(ConfigError, match=message):
        loader.set_weights(weights)
    assert next_rows(loader) == [1002, 1003, 2002, 2003]


def test_a_lone_corpus_has_no_weights(counting):
    with pytest.raises(ConfigError, match="needs a blend with weights"):
        Loader(counting(5), seq_len=1, batch_size=1, repeat=True).set_weights({"data": 1})


def test_unconsumed_batches_come_again(make):
    batches = take(loader := make(A=1, B=2), 5)
    assert firsts(take(make(loader.state_dict(unconsumed=2), A=1, B=2), 2)) == firsts(batches[3:])
    assert loader.step == 5


@pytest.mark.parametrize(
    "change",
    [
        lambda loader: loader.set_weights({"A": 5}),
        lambda loader: loader.set_batch_size(2),
        lambda loader: loader.seek(9),
    ],
    ids=["weights", "batch size", "seek"],
)
def test_unconsumed_stops_at_a_change(make, change):
    take(loader := make(A=1, B=1), 3)
    change(loader)
    expected = firsts([next(loader)])
    state = loader.state_dict(unconsumed=1)
    with pytest.raises(StateError, match="unconsumed is 2, but only 1 "):
        loader.state_dict(unconsumed=2)
    loader.load_state_dict(state)
    assert firsts([next(loader)]) == expected


@pytest.mark.parametrize("unconsumed", [-1, 1.5, "1", None])
def test_a_senseless_unconsumed(make, unconsumed):
    with pytest.raises(ConfigError, match="unconsumed"):
        make(A=1).state_dict(unconsumed)


def test_unconsumed_reaches_into_a_loop_that_has_just_ended(counting):
    loader, resumed = (Loader(counting(5), seq_len=1, batch_size=2) for _ in range(2))
    assert (len(list(loader)), loader.epoch) == (3, 1)
    resumed.load_state_dict(loader.state_dict(unconsumed=2))
    assert (resumed.epoch, firsts(resumed)) == (0, [2, 3, 4, 0])


def test_a_state_that_is_saved_later_has_the_weights_of_its_time(make):
    take(loader := make(A=1, B=1), 2)
    later = loader._tracker.save_later()
    loader.set_weights({"A": 0})
    next(loader)
    assert next_rows(make(later(), A=1, B=1)) == [1004, 1005, 2004, 2005]


def test_looking_back_reaches_across_64_changes_of_the_batch_size(counting):
    saver, resumed = (Loader(counting(500), seq_len=1, batch_size=1, repeat=True) for _ in range(2))
    had = []
    for step in range(70):
        saver.set_batch_size(1 + step % 3)
        had.append(firsts([next(saver)]))
    resumed.load_state_dict(saver.state_dict())
    assert [firsts([resumed.batch_at(step)]) for step in range(5, 70)] == had[5:]
    with pytest.raises(StateError, match="step 4 lies before step 5"):
        resumed.batch_at(4)


def test_an_earlier_step_is_shared_among_todays_ranks(counting):
    options = dict(seq_len=1, repeat=True, fields=["input_ids", "source_ids"])
    next(saver := Loader(counting(50, 10), batch_size=3, **options))
    found = []
    for rank in range(2):
        loader = Loader(counting(50, 10), batch_size=4, rank=rank, world_size=2, **options)
        loader.load_state_dict(saver.state_dict())
        found.append((firsts([batch := loader.batch_at(0)]), batch["source_ids"].tolist()))
    assert found == [([10, 11], [0, 0]), ([12, 0], [0, -1])]


def resized(counting, made_with, state=None, **ranks):
    loader = Loader(counting(99), seq_len=1, batch_size=made_with, repeat=True, **ranks)
    if state is None:
        next(loader)
        loader.set_batch_size(6)
        return loader.state_dict()
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize(
    ("batch_size", "world_size", "expected"),
    [(4, 1, [4, 5, 6, 7, 8, 9]), (2, 2, [4, 5, 6]), (5, 1, [4, 5, 6, 7, 8])],
    ids=["the same script", "on more ranks", "another size"],
)
def test_a_state_restores_the_batch_size_unless_the_script_has_another(
    counting, batch_size, world_size, expected
):
    loader = resized(counting, batch_size, resized(counting, 4), rank=0, world_size=world_size)
    twice = resized(counting, batch_size, loader.state_dict(), rank=0, world_size=world_size)
    assert firsts([next(loader)]) == firsts([next(twice)]) == expected


def test_a_state_without_a_change_undoes_only_those_made_since_the_first_batch(counting):
    def make(mask_id=1, batch_size=4):
        transform = MaskedLM(mask_id, (3, 9), [], rate=1, mask_share=1, random_share=0)
        options = dict(seq_len=1, batch_size=batch_size, fields="input_ids", transform=transform)
        return Loader(counting(99), **options), transform

    next(saver := make()[0])
    for loader, expected in [(make()[0], [2] * 6), (saver, [1] * 4)]:
        state = saver.state_dict()
        loader.set_batch_size(6)
        loader.set_transform(make(2)[1])
        loader.load_state_dict(state)
        assert firsts([next(loader)]) == expected


def test_a_restored_batch_size_waits_for_the_ranks_and_must_suit_them(counting, monkeypatch):
    loader = resized(counting, 1, resized(counting, 4))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(StateError, match=r"6 rows, which 4 ranks .* Call set_batch_size"):
        next(loader)
    loader.set_batch_size(2)
    assert firsts([next(loader)]) == [6, 7]


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("seed", range(3))
def test_weights_that_change_at_every_step_add_up(counting, batch_size, seed):
    blend = Blend({name: (counting(9), 1) for name in ("web", "code", "rare")})
    options = dict(seq_len=1, batch_size=batch_size, seed=seed, fields="source_ids")
    loader, given, due = Loader(blend, **options), np.zeros(3), np.zeros(3)
    for step in range(600):
        rare = 0.05 / (1 + step / 400)
        weights = dict(web=0.7 - rare, code=0.3, rare=rare)
        loader.set_weights(weights)
        if step % 100 == 50:
            state, loader = loader.state_dict(), Loader(blend, **options)
            loader.load_state_dict(state)
        given += np.bincount(next(loader)["source_ids"], minlength=3)
        due += batch_size * np.array([*weights.values()])
        assert abs(given - due).max() < 3


def test_weights_that_are_set_before_the_first_row_give_the_rows_of_a_blend_made_so(make):
    (loader := make(A=1, B=1)).set_weights({"B": 7})
    loader.set_weights({"A": 2})
    assert firsts(take(loader, 20)) == firsts(take(make(A=2, B=7), 20))
