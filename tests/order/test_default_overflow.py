"""By default long documents are split, but no record with loss weights, nor any under "single"."""

import pytest

from support.helpers import rows, written
from tokenfeed import Blend, ConfigError, Corpus, Loader, ShardError


def chat(length):
    return [5] * (length - 1) + [2], [0] + [1] * (length - 1)


@pytest.mark.parametrize(
    ("packing", "message"),
    [
        ("concat", r"would cut 3 record\(s\) .* longest has 9 tokens"),
        ("dense", r"would cut 2 record\(s\) .* longest has 9 tokens"),
        ("greedy", r"2 record\(s\) that have loss weights .* longest has 9 tokens"),
        ("best_fit", r"2 record\(s\) that have loss weights .* longest has 9 tokens"),
        ("single", r"2 document\(s\) would take several rows.* longest has 9 tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore:a row is full before")
def test_a_cut_answer_is_an_error_before_the_first_batch(tmp_path, packing, message):
    corpus = written(tmp_path, chat(3), chat(3), chat(9), chat(5))
    for data in (corpus, Blend({"chats": (corpus, 1)})):
        with pytest.raises(ConfigError, match=f"{message}.*'split'"):
            Loader(data, seq_len=4, batch_size=1, packing=packing)
    split = rows(corpus, "attention_mask", seq_len=4, packing=packing, overflow="split")
    assert sum(map(sum, split)) == 20


@pytest.mark.parametrize("packing", ["concat", "dense", "greedy", "best_fit", "single"])
def test_chats_that_stay_whole_are_no_error(tmp_path, packing):
    assert (
        rows(written(tmp_path, chat(4), chat(4)), seq_len=4, packing=packing) == [[5, 5, 5, 2]] * 2
    )


def test_dense_may_cut_chats_that_fit_in_a_row(tmp_path):
    with pytest.raises(ConfigError, match=r"would cut records at 1 place.*3 record.*has 6 tokens"):
        Loader(
            written(tmp_path, chat(6), chat(6), chat(4)), seq_len=8, batch_size=1, packing="dense"
        )


def test_plain_text_among_chats_is_split(tmp_path):
    corpus = written(tmp_path, chat(4), [7] * 8)
    assert rows(corpus, seq_len=4, packing="greedy") == [[5, 5, 5, 2], [7] * 4, [7] * 4]


def test_under_single_each_row_is_one_document(corpus_of):
    corpus = corpus_of([11, 2], [21, 22, 23, 2])
    with pytest.raises(ConfigError, match=r"1 document\(s\) would take several rows.*has 4 tokens"):
        Loader(corpus, seq_len=3, batch_size=1, packing="single")
    assert rows(corpus, seq_len=4, packing="single") == [[11, 2, 0, 0], [21, 22, 23, 2]]


def test_a_mask_without_documents(counting, tmp_path):
    (mask := tmp_path / "flags").write_bytes(bytes([0, 1] * 4))
    corpus = Corpus(counting(8).shards[0].path, label_masks=mask)
    with pytest.raises(ConfigError, match=r"nothing says where its records end.*overflow='split'"):
        Loader(corpus, seq_len=4, batch_size=1)


def test_a_long_pair(tmp_path):
    with pytest.raises(ShardError, match="seq_len"):
        Loader(written(tmp_path, ([5, 6, 7], [5, 7], 1)), seq_len=2, batch_size=1, packing="single")
