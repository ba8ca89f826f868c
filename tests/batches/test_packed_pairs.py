"""Under greedy and best_fit, a pair is two neighbouring segments of one row."""

import itertools
import tempfile
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import model
from support.helpers import geometry, plain, rows_of, take, written
from tokenfeed import ContextParallel, Corpus, Loader, ShardError

PAIRS = [([5, 6, 11, 2], [5, 6, 21, 22, 2], 2, (-1.5, -2.5)), ([7, 31], [7, 41, 2], 1, (-3, -4))]
NO = -100


def loader_of(corpus, **options):
    return Loader(corpus, **dict(seq_len=16, batch_size=1, packing="greedy") | options)


@pytest.mark.parametrize("format", ["megatron", "llmc", "raw"])
def test_two_pairs_in_a_row(tmp_path, format):
    fields = ("input_ids", "labels", "position_ids", "cu_seqlens", "num_labels")
    loader = loader_of(written(tmp_path, *PAIRS, format=format), fields=fields)
    assert plain(next(loader)) == {
        "input_ids": [[5, 6, 11, 2, 5, 6, 21, 22, 2, 7, 31, 7, 41, 2, 0, 0]],
        "labels": [[NO, NO, 11, 2, NO, NO, 21, 22, 2, NO, 31, NO, 41, 2, NO, NO]],
        "position_ids": [[0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 1, 0, 1, 2, 0, 1]],
        "cu_seqlens": [0, 4, 9, 11, 14, 16],
        "num_labels": 8,
        "pair_ids": [[0, 0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 3, 3, 3, -1, -1]],
        "num_pairs": 2,
        "reference_logps": [[-1.5, -2.5], [-3, -4]],
    }
    assert loader.stats().items() >= {"rows": 1, "tokens": 14, "padding": 2}.items()


def test_a_rank_with_only_filler_has_no_pairs_but_the_global_count(tmp_path):
    batch = next(loader_of(written(tmp_path, *PAIRS), rank=1, world_size=2))
    assert (batch["num_pairs"], batch["reference_logps"].shape) == (2, (0, 2))
    assert batch["pair_ids"].tolist() == [[-1] * 16]


def shortened(lengths, seq_len, multiple):
    """The longer side gives way, one multiple at a time. In a tie the rejected side does."""
    slots = [length + -length % multiple for length in lengths]
    while sum(slots) > seq_len:
        slots[slots[1] >= slots[0]] -= multiple
    return list(map(min, lengths, slots))


@given(
    shapes=st.lists(st.tuples(st.integers(0, 4), *[st.integers(1, 9)] * 2), max_size=20),
    multiple=st.sampled_from([1, 1, 2, 3]),
    multiples=st.integers(4, 16),
    packing=st.sampled_from(["greedy", "best_fit"]),
    overflow=st.sampled_from(["truncate", "drop"]),
    shuffle=st.booleans(),
    has_logps=st.booleans(),
    ranks=st.integers(1, 3),
    batch_size=st.integers(1, 3),
)
def test_every_token_of_every_pair_is_delivered_or_counted(
    shapes, multiple, multiples, packing, overflow, shuffle, has_logps, ranks, batch_size
):
    seq_len, ids, pairs = multiple * multiples, itertools.count(1), []
    for number, (prompt_length, *lengths) in enumerate([(1, 1, 1), *shapes]):
        prompt = take(ids, prompt_length)
        sides = [prompt + take(ids, length + (not prompt)) for length in lengths]
        pairs.append((*sides, prompt_length, (-number, -0.5) if has_logps else None))
    expected, lost = [], {"truncated_tokens": 0, "dropped_tokens": 0}
    for *sides, prompt_length, logps in pairs:
        lengths = list(map(len, sides))
        kept = shortened(lengths, seq_len, multiple)
        has_no_target = min(kept) <= max(prompt_length, 1)
        if kept != lengths and (overflow == "drop" or has_logps or has_no_target):
            lost["dropped_tokens"] += sum(lengths)
            continue
        lost["truncated_tokens"] += sum(lengths) - sum(kept)
        cut = [side[:length] for side, length in zip(sides, kept, strict=True)]
        expected.append((cut, [side[max(prompt_length, 1) :] for side in cut], logps))

    options = dict(seq_len=seq_len, packing=packing, overflow=overflow, shuffle=shuffle)
    options |= dict(pad_segments_to=multiple, batch_size=batch_size, world_size=ranks)
    options["fields"] = ("input_ids", "labels", "position_ids", "attention_mask")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), geometry(8, 100):
        warnings.simplefilter("ignore", UserWarning)
        corpus = written(folder, *pairs, shard_tokens=60)
        loaders = [Loader(corpus, rank=rank, **options) for rank in range(ranks)]
        steps, audit = list(zip(*loaders, strict=True)), loaders[0].audit()["data"]
    found = []
    for step in steps:
        before = len(found)
        for batch in step:
            numbers, labels = batch["pair_ids"], batch["labels"]
            assert (numbers >= 0).equal(batch["attention_mask"])
            assert (labels[numbers < 0] == NO).all()
            for pair in range((numbers.max() + 1) // 2):
                chosen, rejected = places = [numbers == 2 * pair + side for side in (0, 1)]
                (row, first), (other_row, second) = (place.nonzero()[0] for place in places)
                assert (row, second - first) == (other_row, chosen.sum() + -chosen.sum() % multiple)
                assert batch["position_ids"][rejected].tolist() == list(range(rejected.sum()))
                sides = [batch["input_ids"][place].tolist() for place in places]
                with_loss = [labels[place & (labels != NO)].tolist() for place in places]
                logps = tuple(batch["reference_logps"][pair].tolist()) if has_logps else None
                found.append((sides, with_loss, logps))
        assert {batch["num_pairs"] for batch in step} == {len(found) - before}
    assert sorted(found) == expected
    tokens = sum(len(side) for sides, *_ in expected for side in sides)
    assert audit.items() >= {"tokens": tokens, **lost}.items()
    assert audit["rows"] * seq_len - audit["padding"] == tokens


@pytest.mark.parametrize("packing", ["greedy", "best_fit"])
def test_pairs_are_packed_as_documents_of_their_size(tmp_path, packing):
    sizes = [4 + model.below(1, i, 12) for i in range(60)]
    pairs = written(tmp_path / "a", *(([i] * 2, [i] * (n - 2), 1) for i, n in enumerate(sizes)))
    documents = written(tmp_path / "b", *([i] * n for i, n in enumerate(sizes)))
    found, expected = (loader_of(c, packing=packing, shuffle=True) for c in (pairs, documents))
    assert rows_of(found) == rows_of(expected)


@pytest.mark.parametrize("overflow", ["split", "error"])
def test_a_long_pair_is_never_split(tmp_path, overflow):
    with pytest.raises(ShardError, match=r"pair at token 0 has sides that together take 9 slots"):
        next(loader_of(written(tmp_path, *PAIRS), seq_len=8, overflow=overflow))


def test_an_excluded_pair_is_not_numbered_or_counted(tmp_path):
    corpus = written(tmp_path, *PAIRS).without([0])
    first, second = (next(loader_of(corpus, rank=rank, world_size=2)) for rank in range(2))
    assert first["pair_ids"].tolist() == [[*[-1] * 9, 0, 0, 1, 1, 1, -1, -1]]
    assert first["reference_logps"].tolist() == [[-3, -4]]
    assert first["num_pairs"] == second["num_pairs"] == 1


def test_each_slice_of_a_row_has_its_pair_ids(tmp_path):
    corpus = written(tmp_path, *PAIRS)
    slices = [ContextParallel(rank=rank, size=2, layout="zigzag") for rank in range(2)]
    loaders = [loader_of(corpus, context_parallel=each, rank=0, world_size=1) for each in slices]
    found = [rows_of(loader, "pair_ids") for loader in loaders]
    assert found == [[[0, 0, 0, 0, 3, 3, -1, -1]], [[1, 1, 1, 1, 1, 2, 2, 3]]]


def test_a_url_gives_the_same_batches(tmp_path, server):
    written(tmp_path / "pairs", *PAIRS * 20, shard_tokens=100)
    local, remote = (
        list(map(plain, loader_of(Corpus(at), packing="best_fit", rank=1, world_size=2)))
        for at in (tmp_path / "pairs", server.url("/pairs", "http"))
    )
    assert local == remote != []
