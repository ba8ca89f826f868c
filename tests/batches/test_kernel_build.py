"""What the build makes of each version of nvcc."""

import sys
from pathlib import Path

import pytest

from support.helpers import run
from support.shards import ROOT


@pytest.mark.parametrize(
    ("version", "architectures"),
    [
        ("10.2", None),
        ("11.7", None),
        ("11.8", "75-virtual;80-real;90-real"),
        ("12.6", "75-virtual;80-real;90-real"),
        ("12.8", "75-virtual;80-real;90-real;100-real;120-real"),
        ("13.0", "75-virtual;80-real;90-real;100-real;120-real"),
    ],
)
def test_an_old_nvcc_is_left_out_and_a_new_one_builds_for_blackwell(
    tmp_path, monkeypatch, version, architectures
):
    monkeypatch.delenv("CUDAARCHS", raising=False)
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V{version}.89'\n")
    nvcc.chmod(0o755)
    (script := tmp_path / "a.cmake").write_text(
        f'include("{ROOT}/cmake/nvcc.cmake")\n'
        'message(STATUS "${can_build_kernel} ${CMAKE_CUDA_ARCHITECTURES}")\n'
    )
    cmake = Path(sys.executable).with_name("cmake")
    done = run(cmake, f"-DCMAKE_CUDA_COMPILER={nvcc}", "-P", script)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[1:] == (["ON", architectures] if architectures else [])
    assert ("left out" in done.stderr) == (architectures is None)
