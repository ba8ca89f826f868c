"""Runs each trial in a new interpreter, so that no engine has seen any of the words before."""

import hashlib
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import ROOT
from benchmarks.harness.process import silence_libraries
from benchmarks.harness.result import Figures, Result
from benchmarks.harness.timing import Stopwatch

TOKENIZER, EOS_TOKEN, EOS_ID = "openai-community/gpt2", "<|endoftext|>", 50256
CORES = len(os.sched_getaffinity(0))
# The interpreters that have tokenizers 0.2x, and 1.x.
USUAL, NEW = Path(sys.executable), ROOT / "build" / "tokenizers-1" / "bin" / "python"
WHOLE = "With start-up, ms"


@cache
def tokenizer_file() -> str:
    hub = importlib.import_module("huggingface_hub")
    return str(hub.hf_hub_download(TOKENIZER, "tokenizer.json"))


class Runner:
    """A contender is a function of the tokenizer's file, an empty folder and its own arguments.

    It leaves its tokens in that folder as uint16, in files named *.bin or *.ds.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._outputs: set[bytes] = set()

    def __call__(self, python: Path, contender: Callable[..., Figures], *more: object) -> Figures:
        with tempfile.TemporaryDirectory(dir=self._folder) as out:
            name = f"{contender.__module__}:{contender.__name__}"
            command = [python, "-m", __name__, name, tokenizer_file(), out, *more]
            watch = Stopwatch()
            run = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
            whole = watch.ms()
            if run.returncode:
                raise RuntimeError(f"{name} failed:\n{run.stderr[-3000:]}")
            if files := [*Path(out).glob("*.bin"), *Path(out).glob("*.ds")]:
                self._outputs.add(_digest(files))
        figures: Figures = json.loads(run.stdout.splitlines()[-1])
        return figures | ({WHOLE: whole} if files else {})

    def expect_the_same_tokens(self, result: Result) -> None:
        """It is an error if they differ, even in a small run."""
        if len(self._outputs) != 1:
            raise RuntimeError(f"{result.title}: {len(self._outputs)} different sets of tokens")


def _digest(files: list[Path]) -> bytes:
    """Of the documents in any order, as datatrove deals the files out to its tasks."""
    each = []
    for path in files:
        tokens = np.fromfile(path, np.uint16)
        documents = np.split(tokens, np.flatnonzero(tokens == EOS_ID) + 1)
        each += [hashlib.sha256(ids.data).digest() for ids in documents if len(ids)]
    return hashlib.sha256(b"".join(sorted(each))).digest()


if __name__ == "__main__":
    silence_libraries()
    print(json.dumps(pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:])))
