"""The invariants in order 2, on small random data with many blocks, rounds and epochs.

Which rank gets which row of a global batch is not frozen, so the model is asked only which rows
the batch has.
"""

import json
import re
import warnings
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import blocks_model, model, run_model
from support.cases import (
    ALL_FIELDS,
    ROW_FIELDS,
    Cluster,
    block_cases,
    clusters,
    fewer_cases,
    storages,
)
from support.helpers import plain
from tokenfeed import Blend, StateError

wide_clusters = clusters | st.builds(
    Cluster, st.integers(1, 7), st.integers(1, 11), *[st.just(1)] * 2
)


def rows_in(batches):
    """The rows of one step's batches, without filler."""
    return [
        [batch[field][i].tolist() for field in ROW_FIELDS]
        for batch in batches
        for i in range(len(batch["source_ids"]))
        if batch["source_ids"][i] >= 0
    ]


def ids_of(data, row):
    return [token for start, stop in row for token in data.tokens[start:stop]]


def tokens_in(batches):
    """Each row of one step's batches as its source's number and its tokens, sorted."""
    return sorted((row[4], row[0][: sum(row[3])]) for row in rows_in(batches))


@given(block_cases(), storages(), wide_clusters, st.integers(0, 3))
def test_an_epoch_holds_every_token_once_in_full_rows(case, storage, cluster, epoch):
    with storage.open(case) as corpus:
        loaders = cluster.loaders(case, corpus, fields=ROW_FIELDS)
        for loader in loaders:
            loader.set_epoch(epoch)
        lengths = {len(loader) for loader in loaders}
        steps = list(zip(*loaders, strict=True))
        audit = loaders[0].audit()["data"]

    data, seq_len = case.data("data"), case.order["seq_len"]
    rows = [row for step in steps for _, row in tokens_in(step)]
    assert Counter(id for row in rows for id in row) == Counter(data.tokens)
    assert sum(len(row) < seq_len for row in rows) <= 1
    assert lengths == {len(steps)}
    expected = dict(rows=len(rows), tokens=len(data.tokens), padding=-len(data.tokens) % seq_len)
    if case.order["packing"] == "dense":
        pieces = sum(map(len, case.block_source("data").rest_of_epoch()))
        expected["cuts"] = pieces - len(list(model.pieces_of(data, seq_len, "split")))
    assert audit == expected | dict(truncated_tokens=0, dropped_tokens=0)


@given(
    block_cases(),
    storages(),
    wide_clusters,
    st.integers(0, 2),
    st.sets(st.sampled_from(ALL_FIELDS)),
)
def test_an_epochs_batches_are_the_models(case, storage, cluster, epoch, unwanted):
    concat, data = case.order["packing"] == "concat", case.data("data")
    fields = sorted({*ALL_FIELDS} - unwanted | {"input_ids"})
    rows = case.block_source("data", epoch).rest_of_epoch()
    layout = dict(seq_len=case.order["seq_len"], isolate=case.isolate, concat=concat, pad_id=0)
    with storage.open(case) as corpus:
        loaders = cluster.loaders(case, corpus, fields=fields)
        for loader in loaders:
            loader.set_epoch(epoch)
        for step, batches in enumerate(zip(*loaders, strict=True)):
            due, rows = rows[: cluster.global_batch], rows[cluster.global_batch :]
            by_start = {row[0][0]: row for row in due}
            explained = [row[0] for loader in loaders for row in loader.explain(step) if row]
            dealt = [by_start.pop(corpus._view.pieces.spans_of(each)[0][0]) for each in explained]
            assert not by_start
            assert case.order["shuffle"] or dealt == due
            sizes = cluster.batch_size, cluster.world_size
            expected = model.global_batch([(0, data, row) for row in dealt], *sizes, **layout)
            assert list(map(plain, batches)) == [{f: each[f] for f in fields} for each in expected]
    assert not rows


@fewer_cases
@given(
    block_cases(blends=True, masking=True),
    storages(),
    storages(),
    st.integers(1, 5),
    st.integers(1, 7),
)
def test_a_global_batch_does_not_depend_on_files_or_ranks(case, files, files2, ranks, rows):
    options = dict(repeat=True, num_batches=12, fields=ROW_FIELDS)
    with files.open(case) as data, files2.open(case) as data2:
        one = Cluster(ranks, rows, 1, 2).loaders(case, data, **options)
        two = Cluster(rows, ranks, 3, 5).loaders(case, data2, **options)
        found = [list(map(rows_in, zip(*each, strict=True))) for each in (one, two)]
    assert found[0] == found[1]
    assert len(found[0]) == 12


legs = st.fixed_dictionaries(
    {
        "cluster": wide_clusters,
        "steps": st.integers(0, 8),
        "seq_len": st.none() | st.integers(1, 16),
        "lanes": st.sampled_from([1, 2, 4, 7, 1024]),
        "weights": st.none() | st.tuples(st.integers(1, 5), *[st.none() | st.integers(0, 5)] * 2),
    }
)


def load(loaders, state):
    """Returns the tokens that the loaders say they pass over."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for loader in loaders:
            loader.load_state_dict(json.loads(json.dumps(state)))
    texts = [str(each.message) for each in caught]
    assert len(texts) in (0, len(loaders))
    return int(re.search(r"so ([\d,]+) tokens", texts[0])[1].replace(",", "")) if texts else 0


@fewer_cases
@given(
    block_cases(blends=True, shuffled=True),
    storages(),
    st.lists(legs, min_size=2, max_size=5),
    st.booleans(),
)
def test_resumes_with_new_weights_lengths_and_lanes_are_the_models(case, storage, legs, repeat):
    sources = {name: case.block_source(name) for name in case.sources}
    weights = {name: weight for name, (_, weight) in case.sources.items()}
    turns = run_model.Turns(weights, case.order["seed"])
    state, seq_len, is_endless = None, case.order["seq_len"], repeat or case.is_blend
    with storage.open(case) as data:
        corpora = {name: corpus for name, corpus, _ in getattr(data, "_sources", ())}
        for leg in legs:
            if case.is_blend and leg["weights"]:
                given = zip(case.sources, leg["weights"], strict=False)
                weights = {name: weight for name, weight in given if weight is not None}
            blend = case.is_blend and Blend(
                {name: (corpora[name], w) for name, w in weights.items()}
            )
            old_length, seq_len = seq_len, leg["seq_len"] or seq_len
            options = dict(seq_len=seq_len, lanes=leg["lanes"], repeat=repeat, fields=ROW_FIELDS)
            loaders = leg["cluster"].loaders(case, blend or data, **options)
            lengths = {old_length} | {s.grid.seq_len for s in sources.values() if s.rounds}
            if (
                state
                and seq_len > min(n * case.blocks.full_rows(n) for n in lengths)
                and seq_len != old_length
            ):
                with pytest.raises(StateError, match="hold at most"):
                    loaders[0].load_state_dict(state)
                return
            passed_over = sum(source.lengthen(seq_len) for source in sources.values())
            assert (load(loaders, state) if state else 0) == passed_over
            for name, share in case.shares(weights, leg["lanes"]).items():
                sources[name].share = share

            turns.reweigh(weights)
            for _ in range(leg["steps"]):
                due = []
                for name in turns.take(leg["cluster"].global_batch):
                    source = sources[name]
                    if pieces := next(source) if is_endless else source.next_in_epoch():
                        due.append((list(weights).index(name), ids_of(source.data, pieces)))
                if not due:
                    assert len(loaders[0]) == loaders[0].step
                    break
                assert tokens_in([next(loader) for loader in loaders]) == sorted(due)
            state = loaders[0].state_dict()
            assert all(loader.state_dict() == state for loader in loaders)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=60), st.integers(1, 30))
def test_the_model_of_dense_fills_every_row_but_the_last(lengths, seq_len):
    data = model.Data.of([[0] * length for length in lengths])
    rows = blocks_model.block_rows(data, (0, sum(lengths)), seq_len, "dense")
    assert {model.size(*row) for row in rows[:-1]} <= {seq_len}
    assert sorted(at for row in rows for piece in row for at in range(*piece)) == [
        *range(sum(lengths))
    ]
