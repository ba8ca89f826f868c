"""Pins order version 1 and state version 1. Users' checkpoints depend on these values: if a test
here fails, the change is wrong. A better order needs a new, opt-in version."""

import hashlib
import itertools
import json
import os

import pytest

from support import model, shards
from support.helpers import firsts, loaded, rows, rows_of, take
from tokenfeed import Blend, Corpus, Loader, MaskedLM

DOCUMENTS = shards.counting_documents([3, 9, 1, 5, 4, 7, 2, 6])
STATES = shards.ROOT / "tests" / "fixtures" / "states_v1.json"


def pieces_at(loader, step):
    return [[(at, at + length) for _, at, length in row] for row in loader.explain(step)]


def digest_of(rows):
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def as_released(batches, released):
    """The rows' ids. Releases 0.1 and 0.2 left some rows without a mask, and those now have one.

    So a row with one label is unmasked here, unless it is among the `released` rows as it is.
    """
    found = rows_of(batches)
    for ids, labels in zip(found, rows_of(batches, "labels"), strict=True):
        selected = [slot for slot, label in enumerate(labels) if label != -100]
        if len(selected) == 1 and ids not in released:
            ids[selected[0]] = labels[selected[0]]
    return found


def assert_pinned(found, digest, modelled):
    """`modelled()` gives the rows of the plain Python model, which show where a digest differs."""
    assert found == modelled()
    assert digest_of(found) == digest


@pytest.mark.parametrize(
    ("packing", "shuffle", "expected"),
    [
        ("concat", True, [18, 42, 26, 10, 34, 18, 42, 34, 26, 10]),
        ("greedy", True, [28, 41, 32, 13, 23, 10, 13, 32, 28, 41, 23, 10]),
        ("single", True, [2, 13, 39, 32, 23, 41, 28, 2, 10, 10, 39, 28, 13, 32, 41, 23, 2, 2]),
        ("best_fit", True, [13, 41, 23, 28, 32, 28, 23, 13, 41, 32]),
        ("best_fit", False, [23, 13, 32, 28, 41, 23, 13, 32, 28, 41]),
    ],
)
def test_the_first_token_of_each_row_in_two_epochs(corpus_of, packing, shuffle, expected):
    options = dict(seq_len=8, batch_size=1, packing=packing, shuffle=shuffle, seed=7)
    loader = Loader(corpus_of(*DOCUMENTS), overflow="split", **options)
    assert firsts([*loader, *loader]) == expected


def test_the_sources_of_a_blend(counting):
    blend = Blend(
        {"web": (counting(9), 0.6), "code": (counting(9), 0.3), "maths": (counting(9), 0.1)}
    )
    sources = rows(blend, "source_ids", seq_len=1, seed=7, num_batches=40)
    assert "".join(map(str, sources)) == "1002001100102010010200010100100120001100"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Some 140M tokens, so several windows of the real size. The file is sparse."""
    lengths = [1 + model.below(1, i, 2 ** (10 + i % 9)) for i in range(5000)]
    edges = [0, *itertools.accumulate(lengths)]
    prefix = tmp_path_factory.mktemp("golden") / "large"
    shards.megatron(prefix, [[]] * len(lengths), "uint8", lengths=lengths, offsets=edges[:-1])
    os.truncate(f"{prefix}.bin", edges[-1])
    return Corpus(prefix), model.Data(range(edges[-1]), edges)


EPOCHS = [
    ("concat", True, 8192, "dddf208fcbb7a37a"),
    ("single", True, 8192, "cb703a15ff6a8427"),
    ("greedy", True, 8192, "864c8dcb7ebd07cb"),
    ("greedy", False, 8192, "9a7d9b9189003550"),
    ("best_fit", True, 50_000, "4a960666b053fce0"),
    ("best_fit", False, 50_000, "832d54c91bbeecee"),
]


@pytest.mark.parametrize(("packing", "shuffle", "seq_len", "digest"), EPOCHS)
def test_a_whole_epoch_over_several_windows(large, packing, shuffle, seq_len, digest):
    corpus, data = large
    order = dict(seq_len=seq_len, packing=packing, overflow="split", shuffle=shuffle, seed=7)
    loader = Loader(corpus, batch_size=len(Loader(corpus, batch_size=1, **order)), **order)
    loader.set_epoch(1)
    assert len(loader) == 1
    assert_pinned(pieces_at(loader, 0), digest, lambda: model.epoch_rows(data, 1, **order))


def loaders_of_the_fixture(tmp_path):
    tokens = [token for document in DOCUMENTS * 30 for token in document]
    scanned = Corpus(shards.llmc(tmp_path / "scanned.bin", tokens), eos_id=2)
    stored = Corpus(shards.megatron(tmp_path / "stored", DOCUMENTS))
    blend = Blend({"scanned": (scanned.split(1, 2)[1], 0.7), "stored": (stored, 0.3)})
    options = dict(seq_len=8, batch_size=2, shuffle=True, seed=7, fields=("input_ids", "labels"))
    return {
        "finite": Loader(scanned, **options),
        "blend": Loader(blend, packing="best_fit", transform=MaskedLM(1, (3, 9), [2]), **options),
    }


@pytest.mark.parametrize("name", ["finite", "blend"])
def test_a_version_1_state_resumes_to_the_same_batches(tmp_path, name):
    saved = json.loads(STATES.read_text())[name]
    loader = loaded(loaders_of_the_fixture(tmp_path)[name], saved["state"])
    assert as_released(take(loader, 4), saved["next_rows"]) == saved["next_rows"]
