"""Loops that are broken off, nested or restored, and peeks: `next(iter(loader))`."""

import copy
import itertools
import json
import pickle
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import model, shards
from support.helpers import firsts, take
from tokenfeed import Blend, ConfigError, Corpus, Loader

ROWS = 12
SHUFFLED = dict(seq_len=1, batch_size=1, shuffle=True)


def order_of(epoch, shuffle=True):
    """The ids 0 to 11, as that epoch has them."""
    data, order = model.Data.of([range(ROWS)]), dict(packing="concat", overflow="split", seed=0)
    return [row[0][0] for row in model.epoch_rows(data, epoch, seq_len=1, shuffle=shuffle, **order)]


@pytest.fixture
def make(counting):
    corpus = counting(ROWS)
    return lambda **options: Loader(corpus, **SHUFFLED | options)


def peek(loader):
    return firsts([next(iter(loader))])[0]


def broken_off(loader, steps):
    return firsts(itertools.islice(loader, steps))


@pytest.mark.parametrize("world_size", [1, 2])
def test_an_epoch_that_has_given_all_its_batches_is_over(make, world_size):
    loader = make(rank=0, world_size=world_size)
    for epoch in range(3):
        found = firsts(batch for _, batch in zip(range(len(loader)), loader, strict=False))
        assert found == order_of(epoch)[::world_size]


@pytest.mark.parametrize("steps", [2, 3], ids=["broken off", "had all"])
def test_the_length_is_that_of_the_next_loop_once_the_last_is_left(make, steps):
    broken_off(loader := make(batch_size=4), steps)
    loader.set_batch_size(1)
    assert broken_off(loader, len(loader)) == order_of(1)


def test_in_one_process_the_loop_after_a_break_is_the_next_epoch(make):
    loader = make()
    assert [broken_off(loader, 3) for _ in range(3)] == [order_of(e)[:3] for e in range(3)]


def test_on_several_ranks_a_break_needs_set_epoch_or_seek(make):
    loader = make(rank=1, world_size=2)
    first = broken_off(loader, 2)
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"set_epoch on every rank: with 1 .* with 0"):
            broken_off(loader, 2)
    loader.set_epoch(0)
    assert broken_off(loader, 2) == first
    loader.seek(0)
    assert broken_off(loader, 2) == first
    loader.set_epoch(1)
    assert broken_off(loader, 2) == order_of(1)[1:4:2]


@pytest.mark.parametrize("options", [{"shuffle": False}, {"num_batches": 5}])
def test_a_validation_loop_may_break_off_on_any_rank(make, options):
    loader = make(rank=0, world_size=2, **options)
    assert broken_off(loader, 3) == broken_off(loader, 3) == broken_off(loader, 3)


def test_a_peek_in_every_step_changes_nothing(make):
    loader, found = make(rank=0, world_size=2), []
    for _ in range(2):
        for batch in loader:
            found += firsts([batch])
            peek(loader)
    assert found == order_of(0)[::2] + order_of(1)[::2]


def test_a_state_saved_after_a_peek_within_a_loop_is_the_loops(make):
    loop = iter(loader := make())
    take(loop, 3)
    peek(loader)
    (resumed := make()).load_state_dict(loader.state_dict())
    assert firsts(resumed) == firsts(loop) == order_of(0)[3:]


def test_only_peeks_get_a_warning(make):
    loader, unshuffled = make(), make(shuffle=False)
    assert [peek(loader), peek(loader)] == order_of(0)[:1] * 2
    with pytest.warns(UserWarning, match=r"all got the same one.*next\(loader\)"):
        peek(loader)
    assert [peek(unshuffled) for _ in range(4)] == [0] * 4


def test_a_peek_at_an_endless_loader_takes_a_batch_of_its_own(make):
    loader = make(repeat=True, num_batches=8)
    found = [id for batch in loader for id in (*firsts([batch]), peek(loader))]
    assert found == order_of(0)[:8]


def test_a_loop_within_a_loop_is_an_error(make):
    outer = iter(loader := make(shuffle=False))
    take(outer, 2)
    assert len(list(loader)) == ROWS
    with pytest.raises(ConfigError, match="a loop within a loop, make a second Loader"):
        next(outer)


def test_a_second_loop_over_an_endless_loader_that_has_ended(counting):
    def make():
        return Loader(Blend({"a": (counting(8), 1)}), num_batches=5, **SHUFFLED)

    first = firsts(loader := make())
    (resumed := make()).load_state_dict(loader.state_dict())
    assert list(resumed) == []
    for ended in (loader, resumed):
        with pytest.raises(ConfigError, match=r"all its num_batches=5.*seek\(0\)"):
            list(ended)
    loader.seek(0)
    assert firsts(loader) == first


class Loops:
    """The rules for a finite loader, as the reference gives them."""

    def __init__(self, shuffle, world_size, num_batches):
        self.shuffle, self.world_size, self.num_batches = shuffle, world_size, num_batches
        self.length = num_batches or ROWS // 3  # Each global batch has three rows.
        self.epoch = self.step = 0
        self.has_peeked = False  # A saved state counts that batch, as it may have been trained on.
        self.last = "ended"  # Or "broken off"; or "placed", by seek or load_state_dict.

    def begin(self):
        """False if that is an error."""
        if self.last == "broken off" and not self.num_batches:
            if self.step < self.length and self.shuffle and self.world_size > 1:
                return False
            self.epoch += self.step == self.length or self.shuffle
        if self.last != "placed":
            self.step, self.last = 0, "ended"
        return True

    def loop(self, most):
        batches = order_of(self.epoch, self.shuffle)[::3][self.step : self.length]
        self.has_peeked = most == 1 <= len(batches)
        if most > len(batches):
            self.epoch, self.step, self.last = self.epoch + (not self.num_batches), 0, "ended"
        elif most > 1:
            self.step, self.last = self.step + most, "broken off"
        return batches[:most]

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            self.epoch, self.step, self.last, self.has_peeked = epoch, 0, "ended", False
        elif self.last == "broken off":
            self.last = "ended"

    def place(self, step):
        self.step, self.last, self.has_peeked = step, "placed", False


moves = st.one_of(
    # The most batches that it takes, and the steps in which it peeks.
    st.tuples(st.just("loop"), st.integers(1, 5), st.sets(st.integers(0, 3), max_size=2)),
    st.tuples(st.just("loop"), st.just(9), st.sets(st.integers(0, 3), max_size=2)),
    st.tuples(st.sampled_from(["set_epoch", "seek"]), st.integers(0, 3)),
    st.tuples(st.sampled_from(["resume", "pickle", "copy"])),
)


@pytest.mark.filterwarnings("ignore:several iterators in a row")
@settings(max_examples=max(300, settings().max_examples))
@given(
    st.booleans(),
    st.sampled_from([(1, 3), (3, 1)]),
    st.sampled_from([None, None, 3]),
    st.lists(moves, max_size=12),
)
def test_any_loops_agree_with_the_rules(shuffle, sizes, num_batches, moves):
    batch_size, world_size = sizes
    with tempfile.TemporaryDirectory() as folder:
        corpus = Corpus(shards.llmc(Path(folder, "a.bin"), range(ROWS)))

        def make():
            options = dict(shuffle=shuffle, num_batches=num_batches, rank=0, world_size=world_size)
            return Loader(corpus, seq_len=1, batch_size=batch_size, **options)

        loader, rules = make(), Loops(shuffle, world_size, num_batches)
        for name, *arguments in moves:
            if name == "loop" and not rules.begin():
                with pytest.raises(ConfigError, match="set_epoch"):
                    next(iter(loader))
            elif name == "loop":
                (most, peeks), found = arguments, []
                for step, batch in enumerate(itertools.islice(loader, most)):
                    found.append(firsts([batch])[0])
                    if step in peeks:
                        next(iter(loader), None)
                assert found == rules.loop(most)
            elif name == "set_epoch":
                loader.set_epoch(*arguments)
                rules.set_epoch(*arguments)
            elif name == "seek":
                loader.seek(*arguments)
                rules.place(*arguments)
            elif name == "resume":
                state, loader = json.dumps(loader.state_dict()), make()
                loader.load_state_dict(json.loads(state))
                rules.place(rules.step + rules.has_peeked)
            else:
                loader = (
                    pickle.loads(pickle.dumps(loader)) if name == "pickle" else copy.copy(loader)
                )
