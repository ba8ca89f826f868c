"""Seeded data, in each contender's own format."""

import ctypes
import importlib
import json
import os
import shutil
import struct
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenfeed._tools import synthetic

SEQ_LEN, ROWS, VOCAB_SIZE = 2048, 8, 50257
EOS = synthetic.EOS_ID
HEADER_BYTES = 1024  # Of an llm.c shard.


def _saved(path: Path, tokens: npt.NDArray[Any]) -> Path:
    with path.open("xb") as file:
        synthetic.write_in_parts(file, tokens)
    return path


def _write_index(prefix: Path, lengths: npt.NDArray[Any]) -> Path:
    with Path(f"{prefix}.idx").open("xb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1))
        lengths.astype(np.int32).tofile(file)
        (2 * (np.cumsum(lengths, dtype=np.int64) - lengths)).tofile(file)
        np.arange(len(lengths) + 1).tofile(file)
    return prefix


@dataclass
class Data:
    """Each file is made at its first use. `size` is that of the text, in tokens."""

    folder: Path
    size: int

    def warm(self, *paths: Path) -> None:
        """These files, or all tokens. Some machines drop pages that lie unused for a while."""
        for path in paths or (p for p in self.folder.rglob("*.bin") if p.stem != "huge"):
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 22):
                    pass

    def mapped(self) -> npt.NDArray[np.uint16]:
        return np.memmap(self.text, np.uint16, "r").view(np.ndarray)

    @cached_property
    def text(self) -> Path:
        """Bare uint16."""
        tokens = synthetic.documents(self.size, mean_length=700, vocab_size=VOCAB_SIZE)
        return _saved(self.folder / "text.bin", tokens)

    @cached_property
    def shards(self) -> list[Path]:
        """The text in 1,000 llm.c shards."""
        (folder := self.folder / "shards").mkdir()
        return [
            synthetic.write_llmc(folder / f"train_{i:06}.bin", tokens)
            for i, tokens in enumerate(np.array_split(self.mapped(), 1000))
        ]

    @cached_property
    def lengths(self) -> npt.NDArray[np.int64]:
        return np.diff(np.flatnonzero(self.mapped() == EOS), prepend=-1)

    @cached_property
    def megatron(self) -> Path:
        """The prefix of the text as a Megatron pair."""
        os.link(self.text, self.folder / "pair.bin")
        return _write_index(self.folder / "pair", self.lengths)

    @cached_property
    def thirds(self) -> list[Path]:
        prefixes, start = [], 0
        for i, lengths in enumerate(np.array_split(self.lengths, 3)):
            _saved(
                self.folder / f"third{i}.bin",
                self.mapped()[start : (start := start + lengths.sum())],
            )
            prefixes.append(_write_index(self.folder / f"third{i}", lengths))
        return prefixes

    @cached_property
    def huge(self) -> Path:
        """A Megatron pair 400 times as long. Its index is real, and its tokens are a hole."""
        _saved(self.folder / "huge.bin", np.zeros(0))
        os.truncate(self.folder / "huge.bin", 2 * 400 * self.size)
        return _write_index(self.folder / "huge", np.tile(self.lengths.astype(np.int32), 400))

    @cached_property
    def proteins(self) -> Path:
        tokens = synthetic.documents(self.size * 2 // 5, mean_length=310, sigma=0.6, vocab_size=30)
        return synthetic.write_llmc(self.folder / "proteins.bin", tokens)

    @cached_property
    def litdata(self) -> Path:
        streaming = importlib.import_module("litdata.streaming")
        folder = self.folder / "litdata"
        size = (SEQ_LEN + 1) * min(8012, self.size // 100_000)  # The first is what its docs advise.
        cache = streaming.Cache(str(folder), chunk_size=size, item_loader=streaming.TokensLoader())
        for i, start in enumerate(range(0, self.size, size)):
            cache[i] = self.mapped()[start : start + size].copy()
        cache.done()
        cache.merge()
        return folder

    @cached_property
    def zephon(self) -> Path:
        """litdata's files, with the length of a row written into their index."""
        shutil.copytree(self.litdata, folder := self.folder / "zephon", copy_function=os.link)
        index = json.loads((path := folder / "index.json").read_text())
        index["config"]["block_size"] = SEQ_LEN + 1
        path.unlink()
        path.write_text(json.dumps(index))
        return folder

    @cached_property
    def limit(self) -> ctypes.CDLL:
        source, library = Path(__file__).with_name("limit.cpp"), self.folder / "limit.so"
        options = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run(["g++", *options, str(source), "-o", str(library)], check=True)
        return ctypes.CDLL(str(library))
