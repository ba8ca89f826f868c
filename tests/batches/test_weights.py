"""Batches from stored loss weights."""

import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import model, shards
from support.helpers import plain, written
from tokenfeed import Corpus, Loader, MaskedLM, StateError

FIELDS = ("input_ids", "targets", "labels", "loss_weights", "num_targets", "num_labels")


def test_weights_belong_to_the_token_that_is_predicted(tmp_path):
    corpus = written(tmp_path, ([11, 12, 13, 2], [0, 0, 0.5, 1]), [21, 2])
    assert plain(
        next(Loader(corpus, seq_len=7, batch_size=1, packing="greedy", fields=FIELDS))
    ) == {
        "input_ids": [[11, 12, 13, 2, 21, 2, 0]],
        "targets": [[-100, 13, 2, -100, 2, -100, -100]],
        "labels": [[-100, -100, 13, 2, -100, 2, -100]],
        "loss_weights": [[0, 0.5, 1, 0, 1, 0, 0]],
        "num_targets": 3,
        "num_labels": 3,
    }


@pytest.mark.filterwarnings("ignore:.*is truncated")
@pytest.mark.filterwarnings("ignore:a row is full before")
@given(
    st.lists(st.lists(st.sampled_from([0.0, 1.0, 1.0, 0.25]), min_size=1, max_size=9), min_size=1),
    st.fixed_dictionaries(
        {
            "seq_len": st.integers(1, 8),
            "packing": st.sampled_from(["concat", "greedy", "best_fit", "single"]),
            "overflow": st.sampled_from(["split", "truncate"]),
            "shuffle": st.booleans(),
        }
    ),
    st.booleans(),
    st.integers(1, 3),
    st.sampled_from(["mmap", "pread"]),
    st.sets(st.sampled_from(FIELDS), min_size=1),
)
def test_batches_are_the_models(weights, order, isolate, world_size, io, fields):
    order |= {"overflow": "split"} if order["packing"] == "concat" else {}
    documents = shards.counting_documents(map(len, weights))
    data = model.Data.of(documents)
    data.weights = [weight for document in weights for weight in document]
    planned = [(0, data, row) for row in model.epoch_rows(data, seed=0, **order)]
    layout = dict(seq_len=order["seq_len"], concat=order["packing"] == "concat", pad_id=0)
    expected = [
        model.global_batch(
            planned[at : at + 2 * world_size], 2, world_size, isolate=isolate, **layout
        )
        for at in range(0, len(planned), 2 * world_size)
    ]
    with tempfile.TemporaryDirectory() as folder:
        written(folder, *zip(documents, weights, strict=True), shard_tokens=20, format="raw")
        options = dict(batch_size=2, isolate=isolate, world_size=world_size, fields=sorted(fields))
        for rank in range(world_size):
            loader = Loader(Corpus(folder, io=io), rank=rank, **options, **order)
            assert list(map(plain, loader)) == [
                {name: step[rank][name] for name in fields} for step in expected
            ]


def test_masking_leaves_tokens_without_loss_alone(tmp_path):
    corpus = written(tmp_path, ([11, 12, 13], [1, 0, 1]))
    masking = MaskedLM(9, (4, 5), (), rate=1, mask_share=1, random_share=0)
    fields = ("input_ids", "labels", "num_labels")
    batch = next(Loader(corpus, seq_len=3, batch_size=1, transform=masking, fields=fields))
    assert plain(batch) == {"input_ids": [[9, 12, 9]], "labels": [[11, -100, 13]], "num_labels": 2}


def test_a_state_knows_the_weights(tmp_path):
    one, other = (
        Loader(written(tmp_path / str(last), ([1, 2], [1, last])), seq_len=2, batch_size=1)
        for last in (0, 1)
    )
    with pytest.raises(StateError, match="hash"):
        other.load_state_dict(one.state_dict())


def test_the_warning_for_a_dropped_record_does_not_advise_splitting_it(tmp_path):
    corpus = written(tmp_path / "a", ([5, 6, 2], [0, 1, 1]), ([7, 2], [0, 1]))
    with pytest.warns(UserWarning, match="a larger seq_len keeps them"):
        list(Loader(corpus, seq_len=2, batch_size=1, packing="best_fit", overflow="drop"))
