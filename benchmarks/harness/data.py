"""Seeded data in each contender's own format, and the usual loader of it."""

import ctypes
import importlib
import itertools
import json
import os
import shutil
import struct
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from benchmarks import ROOT
from benchmarks.harness.sizes import scaled
from tokenfeed import Blend, Corpus, Loader
from tokenfeed._formats.documents import Documents
from tokenfeed._formats.manifest import Manifest
from tokenfeed._tools import synthetic
from tokenfeed._write.series import DEFAULT_SHARD_TOKENS, NewDataset

SEQ_LEN, ROWS, VOCAB_SIZE = 2048, 8, 50257
BATCH = ROWS * SEQ_LEN
MEAN_LENGTH = 700  # Of a document.
TEXT_TOKENS, SHARD_TOKENS = 250_000_000, 50_000_000
EOS = synthetic.EOS_ID
HEADER_BYTES = 1024  # Of an llm.c shard.
LITDATA_CHUNK_ROWS = 8012  # What its docs advise for pre-training.
_WRITTEN_AT_ONCE = 10_000  # Documents. See `synthetic.write_in_parts` for why they are few.


def loader_of(source: Corpus | Blend, state: Any = None, **options: Any) -> Loader:
    """Shuffled batches of the usual size, unless `options` say otherwise."""
    usual: dict[str, Any] = {"seq_len": SEQ_LEN, "batch_size": ROWS, "shuffle": True}
    loader = Loader(source, **usual | options)
    if state is not None:
        loader.load_state_dict(state)
    return loader


def corpus_of(shards: list[Path], tokens: int, **options: Any) -> Corpus:
    """Repeats `Data.large_shards` until there are that many tokens."""
    paths = itertools.islice(itertools.cycle(shards), tokens // SHARD_TOKENS)
    return Corpus(list(paths), eos_id=EOS, **options)


def blend_of(shards: list[Path], count: int) -> Blend:
    """Sources of 100M or 1B tokens, with weights 1, 1/2, 1/3 and so on."""
    corpora = [corpus_of(shards, tokens) for tokens in (10**8, 10**9)]
    return Blend({str(i): (corpora[i % 2], 1 / (1 + i)) for i in range(count)})


def _text(size: int, seed: int = 0) -> npt.NDArray[Any]:
    return synthetic.documents(size, mean_length=MEAN_LENGTH, vocab_size=VOCAB_SIZE, seed=seed)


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
    """One benchmark's files. Each is made at its first use, which must come before any fork."""

    folder: Path
    size: int = scaled(TEXT_TOKENS)  # Of the text.

    def warm(self, *paths: Path) -> None:
        """These files, or all tokens. Some machines drop pages that lie unused for a while."""
        for path in paths or self.folder.rglob("*.bin"):
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 22):
                    pass

    @cached_property
    def text(self) -> Path:
        """Bare uint16."""
        return _saved(self.folder / "text.bin", _text(self.size))

    def mapped(self) -> npt.NDArray[np.uint16]:
        return np.memmap(self.text, np.uint16, "r").view(np.ndarray)

    def corpus(self, times: int = 1, **options: Any) -> Corpus:
        """The text, listed so many times."""
        return Corpus([self.text] * times, dtype="uint16", eos_id=EOS, **options)

    def llmc(self, name: str, parts: Iterable[npt.NDArray[Any]]) -> list[Path]:
        """Writes a folder with an llm.c shard for each part."""
        (folder := self.folder / name).mkdir()
        return [synthetic.write_llmc(folder / f"train_{i:06}.bin", p) for i, p in enumerate(parts)]

    def large_shards(self, count: int = 5) -> list[Path]:
        """Writes shards that each have a text of their own."""
        return self.llmc("large", (_text(scaled(SHARD_TOKENS), seed) for seed in range(count)))

    def short_documents(self, count: int, longest: int) -> Path:
        """Writes a dataset of uint8 with stored boundaries, in bulk, which `Writer` can't."""
        folder, random = self.folder / f"short{count}", np.random.default_rng(0)
        manifest = Manifest("raw", "uint8", None, None)
        dataset = NewDataset(str(folder), manifest, DEFAULT_SHARD_TOKENS)
        for first in range(0, count, _WRITTEN_AT_ONCE):
            lengths = random.integers(1, longest + 1, min(_WRITTEN_AT_ONCE, count - first))
            dataset.add(Documents(random.integers(256, size=lengths.sum(), dtype="u1"), lengths))
        dataset.publish()
        return folder

    def sparse(self, name: str, tokens: int) -> Path:
        """Writes a file that is one hole."""
        with (path := self.folder / name).open("xb") as file:
            file.truncate(2 * tokens)
        return path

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
        prefixes, tokens = [], self.mapped()
        for i, lengths in enumerate(np.array_split(self.lengths, 3)):
            third, tokens = np.split(tokens, [lengths.sum()])
            _saved(self.folder / f"third{i}.bin", third)
            prefixes.append(_write_index(self.folder / f"third{i}", lengths))
        return prefixes

    @cached_property
    def huge(self) -> Path:
        """A Megatron pair 400 times as long. Its index is real, and its tokens are a hole."""
        self.sparse("huge.bin", 400 * self.size)
        return _write_index(self.folder / "huge", np.tile(self.lengths.astype(np.int32), 400))

    @cached_property
    def proteins(self) -> Path:
        tokens = synthetic.documents(self.size * 2 // 5, mean_length=310, sigma=0.6, vocab_size=30)
        return self.llmc("proteins", [tokens])[0]

    def write_litdata(self, chunk_rows: int) -> Path:
        streaming = importlib.import_module("litdata.streaming")
        folder, size = self.folder / "litdata", (SEQ_LEN + 1) * chunk_rows
        cache = streaming.Cache(str(folder), chunk_size=size, item_loader=streaming.TokensLoader())
        for i, start in enumerate(range(0, self.size, size)):
            cache[i] = self.mapped()[start : start + size].copy()
        cache.done()
        cache.merge()
        return folder

    @cached_property
    def litdata(self) -> Path:
        return self.write_litdata(min(LITDATA_CHUNK_ROWS, self.size // 100_000))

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
        source, library = ROOT / "benchmarks" / "limit.cpp", self.folder / "limit.so"
        options = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run(["g++", *options, str(source), "-o", str(library)], check=True)
        return ctypes.CDLL(str(library))
