"""One id that both starts and ends each document."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import shards
from support.helpers import cli, documents, rows
from tokenfeed import Corpus, Loader, StateError

BOTH = dict(bos_id=9, eos_id=9)


@pytest.mark.parametrize(
    "expected",
    [
        [[9, 5, 6, 9], [9, 7, 8, 9]],
        [[9, 5, 6, 9], [9, 9], [9, 7, 8, 9]],
        [[9, 5, 6, 9], [7, 8, 9], [5]],
    ],
)
def test_the_documents(corpus_of, tmp_path, expected):
    corpus = corpus_of(*expected, **BOTH)
    assert documents(corpus) == expected
    cli("convert", corpus.shards[0].path, "--out", tmp_path / "out", "--bos-id", 9, "--eos-id", 9)
    assert documents(Corpus(tmp_path / "out")) == expected


@given(st.lists(st.sampled_from([5, 9, 9]), min_size=1, max_size=60), st.integers(0, 60))
def test_any_tokens_in_any_files(tokens, cut):
    expected = [[]]
    for id in [*tokens, 9]:
        expected[-1].append(id)
        if id == 9 and len(expected[-1]) > 1:
            expected.append([])
    expected = [ids for ids in expected if ids]
    with tempfile.TemporaryDirectory() as folder:
        for name, part in [("1.bin", tokens[:cut]), ("2.bin", [*tokens[cut:], 9])]:
            shards.llmc(Path(folder, name), part)
        corpus = Corpus(folder, **BOTH)
        assert documents(corpus) == expected
        single = rows(corpus, seq_len=61, packing="single")
        assert [[id for id in row if id] for row in single] == expected
        [dense] = rows(corpus, "position_ids", seq_len=len(tokens) + 1, packing="dense")
        assert dense.count(0) == len(expected)


def test_a_state_knows_the_rule(corpus_of):
    tokens, options = [9, 5, 6, 9] * 3, dict(seq_len=4, batch_size=1, packing="greedy")
    state = Loader(corpus_of(tokens, eos_id=9), **options).state_dict()
    with pytest.raises(StateError, match=r"boundary rule.*leave bos_id out"):
        Loader(corpus_of(tokens, **BOTH), **options).load_state_dict(state)


def test_eos_id_alone_gets_a_hint(corpus_of):
    with pytest.warns(UserWarning, match="always comes twice.*bos_id=9 and eos_id=9"):
        Loader(corpus_of([9, 5, 6, 9] * 9, eos_id=9), seq_len=4, batch_size=1, packing="greedy")
