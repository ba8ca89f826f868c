import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from support import shards
from support.helpers import run, run_python
from support.shards import ROOT

ON_ARM = platform.machine() == "aarch64"
HAS_AVX2 = "avx2" in Path("/proc/cpuinfo").read_text().split()
PATHS = ["neon"] * ON_ARM + ["avx2"] * HAS_AVX2 + ["scalar"]


@pytest.mark.parametrize(
    ("compiler", "emulator", "paths"),
    [("g++", [], PATHS), ("aarch64-linux-gnu-g++", ["qemu-aarch64"], ["neon", "scalar"])],
    ids=["this machine", "aarch64 under qemu"],
)
def test_each_path_is_the_scalar_one_at_every_alignment_and_tail(
    tmp_path, compiler, emulator, paths
):
    if not all(shutil.which(program) for program in (compiler, *emulator)):
        pytest.skip(f"needs {' and '.join((compiler, *emulator))}")
    sources = [ROOT / "tests/native/simd_check.cpp", *(ROOT / "csrc/simd").glob("*.cpp")]
    flags = ["-std=c++20", "-O3", "-Wall", "-Wextra", "-Wconversion", *["-static"] * len(emulator)]
    built = run(compiler, *flags, "-I", ROOT / "csrc", *sources, "-o", tmp_path / "check")
    assert (built.returncode, built.stderr) == (0, "")
    checked = run(*emulator, tmp_path / "check")
    assert checked.stdout.splitlines() == [f"{path}: 0 failures" for path in paths]


@pytest.mark.parametrize("path", PATHS)
def test_a_forced_path_gives_what_numpy_does(tmp_path, path):
    random = np.random.default_rng(0)
    for dtype in shards.MEGATRON_CODES:
        limits = np.iinfo(dtype)
        lowest = max(limits.min, -(2**31)) if limits.bits < 64 else 0
        tokens = random.integers(lowest, min(limits.max, 2**31 - 1), 6000, endpoint=True)
        tokens[np.cumsum(range(1, 100))] = 2
        np.save(tmp_path / dtype, tokens.astype(dtype))
    printed = run_python(
        """
        import pathlib, sys, numpy as np, torch, tokenfeed, warnings
        warnings.filterwarnings("ignore", "a batch has a negative id")
        for file in pathlib.Path(sys.argv[1]).iterdir():
            tokens = np.load(file)
            documents = [d.tolist() for d in np.split(tokens, np.flatnonzero(tokens == 2) + 1)]
            for dtype in (torch.int32, torch.int64):
                loader = tokenfeed.Loader(
                    tokenfeed.Corpus(file, eos_id=2), seq_len=1101, batch_size=1, dtype=dtype,
                    packing="single", fields=("input_ids", "attention_mask"),
                )
                assert [b["input_ids"][b["attention_mask"]].tolist() for b in loader] == documents
        print(tokenfeed._core.simd_path())
        """,
        tmp_path,
        env={"TOKENFEED_SIMD": path},
    )
    assert printed.strip() == path


def test_a_path_that_this_cpu_lacks_is_an_error(counting):
    code = f"import tokenfeed; tokenfeed.Corpus({str(counting(1).shards[0].path)!r})"
    done = run(sys.executable, "-c", code, env={"TOKENFEED_SIMD": "avx2" if ON_ARM else "neon"})
    assert "ConfigError: TOKENFEED_SIMD is" in done.stderr
