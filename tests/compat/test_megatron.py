import numpy as np
import pytest
import torch

from support import megatron_model as model
from support import shards
from support.helpers import contents_of, plain, rows_of, take, written
from support.megatron_model import FIVE
from tokenfeed import ConfigError, ShardError
from tokenfeed.compat.megatron import build_loaders


def train(path, wanted=4, **options):
    defaults = dict(seq_len=4, batch_size=1, num_samples=(wanted, 0, 0), split="1", seed=42)
    return build_loaders(path, **(defaults | options))[0]


def texts(loader):
    return [[*b["tokens"][0].tolist(), int(b["labels"][0, -1])] for b in loader]


@pytest.fixture
def five(tmp_path):
    return shards.megatron(tmp_path / "five", FIVE)


@pytest.mark.parametrize(
    ("seed", "order"),
    [(42, [8, 1, 5, 0, 7, 2, 9, 4, 3, 6]), (1234, [7, 2, 9, 1, 0, 8, 4, 5, 6, 3])],
)
def test_the_reference_shuffles(tmp_path, seed, order):
    prefix = shards.megatron(tmp_path / "a", [[i] for i in range(10)])
    assert texts(train(prefix, 1, seq_len=9, seed=seed)) == [order]


def test_a_long_shuffle_is_numpys(tmp_path):
    prefix = shards.megatron(tmp_path / "a", [[i] for i in range(70_001)], "int32")
    assert np.random.RandomState(42).randint(2**32, dtype="u4") == 1608637542
    assert texts(train(prefix, 1, seq_len=70_000)) == [
        np.random.RandomState(42).permutation(70_001).tolist()
    ]


@pytest.mark.parametrize(
    ("wanted", "documents", "shuffle", "first"),
    [
        (4, "14203", "31204", [11, 12, 40, 41, 42]),
        (7, "1420331204", "1034256789", [24, 50, 51, 52, 53]),
        (9, "3100224431", "0185347962", [40, 41, 42, 43, 44]),
    ],
)
def test_the_reference_arrays(five, wanted, documents, shuffle, first):
    stream = [token for i in documents for token in FIVE[int(i)]]
    expected = [stream[4 * int(i) :][:5] for i in shuffle]
    assert (texts(train(five, wanted)), expected[0]) == (expected, first)


def test_the_reference_blend(tmp_path):
    data = [[[100 * source + id for id in sequence] for sequence in FIVE] for source in range(3)]
    a, b, c = (shards.megatron(tmp_path / str(i), source) for i, source in enumerate(data))
    each = [model.samples(source, n, 4, 42) for source, n in zip(data, (3, 6, 4), strict=True)]
    turns = zip("1201210121", "0001121324", strict=True)
    expected = [each[int(source)][int(item)] for source, item in turns]
    assert texts(train(["0.2", a, 0.5, b, 0.3, c], 10)) == expected


@pytest.mark.parametrize(
    ("split", "count", "edges"), [("1,1,1", 10, [0, 3, 7, 10]), ("969,30,1", 150, [0, 145, 150])]
)
def test_the_reference_splits(tmp_path, split, count, edges, recwarn):
    prefix = shards.megatron(tmp_path / "a", [[i, i] for i in range(count)])
    loaders = build_loaders(
        prefix, seq_len=1, batch_size=1, num_samples=[None] * 3, split=split, seed=0
    )
    found = [sorted({row[0] for row in texts(loader)}) for loader in loaders if loader]
    assert [0, *(part[-1] + 1 for part in found)] == edges
    assert ["test split has no tokens" in str(w.message) for w in recwarn] == [True] * (
        4 - len(edges)
    )


def test_the_reference_masks_and_positions(tmp_path):
    prefix = shards.megatron(tmp_path / "a", [[5, 6, 0, 7, 8, 0, 9]])
    batch = next(train(prefix, 1, seq_len=6, eod_id=0, reset_position_ids=True, eod_mask_loss=True))
    assert plain(batch) == {
        "tokens": [[5, 6, 0, 7, 8, 0]],
        "labels": [[6, 0, 7, 8, 0, 9]],
        "loss_mask": [[1, 1, 0, 1, 1, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 2]],
    }
    assert [value.dtype for value in batch.values()] == [
        torch.int64,
        torch.int64,
        torch.float32,
        torch.int64,
    ]


@pytest.mark.parametrize("seed", range(30))
def test_random_cases_are_the_models(tmp_path, seed):
    data, weights, path, options = model.random_case(seed, tmp_path)
    splits = model.splits(data, weights, **options)
    expected = [
        rows if rows is None else [model.fields(row, **options) for row in rows] for rows in splits
    ]
    model.check_loaders(path, options, expected)


def test_without_weights_or_a_size_every_sample_comes_once(five, tmp_path):
    other = [[id + 100 for id in sequence] for sequence in FIVE * 3]
    found = texts(train([five, shards.megatron(tmp_path / "b", other)], None))
    assert sorted(found) == sorted(
        model.samples(FIVE, None, 4, 42) + model.samples(other, None, 4, 42)
    )


def test_a_loop_continues_and_one_after_the_end_starts_again(five):
    whole = rows_of(train(five, 9), "tokens")
    loader = train(five, 9, consumed_samples=3)
    assert rows_of([*take(loader, 2), *loader], "tokens") == rows_of(loader, "tokens") == whole[3:]
    assert next(loader, None) is None


def test_nothing_is_written_unless_a_cache_is_named(five, tmp_path):
    before = contents_of(tmp_path)
    assert len(texts(train(five))) == 5
    assert contents_of(tmp_path) == before


def test_the_cache_is_used_checked_and_keyed_on_content(five, tmp_path, monkeypatch):
    cache, expected = tmp_path / "cache", texts(train(five, 9))
    assert texts(train(five, 9, cache_dir=cache)) == expected
    [path] = cache.iterdir()
    with monkeypatch.context() as patch:
        patch.delattr("tokenfeed._core.build_megatron_order")
        assert texts(train(five, 9, cache_dir=cache)) == expected
    for damaged in (b"\1" + path.read_bytes()[1:], b""):
        path.write_bytes(damaged)
        assert texts(train(five, 9, cache_dir=cache)) == expected
    shards.megatron(five, FIVE[::-1])
    assert texts(train(five, 9, cache_dir=cache)) == model.samples(FIVE[::-1], 9, 4, 42)
    with pytest.warns(UserWarning, match="without the cache"):
        assert len(train(five, 9, cache_dir=path / "under a file")) == 10


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "0,0,0"}, "^split must .*'0,0,0'"),
        ({"split": "1,1,1,1"}, "^split must .*'1,1,1,1'"),
        ({"split": "1,99"}, "training split has no tokens"),
        ({"num_samples": 4}, "num_samples"),
        ({"num_samples": (2**50, 0, 0)}, "Ask for fewer"),
        ({"consumed_samples": 5}, "only 5 samples"),
        ({"eod_mask_loss": True}, "eod_id"),
        ({"seed": -1}, "seed"),
        ({"rank": 0}, "world_size"),
    ],
)
def test_bad_arguments(five, options, cause):
    with pytest.raises(ConfigError, match=cause):
        train(five, **options)


def test_bad_data(five, tmp_path):
    for path in ([], [0, five], [1, five, five], [1, five, 2]):
        with pytest.raises(ConfigError, match="data_path"):
            train(path)
    with pytest.raises(ShardError, match=r"a\.idx: sequence 0"):
        train(shards.megatron(tmp_path / "a", [[1, 2], [3], [4]], offsets=[0, 2, 6]))
    written(tmp_path / "b", ([1, 2], [0, 1]))
    with pytest.raises(ShardError, match="loss weights"):
        train(tmp_path / "b")


def test_a_source_that_has_no_samples_for_its_weight_is_named(five, tmp_path):
    short = shards.megatron(tmp_path / "short", [[5, 6]])
    with pytest.raises(ConfigError, match=r"short\.bin: .*weight is too small"):
        list(train([1e-300, short, 1e300, five]))
