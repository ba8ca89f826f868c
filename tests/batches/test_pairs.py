import random

import pytest

from support.helpers import geometry, plain, rows_of, take, written
from tokenfeed import Blend, ConfigError, Corpus, Loader, ShardError

PAIRS = [([5, 6, 11, 2], [5, 6, 21, 22, 2], 2), ([7, 31], [7, 41, 2], 1)]


def loader_of(corpus, **options):
    return Loader(corpus, **{"seq_len": 5, "batch_size": 2, "packing": "single", **options})


@pytest.mark.parametrize("format", ["megatron", "llmc", "raw"])
@pytest.mark.parametrize("device", [None, "meta"])
def test_every_field_comes_twice(tmp_path, format, device):
    corpus = written(tmp_path, (*PAIRS[0], (-1.5, -2.5)), (*PAIRS[1], (-3, -4)), format=format)
    fields = ("input_ids", "targets", "labels", "cu_seqlens", "num_labels")
    loader = loader_of(corpus, batch_size=3, fields=fields, device=device)
    none = [-100] * 5
    expected = {
        "chosen_input_ids": [[5, 6, 11, 2, 0], [7, 31, 0, 0, 0], [0] * 5],
        "chosen_targets": [[-100, 11, 2, -100, -100], [31, -100, -100, -100, -100], none],
        "chosen_labels": [[-100, -100, 11, 2, -100], [-100, 31, -100, -100, -100], none],
        "chosen_cu_seqlens": [0, 4, 5, 7, 10, 15],
        "chosen_num_labels": 3,
        "reference_chosen_logps": [-1.5, -3, 0],
        "rejected_input_ids": [[5, 6, 21, 22, 2], [7, 41, 2, 0, 0], [0] * 5],
        "rejected_targets": [[-100, 21, 22, 2, -100], [41, 2, -100, -100, -100], none],
        "rejected_labels": [[-100, -100, 21, 22, 2], [-100, 41, 2, -100, -100], none],
        "rejected_cu_seqlens": [0, 5, 8, 10, 15],
        "rejected_num_labels": 5,
        "reference_rejected_logps": [-2.5, -4, 0],
    }
    batch = next(loader)
    if device:
        assert (list(batch), batch["rejected_cu_seqlens"].shape) == (list(expected), (5,))
    else:
        assert plain(batch) == expected
    assert loader.stats().items() >= {"rows": 2, "tokens": 14, "padding": 16}.items()
    assert [piece[1:] for piece in loader.explain(0)[1]] == [(9, 2), (11, 3)]


def test_the_transformers_fields_come_twice_and_there_are_no_logps_unless_stored(tmp_path):
    batch = next(loader_of(written(tmp_path, *PAIRS), fields="transformers"))
    assert len(batch) == 16
    assert (batch["chosen_max_length_q"], batch["rejected_max_length_q"]) == (4, 5)


@pytest.mark.parametrize("overflow", ["split", "error"])
def test_a_long_pair_is_never_split(tmp_path, overflow):
    with pytest.raises(ShardError, match=r"pair at token 0 has a side of 5 .* can't be split"):
        next(loader_of(written(tmp_path, *PAIRS), seq_len=4, overflow=overflow))


@pytest.mark.parametrize(
    ("seq_len", "overflow", "logps", "rejected", "truncated", "dropped"),
    [
        (3, "truncate", None, [[5, 6, 21], [7, 41, 2]], 3, 0),
        (2, "truncate", None, [[7, 41]], 1, 9),
        (3, "truncate", (-1, -2), [[7, 41, 2]], 0, 9),
        (4, "drop", None, [[7, 41, 2, 0]], 0, 9),
    ],
)
def test_truncation_leaves_a_prompt_and_a_target_or_drops(
    tmp_path, seq_len, overflow, logps, rejected, truncated, dropped
):
    corpus = written(tmp_path, *((*pair, logps) for pair in PAIRS))
    loader = loader_of(corpus, seq_len=seq_len, batch_size=1, overflow=overflow)
    with pytest.warns(UserWarning, match="the pair at token 0"):
        assert rows_of(loader, "rejected_input_ids") == rejected
    tally = loader.audit()["data"]
    assert (tally["truncated_tokens"], tally["dropped_tokens"]) == (truncated, dropped)
    assert (
        tally["tokens"]
        == 14 - truncated - dropped
        == 2 * seq_len * tally["rows"] - tally["padding"]
    )


def test_pairs_stay_together_over_shards_ranks_splits_and_a_resume(tmp_path, io):
    lengths = random.Random(0)
    pairs = [
        ([i] * lengths.randint(2, 5), [i + 1000] * lengths.randint(2, 5), 1, (-i, i))
        for i in range(1, 300)
    ]
    written(tmp_path, *pairs, shard_tokens=100)
    seen = []
    for part in Corpus(tmp_path, io=io).split(2, 1):
        for rank in range(3):
            with geometry(16, 200):
                first, second = (
                    loader_of(part, shuffle=True, rank=rank, world_size=3) for _ in "12"
                )
            batches = take(first, 3)
            second.load_state_dict(first.state_dict())
            for batch in map(plain, [*batches, *second]):
                sides = [
                    [[id for id in row if id] for row in batch[f"{side}_input_ids"]]
                    for side in ("chosen", "rejected")
                ]
                logps = zip(
                    batch["reference_chosen_logps"], batch["reference_rejected_logps"], strict=True
                )
                seen += [(a, b, 1, both) for a, b, both in zip(*sides, logps, strict=True) if a]
    assert seen != pairs == sorted(seen)


def test_pairs_mix_only_with_their_like(tmp_path):
    pairs, text = written(tmp_path / "a", *PAIRS), written(tmp_path / "b", [1, 2])
    assert "chosen_targets" in next(loader_of(Blend({"a": (pairs, 1), "b": (pairs, 1)})))
    with pytest.raises(ConfigError, match="can't be blended"):
        loader_of(Blend({"a": (pairs, 1), "b": (text, 1)}))
    with pytest.raises(ShardError, match=r"holds documents, but .* holds preference pairs"):
        Corpus([tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ([1, 2], "can't hold documents"),
        (([1, 2], [1, 3], 1, (-1, -2)), "can't hold pairs with reference_logps"),
        (([1, 2], [1], 1), "followed by a completion"),
        (([1, 2], [1, 3], 1, (-1,)), "two finite numbers"),
        (([1, 2], [1, 2**16], 1), "rejected: token 1"),
    ],
)
def test_bad_pairs_are_refused(tmp_path, second, cause):
    with pytest.raises(ConfigError, match=cause):
        written(tmp_path, PAIRS[0], second)


@pytest.mark.parametrize("at", [0, 8, 12, 16, 32, 40])
def test_a_damaged_list_of_pairs_is_found(tmp_path, at):
    written(tmp_path, *PAIRS)
    [path] = tmp_path.glob("*.pairs")
    path.write_bytes(path.read_bytes()[:at] + b"\x63" + path.read_bytes()[at + 1 :])
    with pytest.raises(ShardError, match=r"\.pairs: .*damaged"):
        next(loader_of(Corpus(tmp_path)))
