import numpy as np
import pytest

from support import model, shards
from support.helpers import geometry, rows, rows_of
from tokenfeed import ConfigError, Corpus, Loader, ShardError


def test_concat_cuts_the_stream_and_pads_the_last_row(counting):
    assert rows(counting(7, 10), seq_len=3, pad_id=1) == [[10, 11, 12], [13, 14, 15], [16, 1, 1]]


def test_greedy_accepts_an_exact_fit(corpus_of):
    corpus = corpus_of([11, 2], [21, 2], [31, 32, 2])
    assert rows(corpus, seq_len=4, packing="greedy") == [[11, 2, 21, 2], [31, 32, 2, 0]]


def test_single_gives_each_document_a_row(corpus_of):
    assert rows(corpus_of([11, 2], [2]), seq_len=3, packing="single") == [[11, 2, 0], [2, 0, 0]]


@pytest.mark.filterwarnings("ignore:.*is (dropped|truncated)")
@pytest.mark.parametrize(
    ("overflow", "expected"),
    [
        ("split", [[11, 2, 0], [21, 22, 23], [2, 31, 2]]),
        ("truncate", [[11, 2, 0], [21, 22, 23], [31, 2, 0]]),
        ("drop", [[11, 2, 0], [31, 2, 0]]),
    ],
)
def test_overflow(corpus_of, overflow, expected):
    corpus = corpus_of([11, 2], [21, 22, 23, 2], [31, 2])
    assert rows(corpus, seq_len=3, packing="greedy", overflow=overflow) == expected


def test_overflow_error_names_the_document(corpus_of):
    corpus = corpus_of([11, 2], [21, 22, 23, 2])
    with pytest.raises(ShardError, match=r"0\.bin: the document at token 2 has 4 .* seq_len=3"):
        rows(corpus, seq_len=3, packing="single", overflow="error")
    assert len(rows(corpus, seq_len=4, packing="single", overflow="error")) == 2


@pytest.mark.parametrize(
    ("overflow", "fate", "kept"),
    [("truncate", "truncated", [[5, 6], [7, 8]]), ("drop", "dropped", [])],
)
def test_the_first_loss_gives_one_warning(corpus_of, overflow, fate, kept):
    corpus = corpus_of([2], [5, 6, 2], [7, 8, 2])
    loader = Loader(corpus, seq_len=2, batch_size=1, packing="single", overflow=overflow)
    with pytest.warns(UserWarning, match=f"at token 1 has 3 tokens.* is {fate}") as caught:
        assert [rows_of(loader) for _ in range(2)] == [[[2, 0], *kept]] * 2
    assert [warning.filename for warning in caught] == [rows_of.__code__.co_filename]


@pytest.mark.filterwarnings("ignore:.*is dropped")
@pytest.mark.parametrize("repeat", [False, True])
def test_dropping_everything_is_an_error_and_no_hang(corpus_of, repeat):
    with pytest.raises(ConfigError, match="drops every document"):
        rows(corpus_of([5, 6, 2]), seq_len=2, packing="greedy", overflow="drop", repeat=repeat)


@pytest.mark.filterwarnings("ignore:.*is truncated")
@pytest.mark.parametrize(("overflow", "tokens", "lost"), [("split", 11, 0), ("truncate", 10, 1)])
def test_best_fit_of_5_2_3_1_in_rows_of_4(corpus_of, overflow, tokens, lost):
    corpus = corpus_of(*shards.counting_documents([5, 2, 3, 1]))
    loader = Loader(corpus, seq_len=4, batch_size=1, packing="best_fit", overflow=overflow)
    assert len(list(loader)) == 3
    assert loader.stats()["tokens"] == tokens
    assert loader.audit()["data"]["truncated_tokens"] == lost


@pytest.mark.filterwarnings("ignore:.*the documents are huge")
@pytest.mark.parametrize("seq_len", [63, 64, 65, 4096, 4097, 300_000])
def test_best_fit_is_the_models_at_every_depth_of_its_tree(tmp_path, seq_len):
    lengths = np.random.default_rng(seq_len).integers(1, seq_len + 1, 60)
    edges = [0, *np.cumsum(lengths).tolist()]
    tokens = np.zeros(edges[-1], "uint8")
    tokens[np.cumsum(lengths) - 1] = 2
    order = dict(seq_len=seq_len, packing="best_fit", overflow="split", shuffle=True, seed=1)
    expected = model.epoch_rows(model.Data(tokens, edges), **order)
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", tokens, "uint8"), eos_id=2)
    explained = Loader(corpus, batch_size=len(expected), **order).explain(0)
    assert [[(p.offset, p.offset + p.length) for p in row] for row in explained] == expected


def test_unshuffled_best_fit_is_mixed_but_fixed(corpus_of):
    corpus = corpus_of(*shards.counting_documents(range(51, 100)))
    options = dict(seq_len=100, batch_size=1, packing="best_fit", fields="attention_mask")
    loader = Loader(corpus, **options)
    first = [sum(row) for row in rows_of(loader, "attention_mask")]
    assert abs(np.corrcoef(first, range(49))[0, 1]) < 0.4
    for again in (loader, Loader(corpus, seed=5, **options)):
        assert [sum(row) for row in rows_of(again, "attention_mask")] == first


def test_a_giant_document_is_spread_over_windows_in_file_order(corpus_of):
    with geometry(4, 16):
        packed = rows(corpus_of([*range(10, 109), 2]), seq_len=5, packing="greedy")
    assert [token for row in packed for token in row] == [*range(10, 109), 2]
