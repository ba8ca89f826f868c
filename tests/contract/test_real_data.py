"""Public sample files, where they lie beside the checkout."""

from collections import Counter

import numpy as np
import pytest

from support.helpers import rows_of, take
from support.shards import SHARED, needs_samples
from tokenfeed import Corpus, Loader

pytestmark = needs_samples
FOLDER = SHARED / "data" / "shards"
WEB = "meg-gpt2-openwebtext_text_document"
PACKINGS = ["concat", "greedy", "best_fit", "single"]


@pytest.fixture(params=["proteins", "web"])
def sample(request):
    """A corpus, and its documents as read without tokenfeed."""
    if request.param == "web":
        tokens = np.fromfile(FOLDER / f"{WEB}.bin", "<u2")
        ends = np.cumsum(np.fromfile(FOLDER / f"{WEB}.idx", "<i4", 1000, offset=34))
        return Corpus(FOLDER / WEB), np.split(tokens, ends[:-1])
    files = sorted(FOLDER.glob("ecoli_train_*.bin"))
    tokens = np.concatenate([np.fromfile(path, "u1", offset=1024) for path in files])
    corpus = Corpus(FOLDER / "ecoli_train_*.bin", eos_id=2)
    return corpus, np.split(tokens, np.flatnonzero(tokens == 2)[:-1] + 1)


def loaders(corpus, packing, world_size, batch_size):
    options = dict(seq_len=1024, batch_size=batch_size, packing=packing, shuffle=True, pad_id=-1)
    options |= dict(overflow="split", fields=["input_ids", "cu_seqlens"])
    return [
        Loader(corpus, rank=rank, world_size=world_size, **options) for rank in range(world_size)
    ]


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_an_epoch_delivers_every_token_once(sample, packing, world_size):
    corpus, documents = sample
    runs = [np.concatenate(documents)] if packing == "concat" else documents
    expected = [run[at : at + 1024] for run in runs for at in range(0, len(run), 1024)]
    ranks = [list(loader) for loader in loaders(corpus, packing, world_size, 7)]
    assert len({len(batches) for batches in ranks}) == 1
    delivered = [
        segment
        for batches in ranks
        for batch in batches
        for segment in np.split(
            batch["input_ids"].numpy().ravel(), batch["cu_seqlens"][1:-1].tolist()
        )
        if segment[0] != -1
    ]
    assert Counter(p.tobytes() for p in delivered) == Counter(
        p.astype("i8").tobytes() for p in expected
    )


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_state_saved_on_4_ranks_resumes_on_1_2_and_3(sample, packing):
    def rest(ranks, state):
        for loader in ranks:
            loader.load_state_dict(state)
        batches = [batch for step in zip(*ranks, strict=True) for batch in step]
        return [row for row in rows_of(batches) if row[0] != -1]

    corpus, _ = sample
    saver = loaders(corpus, packing, 4, 5)[3]
    take(saver, 50)
    expected = rows_of(loaders(corpus, packing, 1, 1)[0])[1000:]
    for world_size in (1, 2, 3):
        assert rest(loaders(corpus, packing, world_size, 5), saver.state_dict()) == expected


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("name", "seq_len", "rows"),
    [("ecoli_train_*.bin", 1024, 1332), ("ecoli_train_*.bin", 4096, 333), (WEB, 2048, 668)],
)
def test_best_fit_needs_no_more_rows_than_the_reference(name, seq_len, rows, shuffle):
    corpus = Corpus(FOLDER / name, eos_id=2)
    loader = Loader(corpus, seq_len=seq_len, batch_size=1, packing="best_fit", shuffle=shuffle)
    assert len(loader) == rows


@pytest.mark.parametrize(
    ("name", "dtype", "format", "num_tokens"),
    [
        ("empty_text_sentence", None, "megatron", 0),
        ("tiny_shakespeare_train.bin", "uint16", "raw", 305_970),
        ("fineweb_val_000000.bin", None, "llmc", 4097),
        ("minimal_data.npy", None, "npy", 10_240),
    ],
)
def test_other_samples_open(name, dtype, format, num_tokens):
    (shard,) = Corpus(FOLDER / name, dtype=dtype).shards
    assert (shard.format, shard.num_tokens) == (format, num_tokens)
