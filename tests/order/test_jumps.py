"""Saving a state and going back a step find the right place, and read little or nothing."""

import itertools
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import shards
from support.cases import block_cases, cases, clusters, fewer_cases, storages
from support.helpers import counts_reads, geometry, plain, reads_of, take
from tokenfeed import Blend, Corpus, Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*is (dropped|truncated)")

DOCUMENTS = shards.counting_documents([3, 9, 1, 5, 4, 7] * 1000)
TOKENS = [token for document in DOCUMENTS for token in document]
WINDOW = 512


@fewer_cases
@given(
    cases(blends=True, masking=True) | block_cases(blends=True, masking=True),
    storages(),
    clusters,
    st.booleans(),
    st.integers(0, 5),
)
def test_going_back_gives_the_states_and_batches_of_going_forward(
    case, storage, cluster, repeat, anchor
):
    with storage.open(case) as data:
        options = dict(repeat=repeat, fields=("input_ids", "labels"))
        loader, resumed = (cluster.loaders(case, data, **options)[0] for _ in "12")
        batches = iter(loader)
        has_end = not (repeat or case.is_blend)
        take(batches, min(anchor, len(loader) - 1) if has_end else anchor)
        for each in (loader, resumed):
            each.set_batch_size(2)
        states, expected = [], []
        for batch in itertools.islice(
            batches, min(len(loader) - loader.step, 25) if has_end else 25
        ):
            expected.append(plain(batch))
            states.append(loader.state_dict())
        for state, batch in zip(states, expected, strict=True):
            resumed.load_state_dict(states[-1])
            assert plain(resumed.batch_at(state["step"] - 1)) == batch
            resumed.seek(state["step"])
            assert resumed.state_dict() == state


def bytes_read_by(call):
    return reads_of(call)[1]


@pytest.fixture
def make(tmp_path):
    path = shards.llmc(tmp_path / "a.bin", TOKENS * 10)
    os.utime(path, (0, 0))

    def loader_of(sources=0, **options):
        corpus = Corpus(path, eos_id=2, io="pread")
        data = Blend({str(i): (corpus, 1 + i) for i in range(sources)}) if sources else corpus
        defaults = dict(seq_len=8, batch_size=1, packing="best_fit", shuffle=True)
        with geometry(64, WINDOW):
            return Loader(data, **defaults | options)

    return loader_of


@counts_reads
@pytest.mark.parametrize("where", ["in a finite epoch", "in an endless one", "just after one"])
def test_the_step_before_a_resume_costs_a_few_windows(make, where):
    options = dict(repeat=where != "in a finite epoch")
    step = len(make()) + 1 if where == "just after one" else 30_000
    (saver := make(**options)).seek(step - 2)
    expected = saver.explain(step - 2)
    saver.seek(step)
    (loader := make(**options)).load_state_dict(saver.state_dict())
    a_window = bytes_read_by(lambda: make(**options).explain(0))
    assert bytes_read_by(lambda: loader.explain(step - 2)) < 4 * a_window  # There are 567.
    assert loader.explain(step - 2) == expected


@pytest.mark.parametrize("overflow", ["split", "truncate"])
@pytest.mark.parametrize("steps", [1, 2, 30])
def test_a_blends_state_needs_no_file_though_other_ranks_read_most_sources(
    make, tmp_path, overflow, steps
):
    options = dict(sources=40, overflow=overflow, world_size=1024)
    (sought := make(rank=0, **options)).seek(steps + 5)
    expected = sought.state_dict()
    sought.seek(5)
    (loader := make(rank=700, **options)).load_state_dict(sought.state_dict())
    take(loader, steps)
    os.utime(tmp_path / "a.bin")  # From here on, any read fails.
    assert loader.state_dict() == expected


@counts_reads
def test_a_blends_first_batch_reads_only_its_own_source(make):
    alone, among_many = (make(sources=40, rank=0, world_size=n, num_batches=1) for n in (1, 256))
    assert bytes_read_by(among_many.__next__) < 2 * bytes_read_by(alone.__next__)
