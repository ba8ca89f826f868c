"""The four invariants, on small random data whose rows cross file, chunk and window edges."""

import itertools
import json
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import model
from support.cases import ALL_FIELDS, ROW_FIELDS, cases, clusters, fewer_cases, storages
from support.helpers import plain, take

pytestmark = pytest.mark.filterwarnings("ignore:.*is (dropped|truncated)")


def real_rows(steps):
    """The rows of every rank's batch at every step, in order, without filler."""
    return [
        [batch[field][i].tolist() for field in ROW_FIELDS]
        for batches in steps
        for batch in batches
        for i in range(len(batch["source_ids"]))
        if batch["source_ids"][i] >= 0
    ]


def first_rows(loaders, count):
    """At least `count` rows, or the rest of the epoch."""
    steps = -(-count // (loaders[0].batch_size * len(loaders)))
    return real_rows(itertools.islice(zip(*loaders, strict=True), steps))


@given(cases(), storages(), clusters, st.integers(0, 3))
def test_an_epoch_holds_every_token_once_less_what_audit_reports(case, storage, cluster, epoch):
    with storage.open(case) as corpus:
        loaders = cluster.loaders(case, corpus, fields=ROW_FIELDS)
        for loader in loaders:
            loader.set_epoch(epoch)
        lengths = {len(loader) for loader in loaders}
        steps = list(zip(*loaders, strict=True))
        audit = loaders[0].audit()["data"]

    seq_len, overflow = case.order["seq_len"], case.order["overflow"]
    kept, lost = Counter(), 0
    for document in case.sources["data"][0]:
        keep = len(document)
        if keep > seq_len and case.order["packing"] != "concat":
            keep = {"split": keep, "truncate": seq_len, "drop": 0}[overflow]
        kept.update(document[:keep])
        lost += len(document) - keep
    rows = real_rows(steps)
    assert Counter(id for row in rows for id in itertools.compress(row[0], row[3])) == kept
    assert lengths == {len(steps)}
    assert audit == {
        "rows": len(rows),
        "tokens": kept.total(),
        "padding": len(rows) * seq_len - kept.total(),
        "truncated_tokens": lost if overflow == "truncate" else 0,
        "dropped_tokens": lost if overflow == "drop" else 0,
    }
    assert sum(loader.stats()["tokens"] for loader in loaders) == kept.total()


@fewer_cases
@given(cases(blends=True, masking=True), storages(), clusters, storages(), clusters, st.booleans())
def test_rows_do_not_depend_on_files_or_machines(case, files, cluster, files2, cluster2, repeat):
    with files.open(case) as data, files2.open(case) as data2:
        one = cluster.loaders(case, data, repeat=repeat, fields=ROW_FIELDS)
        two = cluster2.loaders(
            case, data2, repeat=repeat, fields=[*ROW_FIELDS, "num_labels"], dtype=torch.int32
        )
        rows = first_rows(one, 80)[:80]
        assert rows
        assert first_rows(two, 80)[:80] == rows


@fewer_cases
@given(
    cases(blends=True, masking=True),
    storages(),
    st.lists(st.tuples(clusters, st.integers(0, 6), st.none() | st.integers(1, 4)), max_size=4),
    st.booleans(),
)
def test_any_chain_of_resumes_and_batch_sizes_gives_the_same_stream(case, storage, legs, repeat):
    options = {"fields": ROW_FIELDS, "repeat": repeat}
    with storage.open(case) as data:
        unbroken = case.loader(data, batch_size=1, **options)
        state, rows = unbroken.state_dict(), []
        for cluster, steps, new_batch_size in legs:
            loaders = cluster.loaders(case, data, **options)
            for loader in loaders:
                loader.load_state_dict(json.loads(json.dumps(state)))
                loader.set_batch_size(cluster.batch_size)
            for step in range(steps):
                if not (repeat or case.is_blend) and loaders[0].step == len(loaders[0]):
                    break
                rows += real_rows([[next(loader) for loader in loaders]])
                for loader in loaders if step == 1 and new_batch_size else []:
                    loader.set_batch_size(new_batch_size)
            state = loaders[0].state_dict()
            assert all(loader.state_dict() == state for loader in loaders)

        last = case.loader(data, batch_size=1, **options)
        last.load_state_dict(state)
        last.set_batch_size(1)
        rest = first_rows([last], 30)
        assert rows + rest == first_rows([unbroken], len(rows) + 30)


@given(cases(), storages(), clusters, st.integers(0, 2), st.sets(st.sampled_from(ALL_FIELDS)))
def test_an_epochs_batches_are_the_models(case, storage, cluster, epoch, unwanted):
    fields = [field for field in ALL_FIELDS if field not in unwanted] or ALL_FIELDS
    rows = [(0, case.data("data"), row) for row in case.epoch_rows("data", epoch)]
    with storage.open(case) as corpus:
        loaders = cluster.loaders(case, corpus, fields=fields, pad_id=2)
        for loader in loaders:
            loader.set_epoch(epoch)
        steps = [[plain(batch) for batch in step] for step in zip(*loaders, strict=True)]
    assert steps == expected_steps(case, cluster, rows, fields)


@fewer_cases
@given(cases(blends=True), storages(), clusters, st.integers(0, 19))
def test_an_endless_streams_batches_are_the_models(case, storage, cluster, step):
    rows = list(itertools.islice(case.endless_rows(), 20 * cluster.global_batch))
    expected = expected_steps(case, cluster, rows, ALL_FIELDS)
    with storage.open(case) as data:
        loaders = cluster.loaders(case, data, fields=ALL_FIELDS, pad_id=2, repeat=True)
        assert [plain(loader.batch_at(step)) for loader in loaders] == expected[step]
        for rank, loader in enumerate(loaders):
            assert [plain(batch) for batch in take(loader, 20)] == [s[rank] for s in expected]


def expected_steps(case, cluster, rows, fields):
    steps = []
    for first in range(0, len(rows), cluster.global_batch):
        batches = model.global_batch(
            rows[first : first + cluster.global_batch],
            cluster.batch_size,
            cluster.world_size,
            pad_id=2,
            **case.layout,
        )
        steps.append([{field: batch[field] for field in fields} for batch in batches])
    return steps
