"""The manifest of a dataset that tokenfeed wrote; see docs/internals/stored-formats.md."""

import functools
import operator
import os
import re
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tokenfeed._base import ShardError
from tokenfeed._base.check import dtype_name
from tokenfeed._formats import vocabulary
from tokenfeed._storage import disk
from tokenfeed._storage.storage import Storage

NAME = "tokenfeed.json"
_VERSION = 3
# What the shards of a dataset may be stored as.
FORMATS = ("megatron", "llmc", "raw")
# A shard with such a name and no manifest beside it is part of an unfinished dataset.
SHARD_NAME = re.compile(r"tokenfeed-\d{5,}-\d{5,}")
# Any file of a dataset, finished or not.
OWN_FILE = re.compile(
    r"tokenfeed(-\d{5,}-\d{5,}\..*|\.json|\.unfinished|\.task-\d+\.json|\.skipped-\d+\.jsonl)"
)
SUFFIXES = (".idx", ".ends", ".loss", ".weights", ".pairs", ".ids", ".joins", ".parquet", ".bin")


def shard_name(task: int, number: int) -> str:
    return f"tokenfeed-{task:05}-{number:05}"


@dataclass(frozen=True)
class ShardEntry:
    name: str
    num_tokens: int
    num_documents: int
    files: dict[str, dict[str, Any]]  # For each suffix, that file's "bytes" and "sha256".

    @property
    def columns(self) -> list[str]:
        return list(self.files[".parquet"]["columns"]) if ".parquet" in self.files else []


@dataclass(frozen=True)
class Manifest:
    format: str
    dtype: str
    eos_id: int | None = None
    vocab_size: int | None = None
    has_documents: bool = True
    tokenizer: dict[str, Any] | None = None
    prepare: dict[str, Any] | None = None
    shards: list[ShardEntry] = field(default_factory=list)
    bos_id: int | None = None
    # Whether it was written from a selection that has a record's documents, or a document's copies,
    # apart from each other. Its .joins files can't say which those are.
    scatters_records: bool = False

    @functools.cached_property
    def by_name(self) -> dict[str, ShardEntry]:
        return {shard.name: shard for shard in self.shards}

    @property
    def first_id(self) -> int | None:
        """The id with which a document starts: `bos_id`, or else the tokenizer's."""
        special = (self.tokenizer or {}).get("special_ids", {})
        id: int | None = special.get("cls", special.get("bos"))
        return id if self.bos_id is None else self.bos_id

    @property
    def counts(self) -> dict[str, int]:
        return {
            "num_tokens": sum(shard.num_tokens for shard in self.shards),
            "num_documents": sum(shard.num_documents for shard in self.shards),
        }

    def write(self, folder: str) -> None:
        content = {"version": _VERSION, **self.counts, **asdict(self)}
        if not self.scatters_records:
            del content["scatters_records"]
        disk.write_json(os.path.join(folder, NAME), content)

    @staticmethod
    def is_in(storage: Storage, folder: str) -> bool:
        return storage.exists(os.path.join(folder, NAME))

    @staticmethod
    def read(storage: Storage, folder: str) -> "Manifest":
        if not Manifest.is_in(storage, folder):
            raise ShardError(
                f"{folder}: the dataset is unfinished, as it has no {NAME}. If `tokenfeed prepare` "
                "was making it, run the same command again; if it was copied, copy the rest."
            )
        with storage.json_in(path := os.path.join(folder, NAME)) as content:
            if (version := content.pop("version")) not in range(1, _VERSION + 1):
                raise ShardError(
                    f"{path}: the dataset has version {version}, but this tokenfeed reads "
                    f"1 to {_VERSION}. Upgrade tokenfeed."
                )
            counts = {key: content.pop(key) for key in ("num_tokens", "num_documents")}
            shards = [ShardEntry(**shard) for shard in content.pop("shards")]
            manifest = Manifest(**content, shards=shards)
            if not (manifest.counts == counts and manifest._is_sound()):
                raise ValueError("its entries don't agree")
            return manifest

    def _is_sound(self) -> bool:
        return (
            self.format in FORMATS
            and dtype_name(self.dtype) == self.dtype
            and np.dtype(self.dtype).kind in "iu"
            and (self.vocab_size is None or 0 < operator.index(self.vocab_size) < 2**63)
            and (self.tokenizer is None or vocabulary.is_sound(self.tokenizer))
            and all(
                id is None or 0 <= operator.index(id) < 2**64 for id in (self.first_id, self.eos_id)
            )
            and len(self.by_name) == len(self.shards) > 0
            and all(
                SHARD_NAME.fullmatch(shard.name)
                and {".bin"} <= shard.files.keys() <= set(SUFFIXES)
                and all(isinstance(name, str) for name in shard.columns)
                and all(
                    0 <= operator.index(file["bytes"]) < 2**63 and "sha256" in file
                    for file in shard.files.values()
                )
                for shard in self.shards
            )
        )
