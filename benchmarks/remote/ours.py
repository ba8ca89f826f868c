"""tokenfeed as a contender."""

import importlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tokenfeed
from remote import servers
from remote.data import EOS, MEAN_LENGTH, ROWS, SEQ_LEN, url

CHILD_BOUND_MB = 200


class Grid(NamedTuple):
    """How shuffle="blocks" has cut the corpus. A round is one block from each lane."""

    lanes: int
    block_rows: int

    @property
    def block_bytes(self) -> int:
        return 2 * SEQ_LEN * self.block_rows


@dataclass(frozen=True)
class Tokenfeed:
    packing: str = "concat"
    world_size: int = 1
    prefix: str = "llmc"
    repeats: int = 1  # Naming the same shards several times makes a larger corpus.

    @property
    def name(self) -> str:
        return f"tokenfeed, {self.packing}"

    def load_modules(self) -> None:
        importlib.import_module("tokenfeed._loader")

    def open(self, port: int, cache: Path) -> Any:
        shards = [url(f"{self.prefix}/*.bin")] * self.repeats
        corpus = tokenfeed.Corpus(shards, eos_id=EOS, storage_options=servers.s3_options(port))
        return tokenfeed.Loader(
            corpus,
            seq_len=SEQ_LEN,
            batch_size=ROWS,
            shuffle="blocks",
            packing=self.packing,
            rank=0,
            world_size=self.world_size,
        )

    def batches(self, loader: Any) -> Iterator[int]:
        return (batch["input_ids"].numel() for batch in loader)


def grid_in(state: dict[str, Any]) -> Grid:
    """From the state of a loader whose epoch has begun."""
    [source] = json.loads(state["position"])["sources"]
    return Grid(*source["cursor"][-2:])


def memory_bound_mb(grid: Grid, world_size: int) -> float:
    """As docs/guarantees.md has it: two rounds of blocks, and what is fetched and filled ahead."""
    plan_bytes = 16 * SEQ_LEN * grid.block_rows / MEAN_LENGTH + 32 * grid.block_rows
    blocks = 2 * grid.lanes / world_size
    return (blocks * (grid.block_bytes + plan_bytes) + (32 + 128) * 2**20) / 1e6
