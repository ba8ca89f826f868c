"""Order 2: its arguments, how well it shuffles and packs, and what each rank reads."""

import itertools
import os
from collections import Counter

import numpy as np
import pytest
import torch

from support import shards
from support.helpers import (
    counts_reads,
    documents,
    firsts,
    geometry,
    plain,
    reads_of,
    rows,
    sparse,
    take,
    written,
)
from tokenfeed import Blend, ConfigError, Corpus, Loader, ShardError, StateError
from tokenfeed._base import check
from tokenfeed._position.seal import seal, unseal
from tokenfeed._tools import synthetic


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([7, 2, 3, 1, 5, 2], [[7, 3], [5, 2, 2, 1]]),  # One piece closes a row, if one can.
        ([4, 1, 3, 2, 4, 3, 3], [[4, 3, 3], [4, 3, 2, 1]]),  # Or two, as even as possible.
        ([6, 1, 1, 2, 5, 5], [[6, 2, 1, 1], [5, 5]]),  # Or three.
        ([8, 7, 5], [[8, 2], [7, 3]]),  # Or one is cut, so that its tail closes a row too.
        ([8, 7, 4, 1], [[8, 2], [5, 4, 1]]),  # Or else the longest.
        ([23, 7], [[10], [10], [7, 3]]),
    ],
)
def test_dense_fills_rows_of_ten(corpus_of, lengths, expected):
    loader = Loader(
        corpus_of(*shards.counting_documents(lengths)),
        seq_len=10,
        batch_size=len(expected),
        packing="dense",
    )
    found = [[piece.length for piece in row] for row in loader.explain(0)]
    assert sorted(found) == sorted(expected)


def test_a_cut_document_keeps_its_target_and_counts_as_a_cut(corpus_of):
    corpus = corpus_of([11, 12, 2], [21, 22, 2], [31, 2])
    fields = ("input_ids", "targets", "position_ids")
    loader = Loader(corpus, seq_len=4, batch_size=2, packing="dense", fields=fields)
    assert plain(next(loader)) == {
        "input_ids": [[11, 12, 2, 31], [21, 22, 2, 2]],
        "targets": [[12, 2, -100, 2], [22, 2, -100, -100]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 2, 0]],
    }
    assert loader.audit()["data"]["cuts"] == 1


def cuts_in_100_documents(corpus, seq_len):
    """In full-sized blocks, without the cut at each block's edge."""
    cuts = Loader(corpus, seq_len=seq_len, batch_size=1, packing="dense").audit()["data"]["cuts"]
    return 100 * max(cuts - corpus.num_tokens // 2**19, 0) / corpus.num_documents


def test_dense_cuts_few_documents(tmp_path):
    tokens = synthetic.documents(16_000_000, mean_length=700, vocab_size=50)
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", tokens), eos_id=2)
    assert cuts_in_100_documents(corpus, 2048) < 0.2 * 4 / 3


@shards.needs_samples
def test_dense_cuts_few_real_documents(tmp_path):
    # The sample fills under three blocks, so its lengths are drawn many times over.
    sample = Corpus(shards.SHARED / "data/shards/meg-gpt2-openwebtext_text_document")
    lengths = np.random.default_rng(0).choice(list(map(len, documents(sample))), 40_000)
    tokens = np.zeros(lengths.sum(), "uint8")
    tokens[lengths.cumsum() - 1] = 2
    web = Corpus(shards.llmc(tmp_path / "a.bin", tokens, "uint8"), eos_id=2)
    proteins = Corpus(shards.SHARED / "data/shards/ecoli_train_*.bin", eos_id=2)
    assert cuts_in_100_documents(web, 2048) < 10.5 * 4 / 3
    assert cuts_in_100_documents(web, 4096) < 0.8 * 4 / 3
    assert cuts_in_100_documents(proteins, 2048) < 0.05


def test_dense_needs_documents(counting):
    options = dict(seq_len=4, batch_size=1, packing="dense")
    with pytest.raises(ConfigError, match="needs documents"):
        Loader(counting(9), **options)


@pytest.mark.filterwarnings("ignore:a row is full before")
@pytest.mark.parametrize("packing", ["concat", "dense"])
def test_loss_weights_are_copied_with_their_blocks(tmp_path, packing, io):
    lengths = [3, 9, 1, 5, 4, 7] * 9
    weighted = [(ids, [id % 4 / 4 for id in ids]) for ids in shards.counting_documents(lengths)]
    written(tmp_path, *weighted, shard_tokens=50)
    options = dict(packing=packing, shuffle="blocks", fields=("targets", "loss_weights"))
    options["overflow"] = "split"
    with geometry(blocks=(20, 2, 2)):
        [batch] = Loader(Corpus(tmp_path, io=io), seq_len=6, batch_size=44, **options)
    assert batch["loss_weights"].sum() > 50
    assert batch["loss_weights"].equal((batch["targets"] % 4 / 4).float())


def test_shuffle_true_means_blocks_for_dense(corpus_of):
    corpus = corpus_of(*shards.counting_documents([3, 9, 1, 5, 4, 7] * 9))
    one, other = (
        Loader(corpus, seq_len=4, batch_size=2, packing="dense", shuffle=shuffle)
        for shuffle in (True, "blocks")
    )
    assert (one.state_dict(), firsts(one)) == (other.state_dict(), firsts(other))
    assert one.state_dict()["order"]["shuffle"] == "blocks"


def test_a_state_has_the_keys_of_order_1(counting):
    old, new = (
        Loader(counting(99), seq_len=4, batch_size=2, shuffle=shuffle)
        for shuffle in (True, "blocks")
    )
    one, two = old.state_dict(), new.state_dict()
    assert (one.keys(), one["order"].keys()) == (two.keys(), two["order"].keys())
    assert [one["order_version"], two["order_version"]] == [1, 2]
    for loader, state in ((old, two), (new, one)):
        with pytest.raises(StateError, match="shuffle was"):
            loader.load_state_dict(state)


@pytest.mark.parametrize("options", [dict(shuffle=True), dict(packing="dense"), dict()])
def test_only_blocks_go_on_at_another_length(corpus_of, options):
    old, new = (Loader(corpus_of([5, 2]), seq_len=n, batch_size=1, **options) for n in (4, 8))
    with pytest.raises(StateError, match="Only a run with shuffle='blocks'"):
        new.load_state_dict(old.state_dict())


def test_a_longer_row_goes_on_with_the_next_round(counting):
    with geometry(blocks=(8, 2, 4)):
        old, new, too_long = (
            Loader(
                counting(64), seq_len=n, batch_size=2, shuffle="blocks", lanes=2, fields="input_ids"
            )
            for n in (2, 3, 9)
        )
    seen = [id for batch in take(old, 5) for id in batch["input_ids"].flatten().tolist()]
    with pytest.warns(UserWarning, match="so 12 tokens .* 4 slots of padding"):
        new.load_state_dict(old.state_dict())
    assert (new.step, len(new)) == (5, 5 + 6)
    with pytest.raises(StateError, match="lies before step 5"):
        new.batch_at(4)
    rest = [
        id
        for step in range(5, 11)
        for [(_, at, n)] in new.explain(step)
        for id in range(at, at + n)
    ]
    assert (len(seen), len(rest), len({*seen, *rest})) == (20, 32, 52)
    assert len(list(new)) == 6
    assert (new.epoch, len(new)) == (1, 11)  # 22 rows of 3.
    with pytest.raises(StateError, match="hold at most 8 tokens"):
        too_long.load_state_dict(old.state_dict())


@pytest.mark.parametrize("index", range(2, 7))
@pytest.mark.parametrize("value", [0, 3, 2**31, 2**62])
def test_no_cursor_ends_in_a_signal(counting, index, value):
    loader = Loader(counting(999), seq_len=4, batch_size=2, shuffle="blocks", repeat=True)
    next(loader)
    content = unseal(loader.state_dict())
    content["sources"][0]["cursor"][index] = value
    try:
        loader.load_state_dict(seal(content))
        assert len(firsts(take(loader, 3))) == 6
    except StateError as error:
        assert "damaged" in str(error)  # noqa: PT017


def starts_at(loader, step):
    return [row[0].offset for row in loader.explain(step) if row]


@pytest.mark.parametrize(
    ("num_rows", "batch_size"), [(1000, 32), (1000, 250), (20_000, 256), (5_000_000, 256)]
)
def test_a_batch_has_as_many_topics_as_under_a_uniform_shuffle(tmp_path, num_rows, batch_size):
    corpus, topics, firsts = sparse(tmp_path / "a", num_rows * 2048), {}, []
    for shuffle, epoch in itertools.product((True, "blocks"), range(4)):
        loader = Loader(corpus, seq_len=2048, batch_size=batch_size, shuffle=shuffle)
        loader.set_epoch(epoch)
        for step in range(0, num_rows // batch_size, len(loader) // 20 + 1):
            starts = starts_at(loader, step)
            found = {100 * start // corpus.num_tokens for start in starts}
            topics.setdefault(shuffle, []).append(len(found))
        if shuffle == "blocks":
            firsts.append(set(starts_at(loader, 0)))
    assert max(len(a & b) for a, b in itertools.combinations(firsts, 2)) < 0.4 * batch_size
    assert np.mean(topics["blocks"]) > 0.95 * np.mean(topics[True])


def test_rows_blocks_and_lanes_are_evenly_shuffled(tmp_path):
    loader = Loader(sparse(tmp_path / "a", 2**33), seq_len=2048, batch_size=1, shuffle="blocks")
    starts = []
    for epoch in range(1600):
        loader.set_epoch(epoch)
        starts += starts_at(loader, 0)
    # Each is 4 bits of the first row's stretch, block and row in that. The bounds are five sigma.
    # A stretch's last block, its tail, never comes first.
    for shift, size in ((29, 16), (23, 16), (19, 15), (15, 16), (11, 16)):
        counts, mean = Counter(start >> shift & 15 for start in starts), 1600 / size
        assert sum((counts[i] - mean) ** 2 / mean for i in range(size)) < 15 + 5 * 30**0.5


@pytest.mark.parametrize(
    ("world_size", "batch_size", "most"),
    [(8, 4, 1), (24, 1, 2), (96, 4, 1.2), (768, 4, 1.5), (1024, 4, 1)],
)
def test_a_rank_stays_with_few_blocks(tmp_path, world_size, batch_size, most):
    """`most` is how many blocks it touches in a round, for each block's worth of its rows."""
    corpus = sparse(tmp_path / "a", 2**33)
    options = dict(seq_len=2048, shuffle="blocks", batch_size=batch_size, world_size=world_size)
    loader = Loader(corpus, rank=5, **options)
    steps = range(12 * 1024 // (world_size * batch_size))
    blocks = {start >> 19 for step in steps for start in starts_at(loader, step)}
    assert len(blocks) <= most * 1024 / world_size


def test_no_rank_has_only_one_source_of_a_blend(tmp_path):
    corpus = sparse(tmp_path / "a", 2**33)
    blend = Blend({"a": (corpus, 3), "b": (corpus, 1)})
    for rank in (0, 31, 63):
        options = dict(seq_len=2048, shuffle="blocks", num_batches=100, rank=rank, world_size=64)
        sources = rows(blend, "source_ids", batch_size=4, **options)
        assert 0.15 < np.mean(sources) < 0.35


@counts_reads
@pytest.mark.parametrize("packing", ["concat", "dense"])
def test_pread_takes_a_block_in_one_read(tmp_path, packing):
    tokens = synthetic.documents(4 * 2**19, mean_length=700, vocab_size=50)
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", tokens), eos_id=2, io="pread")
    options = dict(packing=packing, isolate=True, shuffle="blocks", rank=1, world_size=4)
    loader = Loader(corpus, seq_len=2048, batch_size=2, **options)
    calls, size = reads_of(lambda: list(loader))
    assert calls < 10  # For 4 blocks and 256 rows.
    assert size < 1.05 * 2 * loader.stats()["tokens"]


def test_a_changed_file_is_an_error_and_the_position_stays(tmp_path, io):
    path = shards.llmc(tmp_path / "a.bin", synthetic.documents(9999, mean_length=9, vocab_size=50))
    os.utime(path, (0, 0))
    loader = Loader(
        Corpus(path, eos_id=2, io=io), seq_len=8, batch_size=2, packing="dense", shuffle=True
    )
    expected = loader.batch_at(0)["input_ids"]
    os.utime(path)
    with pytest.raises(ShardError, match="changed"):
        next(loader)
    os.utime(path, (0, 0))
    assert torch.equal(next(loader)["input_ids"], expected)


def test_more_blocks_than_memory_holds_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "MEMORY", 2**30)
    corpus = sparse(tmp_path / "a", 2**33, io="pread")
    options = dict(seq_len=2048, batch_size=1, shuffle="blocks", num_batches=1)
    with pytest.raises(ConfigError, match="lower lanes from 1,024"):
        next(Loader(corpus, **options))
    assert len(list(Loader(corpus, lanes=256, **options))) == 1
    assert len(list(Loader(corpus, rank=0, world_size=4, **options))) == 1
