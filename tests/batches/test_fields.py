import itertools
import pickle

import pytest
import torch

from support import shards
from support.cases import ALL_FIELDS
from support.helpers import plain, rows, rows_of, written
from tokenfeed import ConfigError, Corpus, Loader, MaskedLM, ShardError


def batch_of(data, **options):
    return next(Loader(data, **{"batch_size": 1, "packing": "greedy", **options}))


@pytest.fixture
def two_documents(corpus_of):
    return corpus_of([11, 12, 2], [21, 22, 23, 2])


@pytest.mark.parametrize("packing", ["greedy", "concat"])
def test_every_field_of_an_isolated_row(two_documents, packing):
    batch = batch_of(two_documents, seq_len=8, packing=packing, isolate=True, fields=ALL_FIELDS)
    assert plain(batch) == {
        "input_ids": [[11, 12, 2, 21, 22, 23, 2, 0]],
        "targets": [[12, 2, -100, 22, 23, 2, -100, -100]],
        "labels": [[-100, 12, 2, -100, 22, 23, 2, -100]],
        "loss_weights": [[1, 1, 0, 1, 1, 1, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 3, 0]],
        "segment_ids": [[0, 0, 0, 1, 1, 1, 1, 2]],
        "attention_mask": [[1, 1, 1, 1, 1, 1, 1, 0]],
        "cu_seqlens": [0, 3, 7, 8],
        "max_seqlen": 4,
        "source_ids": [0],
        "num_targets": 5,
        "num_labels": 5,
        "num_items_in_batch": 5,
        "seq_idx": [[0, 0, 0, 1, 1, 1, 1, 2]],
        "cu_seqlens_unpadded": [0, 3, 7, 8],
        "document_numbers": [[0, 0, 0, 1, 1, 1, 1, -1]],
    }


def test_seq_idx_counts_on_through_the_batch(two_documents):
    batch = batch_of(two_documents, seq_len=4, batch_size=3, fields="seq_idx")
    assert plain(batch) == {"seq_idx": [[0, 0, 0, 1], [2, 2, 2, 2], [3, 3, 3, 3]]}


def test_another_ignore_index(tmp_path):
    corpus = written(tmp_path, ([11, 12, 2], [0, 0, 1]))
    options = dict(seq_len=4, ignore_index=-1)
    batch = batch_of(corpus, fields=["targets", "labels", "num_targets"], **options)
    assert plain(batch) == {
        "targets": [[-1, 2, -1, -1]],
        "labels": [[-1, -1, 2, -1]],
        "num_targets": 1,
    }
    batch = batch_of(corpus, fields="labels", transform=MaskedLM(9, (4, 5), (), rate=1), **options)
    assert plain(batch) == {"labels": [[-1, -1, 2, -1]]}
    for wrong in dict(fields="transformers"), dict(ignore_index=0), dict(ignore_index=-1.0):
        with pytest.raises(ConfigError, match="ignore_index"):
            batch_of(corpus, **options | wrong)


def test_without_isolation_a_rows_tokens_are_one_segment(two_documents):
    fields = ["targets", "labels", "cu_seqlens"]
    assert plain(batch_of(two_documents, seq_len=8, isolate=False, fields=fields)) == {
        "targets": [[12, 2, 21, 22, 23, 2, -100, -100]],
        "labels": [[-100, 12, 2, 21, 22, 23, 2, -100]],
        "cu_seqlens": [0, 7, 8],
    }


@pytest.mark.parametrize("packing", ["dense", "best_fit"])
def test_no_loss_crosses_a_join_at_which_a_document_is_cut(corpus_of, packing):
    documents = shards.counting_documents([5, 9, 3, 14, 7, 6, 11, 5] * 4)
    starts, loader = (
        {ids[0] for ids in documents},
        Loader(
            corpus_of(*documents),
            seq_len=8,
            batch_size=40,
            packing=packing,
            isolate=False,
            fields=["input_ids", "targets", "labels", "attention_mask"],
        ),
    )
    [batch], joins = map(plain, loader), 0
    follows = {a: b for ids in documents for a, b in itertools.pairwise(ids)}
    for ids, targets, labels, real in zip(*batch.values(), strict=True):
        for slot, (id, next_id) in enumerate(itertools.pairwise(ids[: sum(real)])):
            is_true = follows.get(id) == next_id != 2 or (id == 2 and next_id in starts)
            if id == 2 and not is_true:
                joins += 1
                assert (targets[slot], labels[slot + 1]) == (-100, -100)
            else:
                assert targets[slot] == follows.get(id, next_id)
                assert labels[slot + 1] in ([next_id] if is_true else [-100, follows[id]])
    assert joins


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_first_position(corpus_of, dtype):
    options = dict(seq_len=6, batch_size=1, packing="greedy", fields="position_ids", dtype=dtype)
    loader = Loader(corpus_of([11, 12, 2], [21, 2]), first_position=2, **options)
    for each in (pickle.loads(pickle.dumps(loader)), loader):
        assert rows_of(each, "position_ids") == [[2, 3, 4, 2, 3, 2]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_types_and_layout(two_documents, dtype):
    batch = batch_of(two_documents, seq_len=3, batch_size=2, fields=ALL_FIELDS, dtype=dtype)
    assert list(batch) == ALL_FIELDS
    kinds = [getattr(value, "dtype", type(value)) for value in batch.values()]
    long, int32 = torch.int64, torch.int32
    assert kinds[:7] == [dtype, long, long, torch.float32, dtype, int32, torch.bool]
    assert kinds[7:] == [int32, int, int32, int, int, float, int32, int32, long]
    assert all(value.is_contiguous() for value in batch.values() if torch.is_tensor(value))


def test_the_target_at_a_cut_is_the_true_next_token(corpus_of):
    corpus = corpus_of([11, 12, 13, 2], [21, 2])
    assert rows(corpus, "targets", seq_len=2) == [[12, 13], [2, 21], [2, -100]]
    assert rows(corpus, "targets", seq_len=2, isolate=True) == [[12, 13], [2, -100], [2, -100]]
    with pytest.warns(UserWarning, match="truncated"):
        truncated = rows(corpus, "targets", seq_len=2, packing="single", overflow="truncate")
    assert truncated == [[12, 13], [2, -100]]


def test_padding_is_known_by_position_when_bos_eos_and_pad_are_one_id(tmp_path):
    corpus = Corpus(shards.megatron(tmp_path / "a", [[2, 5, 6, 2]]), eos_id=2, bos_id=2)
    labels = rows(corpus, "labels", seq_len=6, packing="best_fit", pad_id=2)
    assert labels == [[-100, 5, 6, 2, -100, -100]]


@pytest.mark.parametrize("packing", ["concat", "greedy", "best_fit", "single"])
def test_a_stored_document_with_three_eos_is_one_segment(tmp_path, packing):
    corpus = Corpus(shards.megatron(tmp_path / "a", [[5, 2, 6, 2, 7, 2]]), eos_id=2)
    assert rows(corpus, "segment_ids", seq_len=6, packing=packing, isolate=True) == [[0] * 6]


def test_cu_seqlens_of_5_and_7_in_a_row_of_16(corpus_of):
    corpus = corpus_of(*shards.counting_documents([5, 7]))
    assert batch_of(corpus, seq_len=16, fields="cu_seqlens")["cu_seqlens"].tolist() == [
        0,
        5,
        12,
        16,
    ]


def test_max_segments_gives_static_shapes(two_documents):
    options = dict(seq_len=8, fields=["cu_seqlens", "max_seqlen"])
    for most, ends in [(3, [0, 3, 7, 8]), (5, [0, 3, 7, 8, 8, 8])]:
        batch = batch_of(two_documents, max_segments=most, **options)
        assert plain(batch) == {"cu_seqlens": ends, "max_seqlen": 8}
    with pytest.raises(ConfigError, match="max_segments is 2, but this batch has 3"):
        batch_of(two_documents, max_segments=2, **options)


def test_max_segments_grows_with_the_batch(corpus_of):
    options = dict(seq_len=4, batch_size=1, packing="greedy", fields="cu_seqlens", max_segments=2)
    loader = Loader(corpus_of(*[[5, 2]] * 8), **options)
    assert plain(next(loader)) == {"cu_seqlens": [0, 2, 4]}
    loader.set_batch_size(3)
    assert plain(next(loader)) == {"cu_seqlens": [0, 2, 4, 6, 8, 10, 12]}


def test_num_items_in_batch_on_ranks_of_which_some_have_only_filler(two_documents):
    options = dict(seq_len=4, fields="transformers", world_size=8)
    counts = [batch_of(two_documents, rank=r, **options)["num_items_in_batch"] for r in range(8)]
    assert counts == [2 * 2 / 8, 3 * 2 / 8] + [1 * 2 / 8] * 6


def test_num_items_in_batch_is_only_for_a_causal_models_own_count(two_documents, tmp_path):
    for data, options in [
        (two_documents, dict(fields=["transformers", "num_labels"])),
        (two_documents, dict(fields="transformers", transform=MaskedLM(1, (3, 9), [2]))),
        (written(tmp_path / "pairs", ([5, 6], [5, 7], 1)), dict(fields="transformers")),
    ]:
        assert "num_items_in_batch" not in batch_of(data, seq_len=8, **options)


def test_the_transformers_set(two_documents):
    assert plain(batch_of(two_documents, seq_len=7, fields=["transformers", "num_labels"])) == {
        "input_ids": [[11, 12, 2, 21, 22, 23, 2]],
        "labels": [[-100, 12, 2, -100, 22, 23, 2]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 3]],
        "cu_seq_lens_q": [0, 3, 7],
        "cu_seq_lens_k": [0, 3, 7],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
        "num_labels": 5,
    }


@pytest.mark.parametrize(
    ("dtype", "id", "vocab_size", "batch_dtype", "cause"),
    [
        ("uint16", 100, 100, torch.int64, "outside vocab_size=100"),
        ("int8", -100, 200, torch.int64, "outside vocab_size=200"),
        ("int32", -1, 100, torch.int32, "outside vocab_size=100"),
        ("uint32", 2**31, None, torch.int32, "int32"),
        ("int64", 2**32 + 5, None, torch.int32, "int32"),
        ("uint64", 2**63, None, torch.int64, "int64"),
    ],
)
def test_a_bad_id_raises_with_its_own_batch(tmp_path, dtype, id, vocab_size, batch_dtype, cause):
    path = shards.raw(tmp_path / "a.bin", [99] * 205 + [id] + [99] * 50, dtype)
    corpus = Corpus(path, dtype=dtype, vocab_size=vocab_size)
    loader = Loader(corpus, seq_len=100, batch_size=1, dtype=batch_dtype, num_threads=3)
    batches = iter(loader)
    next(batches), next(batches)
    before = loader.state_dict()
    for _ in range(2):
        with pytest.raises(ShardError, match=rf"a\.bin: token 205 has id {id}, .*{cause}"):
            next(batches)
    assert (loader.step, loader.state_dict()) == (2, before)
    loader.seek(3)
    assert list(batches) == []
