import itertools
import json
import pickle
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.cases import ROW_FIELDS, Cluster, block_cases, cases, fewer_cases, storages
from support.helpers import firsts, plain, rows_of, take, written
from support.model import balanced
from tokenfeed import Blend, Loader, StateError

pytestmark = pytest.mark.filterwarnings("ignore:.*is (dropped|truncated)")

isolated = (cases(True, True) | block_cases(True, True)).map(lambda c: replace(c, isolate=True))
clusters = st.builds(Cluster, st.integers(1, 3), st.integers(1, 3), st.just(1), st.integers(1, 3))
FIELDS = [*ROW_FIELDS, "segment_ids"]


def rows_in(batch):
    """Without filler. Each ends with its source and its segment_ids."""
    return [row for row in zip(*map(plain(batch).get, FIELDS), strict=True) if row[-2] >= 0]


def cost(row):
    return sum(len(list(slots)) ** 2 for _, slots in itertools.groupby(row[-1]))


def steps_of(loaders, count=None):
    """For each step and each rank, its rows."""
    batches = itertools.islice(zip(*loaders, strict=True), count)
    return [list(map(rows_in, step)) for step in batches]


def joined(lists):
    return [item for items in lists for item in items]


@given(isolated, storages(), clusters, st.integers(1, 4), st.integers(1, 9), st.data())
def test_each_update_has_its_rows_dealt_by_cost(case, storage, cluster, balance, count, data):
    options = dict(fields=[*FIELDS, "num_labels"], num_batches=count)
    with storage.open(case) as corpus:
        if not case.is_blend and len(cluster.loaders(case, corpus, **options)[0]) > 1:
            options["drop_last"] = data.draw(st.booleans())
        steps, expected = steps_of(cluster.loaders(case, corpus, **options)), []
        for update in (steps[at : at + balance] for at in range(0, len(steps), balance)):
            if case.has_blocks:
                own = (map(joined, balanced(rank, 1, cost)) for rank in zip(*update, strict=True))
                expected += map(list, zip(*own, strict=True))
            else:
                expected += balanced(list(map(joined, update)), cluster.world_size, cost)
        loaders = cluster.loaders(case, corpus, balance=balance, **options)
        assert steps_of(loaders) == expected

        step = data.draw(st.integers(0, len(steps) - 1))
        batches = [loader.batch_at(step) for loader in loaders]
        assert list(map(rows_in, batches)) == expected[step]
        labels = sum(id != -100 for row in rows_of(batches, "labels") for id in row)
        assert batches[0]["num_labels"] == labels
        for loader, rows in zip(loaders, expected[step], strict=True):
            lengths = [sum(piece.length for piece in row) for row in loader.explain(step) if row]
            assert lengths == [sum(row[3]) for row in rows]

        loaders[0].seek(step)
        state = json.loads(json.dumps(loaders[0].state_dict()))
        for loader in (resumed := cluster.loaders(case, corpus, balance=balance, **options)):
            loader.load_state_dict(state)
        assert steps_of(resumed) == expected[step:]


@fewer_cases
@given(
    isolated,
    storages(),
    st.lists(st.tuples(clusters, st.integers(0, 3), st.integers(1, 5)), max_size=4),
)
def test_a_resume_between_updates_works_under_any_sizes(case, storage, legs):
    """Each leg ends by num_batches, which may cut its last update short."""
    options = dict(fields=FIELDS, repeat=True)
    with storage.open(case) as data:
        unbroken = case.loader(data, batch_size=1, **options)
        state, past = unbroken.state_dict(), []
        for cluster, balance, count in legs:
            sizes = dict(balance=balance or None, num_batches=len(past) + count)
            for loader in (loaders := cluster.loaders(case, data, **options, **sizes)):
                loader.load_state_dict(state)
            past += [sorted(joined(step)) for step in steps_of(loaders)]
            for first in range(len(past) - count, len(past), balance or 1):
                rows = joined(past[first : first + (balance or 1)])
                assert sorted(rows) == sorted(joined(map(rows_in, take(unbroken, len(rows)))))
            state = loaders[-1].state_dict()
        for step, rows in enumerate(past):
            assert sorted(joined(rows_in(loader.batch_at(step)) for loader in loaders)) == rows


@pytest.fixture
def corpus(corpus_of):
    """Document n starts with id 10 n. Alone in a row of 24, it costs more than those before it."""
    return corpus_of(*([10 * n] * (11 + n) + [2] for n in range(1, 13)))


@pytest.fixture
def make(corpus):
    def loader(state=None, data=corpus, **options):
        usual = dict(seq_len=24, batch_size=1, packing="single", balance=3, rank=0, world_size=2)
        made = Loader(data, **usual | options)
        if state is not None:
            made.load_state_dict(state)
        return made

    return loader


def test_the_costliest_rows_come_first_and_the_ranks_take_turns(make):
    assert firsts(make(rank=0)) == [60, 30, 20, 120, 90, 80]
    assert firsts(make(rank=1)) == [50, 40, 10, 110, 100, 70]


def test_both_sides_of_a_pair_count(tmp_path, make):
    pairs = written(
        tmp_path / "pairs", *(([n] * 12, [n] * length, 1) for n, length in enumerate([12, 24, 20]))
    )
    assert [row[0] for row in rows_of(make(data=pairs, world_size=1), "chosen_input_ids")] == [
        1,
        2,
        0,
    ]


def test_the_cost_ignores_exclusions(make, corpus_of):
    corpus = corpus_of([10] * 11 + [2], [20] * 23 + [2])
    rest = corpus.without([(corpus.shards[0].path, 14, 20)])
    assert firsts(make(data=rest, world_size=1)) == [20, 10]


def test_a_state_within_an_update(make):
    take(loader := make(), 3)
    assert firsts(make(loader.state_dict(unconsumed=2))) == [30, 20, 120, 90, 80]
    next(loader)
    assert firsts(take(pickle.loads(pickle.dumps(loader)), 2)) == [90, 80]
    for other in (
        dict(balance=None),
        dict(balance=6),
        dict(world_size=1),
        dict(world_size=1, batch_size=2),
        dict(num_batches=5),
        dict(drop_last=True),
    ):
        with pytest.raises(
            StateError, match=r"within an update.*balance=3, batch_size=1, world_size=2"
        ):
            make(loader.state_dict(), **other)


def test_the_end_of_an_epoch_ends_an_update(make):
    take(loader := make(balance=4), 6)
    loader.set_batch_size(2)
    assert list(make(loader.state_dict(), world_size=5)) == []


def test_changes_wait_for_the_end_of_the_update(make, corpus):
    next(loader := make(data=Blend({"a": (corpus, 1), "b": (corpus, 1)})))
    state = loader.state_dict()
    for change in (lambda: loader.set_batch_size(2), lambda: loader.set_weights({"a": 3})):
        with pytest.raises(StateError, match=r"steps 0 to 2\. Make the change between two updates"):
            change()
    with pytest.raises(StateError, match="within an update"):
        make(state, Blend({"a": (corpus, 1)}))
    loader.set_batch_size(1)  # No change, as a plan makes at every step.
    loader.set_weights({"a": 1})
    assert loader.state_dict() == state
    take(loader, 2)
    loader.set_weights({"b": 0})
    assert firsts(take(loader, 3)) == [90, 60, 50]
