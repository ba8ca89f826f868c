"""Pins order version 2 and state version 2. Users' checkpoints depend on these values: if a test
here fails, the change is wrong. Only which rank gets which row of a global batch may change, so
batches are of one row, or are sorted."""

import json

import numpy as np
import pytest

from contract.test_golden import (
    DOCUMENTS,
    as_released,
    assert_pinned,
    digest_of,
    large,  # noqa: F401
    pieces_at,
)
from support import blocks_model, model, shards
from support.helpers import firsts, sparse, take
from tokenfeed import Blend, Corpus, Loader, MaskedLM

STATES = shards.FIXTURES / "states_v2.json"


def source_of(data, epoch, seq_len, packing, shuffle, lanes):
    order = dict(seq_len=seq_len, packing=packing, shuffle=shuffle, seed=7, name="data")
    return blocks_model.Source(data, share=lanes, sizes=blocks_model.Sizes(), epoch=epoch, **order)


@pytest.mark.parametrize(
    ("packing", "shuffle", "expected"),
    [
        ("concat", "blocks", [18, 10, 34, 26, 42, 18, 34, 10, 42, 26]),
        ("dense", "blocks", [32, 13, 23, 41, 28, 32, 23, 13, 28, 41]),
        ("dense", False, [32, 23, 41, 13, 28, 32, 23, 41, 13, 28]),
    ],
)
def test_the_first_token_of_each_row_in_two_epochs(corpus_of, packing, shuffle, expected):
    options = dict(seq_len=8, batch_size=1, packing=packing, shuffle=shuffle, seed=7)
    loader = Loader(corpus_of(*DOCUMENTS), **options)
    assert firsts([*loader, *loader]) == expected


BLOCK_EPOCHS = [
    ("concat", "blocks", 20_000, 32, "c28ab2a560ded0ad"),
    ("dense", "blocks", 30_000, 32, "42e11de028089c35"),
    ("dense", "blocks", 50_000, 5, "dc57feb16cdf955a"),
    ("dense", False, 50_000, None, "ef36bf3df8df7df0"),
]


@pytest.mark.parametrize(("packing", "shuffle", "seq_len", "lanes", "digest"), BLOCK_EPOCHS)
def test_a_whole_epoch_of_many_rounds(large, packing, shuffle, seq_len, lanes, digest):  # noqa: F811
    corpus, data = large
    source = source_of(data, 1, seq_len, packing, shuffle, lanes)
    options = dict(seq_len=seq_len, packing=packing, shuffle=shuffle, seed=7, lanes=lanes)
    loader = Loader(corpus, batch_size=1, **options)
    loader.set_epoch(1)
    found = [pieces_at(loader, step)[0] for step in range(len(loader))]
    assert_pinned(found, digest, source.rest_of_epoch)


@pytest.mark.parametrize(
    ("tokens", "seq_len", "lanes", "grid", "digest"),
    [
        # Too many blocks and rows for a table.
        (5_000_000_001, 100, 2, (2, 5242), "6929e80b1a1fc7b6"),
        (5_000_000_001, 2048, 1024, (1024, 256), "d4495fbe99750bc1"),
        (1_200_000_000, 2048, 1024, (1024, 71), "004caa663075d181"),
        (100_000_000, 2048, 1024, (128, 64), "9a72638430843e1f"),
        (10_000_000, 2048, 1024, (64, 77), "c808bba9a6137c92"),
        (2_000_000, 2048, 1024, (8, 123), "6e4f2e78bc75917a"),
        (5_000_000_001, 131_072, 1024, (256, 16), "0b89e1d1df1adfde"),
    ],
)
def test_the_last_rounds_of_corpora_of_many_sizes(tmp_path, tokens, seq_len, lanes, grid, digest):
    source = source_of(model.Data(range(tokens), []), 0, seq_len, "concat", "blocks", lanes)
    rounds = source.epoch_rounds()
    assert source.grid == (seq_len, *grid)
    expected = [row for last in rounds[-2:] for row in source.round_rows(*last)]
    options = dict(seq_len=seq_len, shuffle="blocks", seed=7, lanes=lanes)
    loader = Loader(sparse(tmp_path / "a", tokens), batch_size=1, **options)
    steps = range(len(loader) - len(expected), len(loader))[:: len(expected) // 300]
    found = [pieces_at(loader, step)[0] for step in steps]
    assert found == expected[:: steps.step]
    assert digest_of(found) == digest


@pytest.mark.parametrize(
    ("weights", "lanes"),
    [([99, 1], [1024, 64]), ([5, 3, 2], [512, 512, 256]), ([81] + [1] * 19, [1024] + [32] * 19)],
)
def test_the_lanes_of_each_source_of_a_blend(tmp_path, weights, lanes):
    corpus = sparse(tmp_path / "a", 2**33)
    blend = Blend({str(i): (corpus, weight) for i, weight in enumerate(weights)})
    loader = Loader(blend, seq_len=2048, batch_size=1000, shuffle="blocks")
    loader.seek(1)
    sources = json.loads(loader.state_dict()["position"])["sources"]
    assert [source["cursor"][5] for source in sources] == lanes


def test_short_documents_in_full_sized_blocks(tmp_path):
    lengths = [1 + model.below(2, i, 2 ** (6 + i % 7)) for i in range(2500)]
    data = model.Data.of([[0] * length for length in lengths])
    corpus = Corpus(shards.megatron(tmp_path / "a", [[0] * n for n in lengths], "uint8"))
    loader = Loader(corpus, seq_len=2048, batch_size=1000, packing="dense")
    found = [row for row in pieces_at(loader, 0) if row]
    source = source_of(data, 0, 2048, "dense", False, 1)
    assert_pinned(found, "e48c9a30a5b648cc", source.rest_of_epoch)


def loaders_of_the_fixture(tmp_path):
    tokens = np.arange(60_000) % 50_000 + 3
    tokens[np.cumsum([1 + model.below(3, i, 12) for i in range(8000)])] = 2
    scanned = Corpus(shards.llmc(tmp_path / "scanned.bin", tokens), eos_id=2)
    stored = Corpus(shards.megatron(tmp_path / "stored", DOCUMENTS))
    blend = Blend({"scanned": (scanned, 0.7), "stored": (stored, 0.3)})
    options = dict(batch_size=4, shuffle="blocks", seed=7, fields=("input_ids", "labels"))
    masking = MaskedLM(1, (3, 9), [2])
    return {
        "finite": Loader(scanned, seq_len=8, **options),
        # This run began with other weights, lanes and seq_len, and a third source.
        "blend": Loader(blend, seq_len=12, packing="dense", lanes=16, transform=masking, **options),
    }


@pytest.mark.parametrize("name", ["finite", "blend"])
def test_a_version_2_state_resumes_to_the_same_batches(tmp_path, name):
    saved = json.loads(STATES.read_text())[name]
    loader = loaders_of_the_fixture(tmp_path)[name]
    loader.load_state_dict(saved["state"])
    batches = *take(loader, 3), loader.batch_at(saved["later_step"])
    for batch, rows in zip(batches, [*saved["next_batches"], saved["later_batch"]], strict=True):
        assert sorted(as_released([batch], rows)) == rows
