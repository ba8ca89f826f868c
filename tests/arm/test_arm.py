"""The core, built for aarch64 and run under qemu, gives the golden order."""

import hashlib
import itertools
import json
import subprocess

import pytest

from contract.test_golden import EPOCHS, large  # noqa: F401
from contract.test_golden_blocks import BLOCK_EPOCHS
from support import model, shards
from support.helpers import run
from tokenfeed._tools import synthetic

PACKINGS = ["concat", "greedy", "best_fit", "single", "dense"]


@pytest.fixture(scope="module")
def order():
    build = shards.ROOT / "build" / "aarch64"
    settings = dict(
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_CXX_COMPILER="aarch64-linux-gnu-g++",
        CMAKE_BUILD_TYPE="Release",
        TOKENFEED_PROGRAM="print_order",
        TOKENFEED_LINK_FLAGS="-static",
    )
    options = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", shards.ROOT, "-B", build, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)

    def rows(path, packing, *numbers):
        arguments = [path, PACKINGS.index(packing), *map(int, numbers)]
        done = run(
            "qemu-aarch64", build / "print_order", *arguments, env={"TOKENFEED_SIMD": "neon"}
        )
        assert done.returncode == 0, done.stderr
        lines = [list(map(int, line.split())) for line in done.stdout.splitlines()]
        return [(line[0], list(zip(line[1::2], line[2::2], strict=True))) for line in lines]

    return rows


@pytest.mark.parametrize(("packing", "shuffle", "seq_len", "digest"), EPOCHS)
def test_the_golden_epochs(order, large, packing, shuffle, seq_len, digest):  # noqa: F811
    rows = [pieces for _, pieces in order(large[0].shards[0].path, packing, shuffle, seq_len, 0)]
    assert hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize(("packing", "shuffle", "seq_len", "lanes", "digest"), BLOCK_EPOCHS)
def test_the_golden_epochs_of_blocks(order, large, packing, shuffle, seq_len, lanes, digest):  # noqa: F811
    path = large[0].shards[0].path
    rows = [pieces for _, pieces in order(path, packing, bool(shuffle), seq_len, lanes or 1)]
    assert hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16] == digest


def test_scanning_with_neon_and_blending(order, tmp_path):
    tokens = synthetic.documents(50_000, mean_length=60, vocab_size=999).tolist()
    data = model.Data(tokens, [0, *(at + 1 for at, id in enumerate(tokens) if id == 2)])
    path, options = (
        shards.llmc(tmp_path / "a.bin", tokens),
        dict(overflow="split", shuffle=True, seed=7),
    )
    expected = model.epoch_rows(data, 1, seq_len=128, packing="best_fit", **options)
    assert [pieces for _, pieces in order(path, "best_fit", True, 128, 0)] == expected
    turns = itertools.islice(model.blend_turns({"0": 1, "1": 2, "2": 5}, 7), 1000)
    blended = order(path, "concat", True, 128, 0, 2**45, 2 * 2**45, 5 * 2**45)
    assert [str(source) for source, _ in blended] == list(turns)
