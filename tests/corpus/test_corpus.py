import os
import pickle

import numpy as np
import pytest

from support import shards
from support.helpers import documents, rows
from tokenfeed import ConfigError, Corpus, Loader, ShardError


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"eos_id": 2}, [[7, 1, 8, 2], [2], [1, 9]]),
        ({"bos_id": 1}, [[7], [1, 8, 2, 2], [1, 9]]),
        ({"eos_id": 2, "bos_id": 1}, [[7, 1, 8, 2], [2], [1, 9]]),
    ],
)
def test_documents_run_across_files_and_fragments_count(tmp_path, options, expected):
    for i, part in enumerate([[7, 1], [8, 2], [2, 1], [9]]):
        shards.llmc(tmp_path / f"{i}.bin", part)
    corpus = Corpus(tmp_path, **options)
    assert documents(corpus) == expected
    assert corpus.document(-1).tolist() == [1, 9]
    assert corpus.tokens(1, 6).tolist() == [1, 8, 2, 2, 1]


def test_stored_boundaries_win_in_the_shards_that_have_them(tmp_path):
    shards.llmc(tmp_path / "1.bin", [5, 2, 6])
    shards.megatron(tmp_path / "2", [[7, 2, 8], [9]])
    shards.llmc(tmp_path / "3.bin", [4, 2])
    assert documents(Corpus(tmp_path, eos_id=2)) == [[5, 2], [6], [7, 2, 8], [9], [4, 2]]
    with pytest.raises(ConfigError, match=r"1\.bin stores no boundaries"):
        documents(Corpus(tmp_path))


@pytest.mark.parametrize("stored", [False, True])
def test_documents_far_longer_than_any_search_step(tmp_path, stored):
    lengths = [3, 65533, 1, 300_000, 1025, 2049, 65536, 2]
    expected = [[9] * (length - 1) + [2] for length in lengths]
    shards.megatron(tmp_path / "a", expected)
    options = {} if stored else {"format": "raw", "dtype": "uint16", "eos_id": 2}
    corpus = Corpus(tmp_path / "a.bin", **options)
    assert documents(corpus) == expected
    masks = rows(corpus, "attention_mask", seq_len=50_000, packing="single", overflow="split")
    assert [sum(mask) for mask in masks] == (
        [3, 50_000, 15_533, 1] + [50_000] * 6 + [1025, 2049, 50_000, 15_536, 2]
    )


@pytest.mark.parametrize("options", [{"packing": "greedy"}, {"isolate": True}])
def test_what_needs_documents_says_so(corpus_of, options):
    with pytest.raises(ConfigError, match=r"needs documents.*eos_id"):
        Loader(corpus_of([5, 6], eos_id=None), seq_len=2, batch_size=1, **options)
    with pytest.raises(ShardError, match="eos_id=50256 does not occur"):
        Loader(corpus_of([5, 6], eos_id=50256), seq_len=2, batch_size=1, **options)
    assert rows(corpus_of([5, 6], eos_id=50256), seq_len=2) == [[5, 6]]


@pytest.mark.filterwarnings("ignore:.*the documents are huge")
@pytest.mark.parametrize("head", [[], [5, 2]])
def test_a_scan_gives_up_after_2_to_the_26_tokens(tmp_path, head):
    path = shards.raw(tmp_path / "a.bin", head, "uint8")
    os.truncate(path, len(head) + 2**26)
    with path.open("ab") as file:
        file.write(b"\2")
    with pytest.raises(ShardError, match="eos_id=2 does not occur in the 67,108,864 tokens"):
        rows(Corpus(path, dtype="uint8", eos_id=2), seq_len=1024, packing="greedy")


@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_positions_beyond_32_bits(tmp_path, io):
    with (path := tmp_path / "sparse.bin").open("wb") as file:
        file.seek(2 * 2**32)
        file.write(np.array([11, 12, 13, 14], "uint16").tobytes())
    loader = Loader(Corpus(path, dtype="uint16", io=io), seq_len=4, batch_size=1)
    assert len(loader) == 2**30 + 1
    assert loader.batch_at(2**30)["input_ids"].tolist() == [[11, 12, 13, 14]]


def test_split_cuts_at_the_nearest_document_edges(tmp_path):
    expected = shards.counting_documents([4, 3, 1, 2])
    tokens = [token for document in expected for token in document]
    paths = [
        shards.llmc(tmp_path / "1.bin", tokens[:6]),
        shards.llmc(tmp_path / "2.bin", tokens[6:]),
    ]
    train, nothing, test = Corpus(paths, eos_id=2).split(5, 0, 5)
    assert (documents(train), nothing.num_tokens, documents(test)) == (
        expected[:1],
        0,
        expected[1:],
    )
    assert test.shards == [(paths[0], "llmc", 2), (paths[1], "llmc", 4)]
    assert [documents(part) for part in test.split(0.5, 0.5)] == [expected[1:2], expected[2:]]
    with pytest.raises(ShardError, match="has no tokens"):
        Loader(nothing, seq_len=2, batch_size=1)


def test_split_of_stored_documents(tmp_path):
    expected = [[1, 1], [2, 2, 2], [3], [4, 4]]
    parts = Corpus(shards.megatron(tmp_path / "a", expected)).split(2, 4, 2)
    assert [documents(part) for part in parts] == [expected[:1], expected[1:3], expected[3:]]


def test_a_part_never_sees_its_neighbour(counting):
    parts = counting(100).split(98, 1, 1)
    assert [part.num_tokens for part in parts] == [98, 1, 1]
    assert rows(parts[0], "targets", seq_len=7)[-1][-2:] == [97, -100]
    assert rows(parts[1], seq_len=2) == [[98, 0]]


@pytest.mark.parametrize("shares", [(99, 1), (), (0, 0), (1, -1), (1, float("nan")), ("9", "1")])
def test_an_empty_or_senseless_share_raises(corpus_of, shares):
    with pytest.raises(ConfigError, match="share"):
        corpus_of([5, 6, 2], [7, 8, 2]).split(*shares)


def test_a_corpus_pickles_as_paths_and_options(corpus_of):
    part = corpus_of([9] * 9999 + [2], [8] * 9999 + [2]).split(1, 1)[1]
    pickled = pickle.dumps(part)
    assert len(pickled) < 1000
    assert documents(pickle.loads(pickled)) == documents(part)
    shards.llmc(part.shards[0].path, [1, 2])
    with pytest.raises(ShardError, match="20,000 tokens when it was pickled"):
        pickle.loads(pickled)
