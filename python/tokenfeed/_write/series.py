"""Cuts documents into numbered shards."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tokenfeed._base import ConfigError, ShardError, check
from tokenfeed._formats import registry
from tokenfeed._formats.documents import Documents, Tokens
from tokenfeed._formats.manifest import (
    FORMATS,
    OWN_FILE,
    SUFFIXES,
    Manifest,
    ShardEntry,
    shard_name,
)
from tokenfeed._storage import disk
from tokenfeed._storage.storage import LOCAL
from tokenfeed._write.checksums import Checksums
from tokenfeed._write.shard import ShardWriter

DEFAULT_SHARD_TOKENS = 100_000_000
# llm.c's count and Megatron's sequence lengths are int32.
MAX_INT32 = 2**31 - 1


def checked_shard_tokens(shard_tokens: int, format: str, dtype: str) -> int:
    """Checks the format and dtype. Returns `shard_tokens`, capped at what the format can count."""
    check.choice("format", format, FORMATS)
    if format == "llmc" and dtype not in ("uint8", "uint16", "uint32"):
        raise ConfigError(f"format 'llmc' holds uint8, uint16 or uint32 tokens, not {dtype}.")
    shard_tokens = check.integer("shard_tokens", shard_tokens, 1, check.MAX_COUNT)
    return min(shard_tokens, MAX_INT32) if format == "llmc" else shard_tokens


def narrowest_dtype(vocab_size: int) -> str:
    return np.min_scalar_type(vocab_size - 1).name


def misfit(tokens: Tokens, manifest: Manifest, first: int = 0) -> str | None:
    """Describes the first id that the dataset can't hold, if any. Tokens count from `first`."""
    limit = min(manifest.vocab_size or check.MAX_ID, int(np.iinfo(manifest.dtype).max) + 1)
    if not tokens.size or 0 <= int(tokens.min()) <= int(tokens.max()) < limit:
        return None
    at, id = next((at, id) for at, id in enumerate(map(int, tokens), first) if not 0 <= id < limit)
    bound = f"vocab_size={limit}" if limit == manifest.vocab_size else f"dtype {manifest.dtype}"
    return f"token {at:,} has id {id}, but with {bound} ids run from 0 to {limit - 1}"


def refuse_data(folder: str, name: str) -> None:
    """Raises if the file `name` is a shard, or part of a dataset of ours.

    A new dataset in that folder would overwrite such a file, or hide it behind its manifest.
    """
    if OWN_FILE.fullmatch(name) or name.endswith(registry.SUFFIXES):
        raise ShardError(
            f"{folder}: the folder already holds {name}, and tokenfeed never overwrites. Choose a "
            "new folder, or empty this one."
        )


class Series:
    """Writes documents to numbered shards.

    A shard holds whole records, and ends before one that would take it past `shard_tokens`. Most
    records are one document.
    """

    def __init__(
        self,
        folder: str,
        manifest: Manifest,
        shard_tokens: int,
        task: int = 0,
        finished: Sequence[ShardEntry] = (),
        checksums: Checksums | None = None,
    ) -> None:
        self._checksums = checksums or Checksums()
        self.finished = list(finished)
        self._folder, self._manifest, self._limit, self._task = folder, manifest, shard_tokens, task
        self._shard = self._next_shard()

    def add(self, documents: Documents, on_cut: Callable[[int], None] = lambda at: None) -> None:
        """Adds documents. Calls `on_cut(i)` whenever a shard is finished just before document i."""
        cuts = np.arange(len(documents) + 1)  # The documents before which a shard may end.
        if documents.joins is not None and len(documents):
            cuts = cuts[np.append(True, ~np.append(documents.joins[1:], False))]
        first, edges = 0, documents.edges[cuts]
        while cuts[first] < len(documents):
            room = self._limit - self._shard.num_tokens
            stop = int(np.searchsorted(edges, edges[first] + room, side="right")) - 1
            is_joined = documents.joins is not None and documents.joins[cuts[first]]
            if stop <= first and self._shard.num_tokens and not is_joined:
                self._finish_shard()
                on_cut(int(cuts[first]))
                continue
            stop = max(stop, first + 1)
            self._shard.add(documents.part(cuts[first], cuts[stop]))
            first = stop

    def finish(self) -> list[ShardEntry]:
        if self._shard.num_tokens:
            self._finish_shard()
        return self.finished

    def discard(self) -> None:
        """Removes the unfinished shard."""
        self._shard.discard()

    def _next_shard(self) -> ShardWriter:
        name = shard_name(self._task, len(self.finished))
        return ShardWriter(self._folder, name, self._manifest, self._checksums)

    def _finish_shard(self) -> None:
        self.finished.append(self._shard.finish())
        self._shard = self._next_shard()


class NewDataset(Series):
    """A series that has its folder to itself."""

    def __init__(self, folder: str, manifest: Manifest, shard_tokens: int) -> None:
        super().__init__(folder, manifest, shard_tokens)
        self._claim = os.path.join(folder, "tokenfeed.unfinished")
        with disk.writing(folder):
            os.makedirs(folder, exist_ok=True)
            for name in sorted(os.listdir(folder)):
                refuse_data(folder, name)
            open(self._claim, "x").close()

    def publish(self) -> Manifest:
        if not self.finish():
            self._finish_shard()
        manifest = replace(self._manifest, shards=self.finished)
        manifest.write(self._folder)
        disk.discard(self._claim)
        return manifest

    def remove(self) -> None:
        """Removes all the shards, finished or not, unless the manifest has been written."""
        if Manifest.is_in(LOCAL, self._folder):
            return
        for number in range(len(self.finished) + 1):
            for suffix in SUFFIXES:
                disk.discard(os.path.join(self._folder, shard_name(0, number) + suffix))
        self.finished.clear()
        self.discard()

    def discard(self) -> None:
        super().discard()
        if not self.finished:
            disk.discard(self._claim)
