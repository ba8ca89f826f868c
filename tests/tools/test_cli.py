import importlib.metadata
import json

import pytest

from support import shards
from support.helpers import TOKENFEED, cli, run
from tokenfeed import ConfigError


def bench(*arguments):
    return cli("bench", "--seconds", "0.05", *arguments)


def test_the_built_in_corpus_needs_no_arguments():
    printed = bench()
    assert all(words in printed for words in ("tokens/s", "row fill", "SIMD path", "best_fit"))


@pytest.mark.parametrize(
    ("options", "packing", "fill"),
    [
        ([], "concat", 1),
        (["--eos-id", 2], "best_fit", 0.75),
        (["--bos-id", 5, "--packing", "single"], "single", 0.375),
        (["--blocks"], "concat", 1),
        (["--eos-id", 2, "--blocks", "--world-size", 3], "dense", 1),
        (["--eos-id", 2, "--lanes", 2], "dense", 1),
    ],
)
def test_json_counts_only_real_tokens(tmp_path, options, packing, fill):
    shards.llmc(tmp_path / "a{0}[b].bin", [5, 6, 2] * 16)
    report = json.loads(bench(tmp_path / "*.bin", "--seq-len", 8, "--json", *options))
    assert (report["corpus_tokens"], report["packing"], report["row_fill"]) == (48, packing, fill)
    assert report["tokens"] == report["batches"] * 64 * fill
    assert report["tokens_per_second"] == pytest.approx(report["tokens"] / report["seconds"])


def test_blocks_are_named_and_need_shuffling(tmp_path):
    path = shards.llmc(tmp_path / "a.bin", [5, 6, 2] * 16)
    printed = bench(path, "--eos-id", 2, "--packing", "dense", "--world-size", 1024)
    assert "shuffled by blocks, as rank 0 of 1,024" in " ".join(printed.split())
    with pytest.raises(ConfigError, match="can't go with --no-shuffle"):
        bench(path, "--blocks", "--no-shuffle")


def test_an_error_is_one_message_and_a_failing_status(tmp_path):
    path = shards.llmc(tmp_path / "[a].bin", [1, 2, 3], magic=7)
    done = run(TOKENFEED, "bench", path)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"ShardError: {path}: the magic number is 7")
    assert len(done.stderr.splitlines()) == 1


def test_help_and_version():
    assert cli("--version") == f"tokenfeed {importlib.metadata.version('tokenfeed')}\n"
    for command in ([], ["prepare"], ["bench"]):
        printed = cli(*command, "-h")
        assert "--help" in printed
        assert "bool" not in printed
