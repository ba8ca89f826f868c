"""tokenfeed, litdata and MosaicML streaming, as the trials see them.

The peers run without DataLoader workers. With batches this small, passing one between processes
takes longer than making it, and workers only slow both of them down.
"""

import importlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from benchmarks.harness.data import EOS, ROWS, SEQ_LEN, Data, loader_of
from benchmarks.remote.bucket import NUM_TOKENS, url
from support import servers
from tokenfeed import Corpus

_ROW_TOKENS = SEQ_LEN + 1


class Grid(NamedTuple):
    """How shuffle="blocks" has cut the corpus. A round is one block from each lane."""

    lanes: int
    block_rows: int


@dataclass(frozen=True)
class Tokenfeed:
    packing: str = "concat"
    world_size: int = 1
    prefix: str = "llmc"
    repeats: int = 1  # Naming the same shards several times makes a larger corpus.

    def load_modules(self) -> None:
        """This module has imported them."""

    def corpus(self, port: int) -> Corpus:
        shards = [url(f"{self.prefix}/*.bin")] * self.repeats
        return Corpus(shards, eos_id=EOS, storage_options=servers.s3_options(port))

    def open(self, port: int, cache: Path) -> Any:
        ranks = {"rank": 0, "world_size": self.world_size}
        return loader_of(self.corpus(port), shuffle="blocks", packing=self.packing, **ranks)

    def batches(self, loader: Any) -> Iterator[int]:
        return (batch["input_ids"].numel() for batch in loader)


def grid_in(state: dict[str, Any]) -> Grid:
    """From the state of a loader whose epoch has begun."""
    [source] = json.loads(state["position"])["sources"]
    return Grid(*source["cursor"][-2:])


def _split_into_inputs_and_targets(rows: Any) -> int:
    rows[:, :-1].long(), rows[:, 1:].long()
    return int(rows.numel())


def _litdata() -> Any:
    # litdata reads through obstore, which refuses plain HTTP unless it is told otherwise, and
    # litdata has no option for that. With this line all contenders are spared the cost of TLS.
    downloader = importlib.import_module("litdata.streaming.downloader")
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    return importlib.import_module("litdata.streaming")


@dataclass(frozen=True)
class Litdata:
    # By default it fetches many chunks at once, and the first batch has to wait for all of them.
    downloads: int | None = None

    def load_modules(self) -> None:
        _litdata()
        importlib.import_module("obstore.store")

    def open(self, port: int, cache: Path) -> Any:
        if self.downloads:
            os.environ["LITDATA_ASYNC_DOWNLOAD_CONCURRENCY"] = str(self.downloads)
        library = _litdata()
        dataset = library.StreamingDataset(
            url("litdata"),
            cache_dir=str(cache),
            item_loader=library.TokensLoader(block_size=_ROW_TOKENS),
            shuffle=True,
            storage_options=servers.boto3_options(port),
        )
        return library.StreamingDataLoader(dataset, batch_size=ROWS)

    def batches(self, loader: Any) -> Iterator[int]:
        return map(_split_into_inputs_and_targets, loader)


def _mosaic() -> Any:
    # Its datasets of images would need torchvision, which the Makefile leaves out.
    sys.modules.setdefault("streaming.vision", ModuleType("streaming.vision"))
    return importlib.import_module("streaming")


def write_mosaic(data: Data) -> Path:
    folder, columns = data.folder / "mosaic", {"tokens": f"ndarray:uint16:{_ROW_TOKENS}"}
    with _mosaic().MDSWriter(out=str(folder), columns=columns) as writer:
        for row in data.mapped().reshape(-1, _ROW_TOKENS):
            writer.write({"tokens": row})
    return folder


@dataclass(frozen=True)
class Mosaic:
    # By default it shuffles more rows than this corpus has, so the first batch needs most shards.
    shuffled_rows: int | None = None

    def load_modules(self) -> None:
        _mosaic()
        importlib.import_module("boto3.s3.transfer")

    def open(self, port: int, cache: Path) -> Any:
        os.environ["S3_ENDPOINT_URL"] = servers.endpoint(port)
        library = _mosaic()
        dataset = library.StreamingDataset(
            remote=url("mosaic"),
            local=str(cache),
            batch_size=ROWS,
            shuffle=True,
            shuffle_block_size=self.shuffled_rows,
            # Its docs advise raising this for speed, and it is fastest with no limit at all.
            predownload=NUM_TOKENS // _ROW_TOKENS,
        )
        return library.StreamingDataLoader(dataset, batch_size=ROWS)

    def batches(self, loader: Any) -> Iterator[int]:
        return (_split_into_inputs_and_targets(batch["tokens"]) for batch in loader)
