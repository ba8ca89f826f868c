"""`tokenfeed inspect` and `tokenfeed verify`."""

import json

import pytest

from support import shards
from support.helpers import TOKENFEED, cli, contents_of, run, written
from tokenfeed import ShardError


def test_counts_lengths_and_packings(tmp_path):
    tokens = [id for document in shards.counting_documents([1, 3, 4, 6]) for id in document]
    path = shards.llmc(tmp_path / "a.bin", tokens)
    report = json.loads(cli("inspect", path, "--eos-id", 2, "--seq-len", 4, "--json"))
    expected = dict(format="llmc", dtype="uint16", shards=1, tokens=14, documents=4, longest=6)
    assert report.items() >= expected.items()
    buckets = [(1, 1, 1), (2, 2, 0), (3, 4, 2), (5, 8, 1)]
    assert [tuple(bucket.values()) for bucket in report["histogram"]] == buckets
    keys = ("rows", "fill", "truncated_tokens", "dropped_tokens")
    found = {
        (row["packing"], row["overflow"]): [row[k] for k in keys] for row in report["packings"]
    }
    assert found["concat", "split"] == found["greedy", "split"] == [4, 14 / 16, 0, 0]
    assert found["best_fit", "truncate"] == [3, 1, 2, 0]
    assert found["single", "drop"] == [3, 8 / 12, 0, 6]
    printed = cli("inspect", path, "--eos-id", 2, "--seq-len", 4, "--show", 2)
    assert all(words in printed for words in ("3 to 4", "87.50%", "11 12 2"))


def test_the_cuts_of_dense_are_counted(tmp_path):
    tokens = [id for document in shards.counting_documents([6, 6, 4]) for id in document]
    options = [shards.llmc(tmp_path / "a.bin", tokens), "--eos-id", 2, "--seq-len", 8, "--lanes", 4]
    dense = json.loads(cli("inspect", *options, "--json"))["packings"][-1]
    assert [dense[key] for key in ("packing", "rows", "fill", "cuts")] == ["dense", 2, 1, 1]
    assert "dense makes 1 cut(s)" in cli("inspect", *options)


def test_a_corpus_without_documents(tmp_path):
    printed = cli("inspect", shards.llmc(tmp_path / "a.bin", [7, 8]), "--seq-len", 4, "--show", 5)
    assert all(words in printed for words in ("--eos-id", "50.00%", "7 8"))


def test_documents_are_shown_as_plain_text(tmp_path):
    record = {"prompt": "[red]é\x1b[2J\n", "completion": "\x9b\u202e[/x]\a"}
    (tmp_path / "in").write_text(json.dumps(record))
    cli("prepare", tmp_path / "in", "--out", tmp_path / "out", "--tokenizer", "bytes")
    lines = cli("inspect", tmp_path / "out", "--show", 3).splitlines()[-2:]
    assert [line.partition(":")[2].strip() for line in lines] == [
        r"[red]é\x1b[2J\n",
        r"\x9b\u202e[/x]\x07<eos>",
    ]


def test_pairs_are_shown_by_side(tmp_path):
    written(tmp_path, ([1, 2], [1, 3, 4], 1))
    report = json.loads(cli("inspect", tmp_path, "--show", 1, "--seq-len", 2, "--json"))
    assert [part["text"] for part in report["shown"][0]] == ["1", "2", "3 4"]
    assert [row["rows"] for row in report["packings"]] == [1, 0, 0, 0]


@pytest.mark.parametrize("format", ["megatron", "llmc", "raw"])
def test_verify_finds_a_flipped_bit_in_any_file(tmp_path, format):
    written(tmp_path, ([1, 2], [0, 1]), ([3, 4], [0, 0.5]), format=format, shard_tokens=2)
    assert "6 match" in cli("verify", tmp_path)
    for name, content in contents_of(tmp_path).items():
        if name != "tokenfeed.json":
            (tmp_path / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
            assert f"{name}: its checksum" in cli("verify", tmp_path, status=1)
            (tmp_path / name).write_bytes(content)


def test_verify_reports_every_damaged_shard(tmp_path):
    shards.megatron(tmp_path / "0", [[1, 2], [3], [4]], "int16", offsets=[0, 2, 6])
    shards.megatron(tmp_path / "1", [[1, -2]], "int16")
    shards.megatron(tmp_path / "2", [[1, 9]], "int16")
    shards.megatron(tmp_path / "3", [[1, 8]], "int16")
    done = run(TOKENFEED, "verify", tmp_path, "--vocab-size", 9)
    assert (done.returncode, "3 fault(s) in 4" in done.stdout) == (1, True)
    for fault in ("0.idx: sequence 0", "1.bin: token 1 has id -2", "2.bin: token 1 has id 9"):
        assert fault in done.stderr
    assert "from 1 to 8" in cli("verify", tmp_path / "3")


def test_each_side_of_the_pairs_has_its_lengths(tmp_path):
    written(tmp_path, ([5, 6, 2], [5, 2], 1), ([5, 6, 7, 8, 2], [5, 6, 9, 2], 2))
    sides = json.loads(cli("inspect", tmp_path, "--json"))["sides"]
    assert {side: list(lengths.values()) for side, lengths in sides.items()} == {
        "prompt": [1, 2, 1.5],
        "chosen": [3, 5, 4],
        "rejected": [2, 4, 3],
    }
    assert "3 to 5, mean 4.0" in cli("inspect", tmp_path)


@pytest.mark.parametrize("name", ["data.jsonl", "proteins.fasta"])
def test_raw_data_is_pointed_to_prepare(tmp_path, name):
    (tmp_path / name).write_text('{"text": "a"}')
    with pytest.raises(ShardError, match="run `tokenfeed prepare`"):
        cli("inspect", tmp_path / name)
