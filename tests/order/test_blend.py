import numpy as np
import pytest

from support import shards
from support.helpers import firsts, take
from tokenfeed import Blend, ConfigError, Corpus, Loader, StateError


@pytest.fixture
def make(counting):
    """Loaders over sources whose rows count up: A from 1000, B from 2000 and C from 3000."""
    corpora = {name: counting(500, 1000 * (i + 1)) for i, name in enumerate("ABC")}

    def loader(state=None, **weights):
        blend = Blend({name: (corpora[name], weight) for name, weight in weights.items()})
        made = Loader(blend, seq_len=1, batch_size=10)
        if state is not None:
            made.load_state_dict(state)
        return made

    return loader


def by_source(batches):
    ids = firsts(batches)
    return [[id % 1000 for id in ids if id // 1000 == source] for source in (1, 2, 3)]


def sources_of(blend, count, **options):
    loader = Loader(blend, seq_len=1, batch_size=count, fields="source_ids", **options)
    return next(loader)["source_ids"].numpy()


def test_tiny_weights_and_tiny_sources(counting):
    blend = Blend(
        {"a": (counting(999), 0.999), "b": (counting(5), 0.001), "c": (counting(9), 1e-9)}
    )
    counts = np.bincount(sources_of(blend, 100_000), minlength=3)
    assert np.abs(counts - [99_900, 100, 0]).max() <= 3


@pytest.mark.parametrize("count", [2, 7, 2000])
def test_shares_are_met_at_every_point(counting, count):
    weights = np.random.default_rng(count).lognormal(0, 2, count)
    corpus = counting(5)
    sources = sources_of(Blend({str(i): (corpus, w) for i, w in enumerate(weights)}), 50_000)
    for source, share in enumerate(weights / weights.sum()):
        assert np.abs(np.cumsum(sources == source) - share * np.arange(1, 50_001)).max() < 3


@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_no_rank_is_tied_to_a_source(counting, world_size):
    blend = Blend({name: (counting(5), 1) for name in "abcd"})
    for rank in sources_of(blend, 4000 * world_size).reshape(-1, world_size).T:
        assert np.abs(np.bincount(rank, minlength=4) - 1000).max() < 140


def test_neither_the_order_of_sources_nor_the_scale_of_weights_matters(make):
    assert firsts(take(make(A=1, B=1, C=2), 9)) == firsts(take(make(C=0.5, B=0.25, A=0.25), 9))


def test_a_sources_rows_are_keyed_on_its_name(counting):
    corpus = counting(50)

    def order(**sources):
        options = dict(seq_len=1, batch_size=200, shuffle=True, fields=["input_ids", "source_ids"])
        batch = next(Loader(Blend({name: (corpus, w) for name, w in sources.items()}), **options))
        return batch["input_ids"][batch["source_ids"] == 0][:50].tolist()

    assert order(web=1) == order(web=1, code=2) != order(code=1)


def test_reweighting_at_resume_continues_each_source(make):
    loader = make(A=1, B=1)
    assert by_source(take(loader, 10)) == [list(range(50)), list(range(50)), []]
    loader = make(loader.state_dict(), A=2, B=1, C=1)
    batches = take(loader, 10)
    assert by_source(batches) == [list(range(50, 100)), list(range(50, 75)), list(range(25))]
    assert firsts([loader.batch_at(10)]) == firsts(batches[:1])
    with pytest.raises(StateError, match="before step 10"):
        loader.seek(9)


@pytest.mark.parametrize("away", [{"A": 1}, {"A": 1, "B": 0}])
def test_a_source_that_returns_continues_where_it_was(make, away):
    loader = make(A=1, B=1)
    take(loader, 2)
    for _ in range(2):
        loader = make(loader.state_dict(), **away)
        next(loader)
    loader = make(loader.state_dict(), B=1, A=1)
    assert by_source(take(loader, 1)) == [list(range(30, 35)), list(range(10, 15)), []]


def test_unchanged_weights_set_no_anchor(make):
    loader = make(A=1, B=3)
    batches = take(loader, 4)
    assert firsts([make(loader.state_dict(), B=75, A=25).batch_at(0)]) == firsts(batches[:1])


def test_starting_the_same_data_again_is_never_silent(counting):
    corpus, options = counting(9), dict(seq_len=1, batch_size=1, repeat=True)
    kept = {"kept": (counting(7), 1)}
    state = Loader(Blend({"old": (corpus, 1), **kept}), **options).state_dict()
    with pytest.raises(StateError, match=r"'new' would start from its first row.*'old'"):
        Loader(Blend({"new": (corpus, 1), **kept}), **options).load_state_dict(state)
    again = Loader(Blend({"new": (corpus, 1), "old": (corpus, 0)}), **options)
    again.load_state_dict(state)
    assert next(again)["input_ids"].item() == 0
    with pytest.raises(StateError, match="none of this blend's sources"):
        Loader(Blend({"other": (counting(5), 1)}), **options).load_state_dict(state)
    with pytest.raises(StateError, match="blend of 'old'"):
        Loader(corpus, **options).load_state_dict(state)


def test_sources_may_differ_in_width_and_each_is_audited(tmp_path):
    narrow = Corpus(shards.llmc(tmp_path / "a.bin", [200, 2], "uint8"), eos_id=2)
    wide = Corpus(shards.megatron(tmp_path / "b", [[70000], [70001, 70002]], "int32"))
    blend = Blend({"narrow": (narrow, 1), "wide": (wide, 1)})
    loader = Loader(blend, seq_len=3, batch_size=2, packing="greedy")
    assert sorted(next(loader)["input_ids"].tolist()) == [[200, 2, 0], [70000, 70001, 70002]]
    assert {name: tally["padding"] for name, tally in loader.audit().items()} == dict(
        narrow=1, wide=0
    )


def test_a_source_that_can_keep_only_part_of_a_window_gives_the_same_rows(corpus_of):
    corpus = corpus_of(*shards.counting_documents([1, 2, 3, 4] * 500))
    options = dict(seq_len=8, packing="best_fit", shuffle=True, fields=["input_ids", "source_ids"])
    expected = next(Loader(Blend({"rare": (corpus, 1)}), batch_size=100, **options))["input_ids"]
    # At this weight the source may keep 256 of its 2,000 pieces.
    blend = Blend({"rare": (corpus, 1), "common": (corpus_of([*range(10, 17), 2] * 2000), 33_000)})
    batches = Loader(blend, batch_size=33_001, num_batches=100, **options)
    rare = [batch["input_ids"][batch["source_ids"] == 0].tolist() for batch in batches]
    assert [row for rows in rare for row in rows][:99] == expected[:99].tolist()


def test_senseless_blends(counting):
    corpus = counting(3)
    weights = [{"a": (corpus, weight)} for weight in (0, -1, float("inf"), 10**400, "1", None)]
    for sources in [
        *weights,
        {},
        [corpus],
        {"a": corpus, "b": (corpus, 1)},
        {"a": (1, corpus)},
        {3: (corpus, 1)},
    ]:
        with pytest.raises(ConfigError, match="source"):
            Blend(sources)
