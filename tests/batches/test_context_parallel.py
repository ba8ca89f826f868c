import pickle
import tempfile
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import model
from support.cases import ALL_FIELDS, block_cases, cases
from support.helpers import plain, rows, take, torchrun, written
from support.shards import ROOT
from tokenfeed import ConfigError, ContextParallel, Corpus, Loader

ALONE = dict(rank=0, world_size=1)
LAYOUTS = ["contiguous", "zigzag", "zigzag_segments"]


@pytest.fixture
def corpus(corpus_of):
    return corpus_of([11, 12, 2], [21, 22, 23, 24, 2])


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("contiguous", [[11, 12, 2, 0, 21, 22], [23, 24, 2, 0, 0, 0]]),
        ("zigzag", [[11, 12, 2, 0, 0, 0], [0, 21, 22, 23, 24, 2]]),
        ("zigzag_segments", [[11, 0, 21, 22, 0, 0], [12, 2, 23, 24, 2, 0]]),
    ],
)
def test_a_row_of_12_on_two_ranks(corpus, layout, expected):
    options = dict(seq_len=12, packing="greedy", pad_segments_to=4, **ALONE)
    halves = (ContextParallel(rank=rank, size=2, layout=layout) for rank in (0, 1))
    assert [rows(corpus, context_parallel=half, **options)[0] for half in halves] == expected


def check_slices(make, size, layout, fields, count):
    """Each rank has the model's slots of the whole batch, and together they have each slot once."""
    wholes = list(map(plain, take(make(fields=[*fields, "segment_ids"]), count)))
    slots = {}
    for rank in range(size):
        part = ContextParallel(rank=rank, size=size, layout=layout)
        loader = make(fields=fields, context_parallel=part)
        for step, (whole, batch) in enumerate(zip(wholes, take(loader, count), strict=True)):
            for key, value in batch.items():
                expected = whole[key]
                if getattr(value, "ndim", 0) == 2:
                    side = key.partition("_")[0] + "_"
                    segments = whole.get("segment_ids") or whole[f"{side}segment_ids"]
                    own = [model.slots_of(rank, size, layout, ids) for ids in segments]
                    expected = [[row[i] for i in at] for row, at in zip(expected, own, strict=True)]
                    slots.setdefault((step, key), []).extend(own[0])
                assert plain(batch)[key] == expected, key
    assert all(sorted(each) == list(range(loader.seq_len)) for each in slots.values())


@pytest.mark.filterwarnings("ignore")
@given(cases(masking=True) | block_cases(masking=True), st.integers(1, 3), st.data())
def test_the_slices_make_up_the_whole_batch(case, size, data):
    can_pad = case.order["packing"] not in ("concat", "dense")
    layout = data.draw(st.sampled_from(LAYOUTS[: 2 + can_pad][::-1]))
    parts = size * (1 if layout == "contiguous" else 2)
    order = case.order | dict(seq_len=-(-case.order["seq_len"] // parts) * parts)
    order["pad_segments_to"] = parts if layout == "zigzag_segments" else 1
    case = replace(case, order=order, isolate=case.isolate or layout == "zigzag_segments")
    of_targets = {"targets", "loss_weights", "num_targets", "num_items_in_batch"}
    refused = of_targets if case.masked else {"labels"}
    fields = sorted({*ALL_FIELDS} - refused - data.draw(st.sets(st.sampled_from(ALL_FIELDS[1:]))))
    documents = [document for document in case.sources["data"][0] if document]
    if data.draw(st.booleans()):
        documents = [(ids, [id % 3 / 2 for id in ids]) for ids in documents]
    options = dict(batch_size=2, rank=1, world_size=2, repeat=True, first_position=2)
    options["dtype"] = data.draw(st.sampled_from([torch.int64, torch.int32]))
    with tempfile.TemporaryDirectory() as folder:
        written(folder, *documents, shard_tokens=50)
        corpus = Corpus(folder, io=data.draw(st.sampled_from(["mmap", "pread"])))
        path, _, length = corpus.shards[0]
        gone = data.draw(st.lists(st.integers(0, length - 1), max_size=4))
        corpus = corpus.without([(path, at, 1) for at in gone])
        check_slices(lambda **more: case.loader(corpus, **options, **more), size, layout, fields, 5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pairs_long_rows_and_pinned_buffers(tmp_path, layout, lent):
    pairs = written(tmp_path, (list(range(30_001)), list(range(9000)), 70, (-1, -2)))
    options = dict(seq_len=32_768, batch_size=2, packing="single", pad_segments_to=8, **ALONE)

    def make(**more):
        return Loader(pairs, pin_memory=True, **options, **more)

    check_slices(make, 4, layout, ["input_ids", "targets", "position_ids", "cu_seqlens"], 1)


def test_a_rank_reads_only_its_own_slice(corpus_of):
    corpus = corpus_of([11, 12, 13, 999], vocab_size=50)
    half = ContextParallel(rank=0, size=2, layout="contiguous")
    assert rows(corpus, "targets", seq_len=4, context_parallel=half, **ALONE) == [[12, 13]]


def test_a_pickle_holds_it_and_a_state_does_not(corpus):
    options = dict(seq_len=4, batch_size=1, fields="input_ids", **ALONE)
    next(whole := Loader(corpus, **options))
    loader = Loader(corpus, context_parallel=ContextParallel(rank=1, size=2), **options)
    loader.load_state_dict(whole.state_dict())
    assert loader.state_dict() == whole.state_dict()
    assert plain(next(pickle.loads(pickle.dumps(loader)))) == {"input_ids": [[23, 24]]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(), "either the process group"),
        (dict(rank=0), "either the process group"),
        (dict(group="cp", rank=0, size=2), "either the process group"),
        (dict(group="cp"), "group must be a ProcessGroup"),
        (dict(rank=2, size=2), "rank must be"),
        (dict(rank=0, size=0), "size must be"),
        (dict(rank=0, size=2, layout="ring"), "layout must be"),
    ],
)
def test_senseless_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        ContextParallel(**arguments)


def test_two_processes(tmp_path):
    done = torchrun(ROOT / "tests" / "support" / "sliced_runs.py", tmp_path)
    assert (done.returncode, done.stdout.count("checked")) == (0, 2), done.stderr
