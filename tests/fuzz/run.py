"""Runs every fuzzer at once: run.py BUILD_FOLDER SECONDS. The Python ones call back here."""

import gc
import os
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from types import FunctionType

import atheris
import numpy as np

from support import fuzz_targets, fuzz_texts, shards
from support.helpers import written

TARGETS = fuzz_targets.TARGETS | fuzz_texts.TARGETS


def instrument():
    """Atheris's own import hook misses an editable install."""
    for found in gc.get_objects():
        if type(found) is FunctionType and str(found.__module__).startswith("tokenfeed"):
            atheris.instrument_func(found)


def native_seeds(folder):
    """By fuzzer; the first byte of each is as tests/native/fuzz.cpp reads it."""
    tokens, parts = [5, 6, 2, 7, 2, 2], [[2] * 20, [], [2] * 44]
    np.save(folder / "a.npy", np.array(tokens, "u2").reshape(2, 3))
    files = [
        shards.llmc(folder / "a", tokens),
        shards.litpkds(folder / "b", tokens),
        folder / "a.npy",
    ]
    headers = [bytes([mark]) + path.read_bytes() for path in files for mark in (0, 128)]
    headers += [b"\1" + shards.offset_table([b"abcd", b"", b"ef"]), b"\x80" + bytes(range(64))]
    shards.megatron(folder / "c", parts, documents=[0, 2, 3])
    shards.fairseq(folder / "d", parts)
    written(folder / "e", ([1] * 3, [1] * 5, 1), ([1] * 50, [1] * 6, 2))
    indexes = [b"\0" + (folder / name).read_bytes() for name in ("c.idx", "d.idx")]
    indexes += [b"\1" + struct.pack("<5Q", 3, 20, 20, 41, 64), b"\2" + b"\0\1" * 32]
    indexes += [
        b"\3" + np.ones(64, "f4").tobytes(),
        b"\4" + next(folder.glob("e/*.pairs")).read_bytes(),
    ]
    indexes.append(b"\5" + struct.pack("<4Q", 3, 20, 41, 63))
    header = struct.pack("<8sIIqqQQQI", b"TFINDEX", 1, zlib.crc32(b"\2" * 384), 2, 0, 128, 64, 2, 0)
    indexes.append(b"\6" + header + struct.pack("<I2Q", zlib.crc32(header), 3, 63))
    return {"headers": headers, "indexes": indexes}


def start(build, name, seeds, seconds):
    (corpus := build / name).mkdir(exist_ok=True)
    for i, seed in enumerate(seeds):
        (corpus / f"seed{i}").write_bytes(seed)
    program = [sys.executable, __file__, name] if name in TARGETS else [build / "fuzz"]
    limits = [f"-max_total_time={seconds}", "-timeout=20", "-max_len=4096", "-rss_limit_mb=4096"]
    with (build / f"{name}.log").open("w") as log:
        return subprocess.Popen(
            [*program, *limits, f"-artifact_prefix={build}/{name}-", corpus],
            env=os.environ | ({"FUZZ_INDEXES": "1"} if name == "indexes" else {}),
            stdout=log,
            stderr=log,
        )


def main(folder):
    if sys.argv[1] in TARGETS:
        target = TARGETS[sys.argv.pop(1)](folder)
        instrument()
        atheris.Setup(sys.argv, lambda data: target(data))
        atheris.Fuzz()
    build, seconds = Path(sys.argv[1]), sys.argv[2]
    seeds = native_seeds(folder)
    seeds |= {name: make(folder / name).seeds() for name, make in TARGETS.items()}
    running = {name: start(build, name, seeds[name], seconds) for name in sys.argv[3:] or seeds}
    failed = False
    for name, process in running.items():
        failed |= process.wait() != 0
        print(f"{name}: {(build / f'{name}.log').read_text(errors='replace').splitlines()[-1]}")
    sys.exit(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
