"""Loads the original loaders' own files, to compare with."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace

_FOLDER = Path(__file__).resolve().parents[3] / "shared" / "reference"
ESM = _FOLDER / "esm_dataloading.py"
GIGAGPT = _FOLDER / "gigagpt_data.py"


def _load(path: Path, changes: dict[str, str], **names: object) -> ModuleType:
    source = path.read_text()
    for old, new in changes.items():
        source = source.replace(old, new)
    module = ModuleType("original")
    module.__dict__.update(names)
    exec(compile(source, path, "exec"), module.__dict__)
    return module


def load_esm(path: Path = ESM) -> ModuleType:
    """As it is, except that it neither pins memory nor copies to a GPU."""
    return _load(path, {"pin_memory=True": "pin_memory=False", '"cuda"': '"cpu"'})


def load_gigagpt(
    path: Path = GIGAGPT, *, workers: int, rank: int = 0, world_size: int = 1
) -> ModuleType:
    """With so many workers, and a stand-in for Cerebras's package."""
    changes = {
        "import cerebras.pytorch.distributed as dist": "",
        "min(multiprocessing.cpu_count(), 8)": str(workers),
        "persistent_workers=True": f"persistent_workers={workers > 0}",
    }
    dist = SimpleNamespace(
        is_streamer=lambda: True, get_streaming_rank=lambda: rank, num_streamers=lambda: world_size
    )
    return _load(path, changes, dist=dist)


@contextlib.contextmanager
def inside(folder: str | Path) -> Iterator[None]:
    """Works in `folder` meanwhile, as the ESM loader takes only relative patterns."""
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
