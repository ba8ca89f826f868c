"""pad_segments_to. The property tests in contract/ draw it too."""

import pytest

from support.helpers import plain, rows, written
from tokenfeed import ConfigError, Loader, MaskedLM, StateError

NO = -100
OPTIONS = dict(seq_len=12, batch_size=1, packing="greedy", pad_segments_to=4)


@pytest.fixture
def corpus(corpus_of):
    return corpus_of([11, 12, 2], [21, 22, 23, 24, 2])


def fields_of(data, *fields, **options):
    return list(plain(next(Loader(data, fields=fields, **OPTIONS | options))).values())


def test_two_documents_in_a_row_of_12(corpus):
    expected = {
        "input_ids": [[11, 12, 2, 0, 21, 22, 23, 24, 2, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7]],
        "targets": [[12, 2, NO, NO, 22, 23, 24, 2, NO, NO, NO, NO]],
        "labels": [[NO, 12, 2, NO, NO, 22, 23, 24, 2, NO, NO, NO]],
        "attention_mask": [[1, 1, 1, 0, 1, 1, 1, 1, 1, 0, 0, 0]],
        "segment_ids": [[0] * 4 + [1] * 8],
        "cu_seqlens": [0, 4, 12],
        "cu_seqlens_unpadded": [0, 3, 8],
        "max_seqlen": 8,
    }
    assert fields_of(corpus, *expected) == list(expected.values())
    for field, value in expected.items():
        assert fields_of(corpus, field) == [value]


def test_the_padding_that_ends_a_row_counts_in_full(corpus):
    edges = "cu_seqlens", "cu_seqlens_unpadded"
    assert fields_of(corpus, *edges, seq_len=16) == [[0, 4, 12, 16], [0, 3, 8, 12]]
    assert fields_of(corpus, *edges, max_segments=3) == [[0, 4, 12, 12], [0, 3, 8, 8]]
    with pytest.raises(ConfigError, match="max_segments is 1"):
        fields_of(corpus, "cu_seqlens_unpadded", max_segments=1)


def test_excluded_tokens_stay_in_their_documents_segment(corpus):
    rest = corpus.without([0, (corpus.shards[0].path, 4, 2)])
    assert fields_of(rest, "input_ids", "targets", "cu_seqlens") == [
        [[0, 0, 0, 0, 21, 0, 0, 24, 2, 0, 0, 0]],
        [[NO] * 7 + [2] + [NO] * 4],
        [0, 4, 12],
    ]


def test_the_padding_is_never_masked(corpus):
    masking = MaskedLM(9, (4, 5), (), rate=1, mask_share=1, random_share=0)
    assert fields_of(corpus, "input_ids", "num_labels", transform=masking) == [
        [[9, 9, 9, 0, 9, 9, 9, 9, 9, 0, 0, 0]],
        8,
    ]


def test_stored_weights_and_pairs(tmp_path):
    corpus = written(tmp_path / "a", ([11, 12, 2], [0, 0.5, 1]), ([21, 2], [1, 0.25]))
    assert rows(corpus, "loss_weights", **OPTIONS) == [[0.5, 1, 0, 0, 0.25] + [0] * 7]
    pairs = written(tmp_path / "b", ([5, 11, 2], [5, 2], 1, (-1, -2)))
    found = fields_of(pairs, "cu_seqlens_unpadded", packing="single", seq_len=8)
    assert found == [[0, 3, 7], [-1], [0, 2, 6], [-2]]


def test_it_is_part_of_the_order(corpus):
    padded, other = (Loader(corpus, **OPTIONS | dict(pad_segments_to=n)) for n in (4, 1))
    with pytest.raises(StateError, match="pad_segments_to was 4 and is now 1"):
        other.load_state_dict(padded.state_dict())
    with pytest.raises(StateError, match="pad_segments_to was 1 and is now 4"):
        padded.load_state_dict(other.state_dict())
