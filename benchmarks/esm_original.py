"""Loads the ESM2 speedrun's own dataloading.py, to compare with."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

DEFAULT_PATH = Path(__file__).resolve().parents[2] / "shared" / "reference" / "esm_dataloading.py"


def load_original(path: Path = DEFAULT_PATH) -> ModuleType:
    """The module as it is, except that it neither pins memory nor copies to a GPU."""
    source = path.read_text().replace("pin_memory=True", "pin_memory=False")
    module = ModuleType("original")
    exec(compile(source.replace('"cuda"', '"cpu"'), path, "exec"), module.__dict__)
    return module


@contextlib.contextmanager
def inside(folder: str | Path) -> Iterator[None]:
    """Works in `folder` meanwhile, as the original takes only relative patterns."""
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
