"""Drop-ins for the two loaders in the ESM2 speedrun's dataloading.py."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError, check, warn
from tokenfeed._corpus import Corpus, TolerantCorpus
from tokenfeed._run import Contents, Run
from tokenfeed._settings import Device
from tokenfeed._storage.paths import as_path, require_searchable
from tokenfeed._torch import Delivery
from tokenfeed.compat._feeding import settings_for

__all__ = ["DistributedDataLoader", "DistributedPaddedDataLoader"]


class DistributedDataLoader:
    """The shards' tokens in order and without end, as flat int32 rows.

    Args:
        filename_pattern: A glob of llm.c shards, which are read in sorted order.
        batch_size: Tokens in a step, over all ranks.
        device: Where rows are delivered; CUDA by default, if there is one.
        exact: Give the original's batches exactly, though they skip the end of every shard.
    """

    _SIZE_AND_RANK_NAMES = ("batch_size", "rank", "world_size")
    _eos_id: int | None = None
    _pad_id = 0

    def __init__(
        self,
        filename_pattern: str | os.PathLike[str],
        batch_size: int,
        rank: int,
        world_size: int,
        *,
        device: Device = None,
        exact: bool = False,
    ) -> None:
        size_name, rank_name, world_name = self._SIZE_AND_RANK_NAMES
        self.rank, self.world_size = check.ranks(rank, world_size, (rank_name, world_name))
        most = check.MAX_SEQ_LEN * self.world_size
        self.batch_size = check.integer(size_name, batch_size, 1, most)
        self.local_batch_size, odd = divmod(self.batch_size, self.world_size)
        if odd:
            raise ConfigError(
                f"{size_name} is {batch_size}, but it counts tokens over all ranks, so it must be "
                f"a multiple of {world_name}={world_size}."
            )
        if device is None and torch.cuda.is_available():
            device = "cuda"
        settings = settings_for(self.local_batch_size, dtype="int32", device=device)
        self._contents = Contents(settings, ({"input_ids": "input_ids"},), (self._pad_id,))
        self._delivery = Delivery(settings)
        exact = check.flag("exact", exact)
        self._shape = _core.EsmShape(self.local_batch_size, self.world_size, exact)
        corpus = _open(_sorted_matches(filename_pattern), self._eos_id, exact)
        self.files = [shard.path for shard in corpus.shards]
        self._corpus = corpus._native
        # A Feed would restart its run at any batch, but these rows can only be planned from the
        # first one. So this class holds the run itself.
        self._run: Run | None = None
        self._taken = 0
        self.reset()

    def reset(self) -> None:
        """Goes back to the first shard."""
        running = self._run is not None and not self._run.is_inherited
        if self._run is not None:
            self._run.close()
        slicing = _core.Slicing(1, self.rank, self.world_size, False, _core.UNLIMITED)
        self._run = self._delivery.start(self._restart_rows(running), slicing, self._contents)
        self._taken = 0

    def next_batch(self) -> torch.Tensor:
        """This rank's next row. An empty one signals the end."""
        assert self._run is not None
        if (filled := next(self._run, None)) is None:
            return torch.empty(0, dtype=torch.int32, device=self._delivery.target or "cpu")
        batch, _, _, _, width, _ = filled
        self._taken += 1
        row: torch.Tensor = batch["input_ids"][0]
        return row if width == self.local_batch_size else row[:width]

    def __iter__(self) -> Iterator[torch.Tensor]:
        """The rows from here on."""
        while True:
            yield self.next_batch()

    def _restart_rows(self, running: bool) -> _core.RowSource:
        return _core.esm_plain_rows(self._corpus, self._shape)


class DistributedPaddedDataLoader(DistributedDataLoader):
    """Whole documents in flat, padded int32 rows, then empty tensors.

    Args:
        filename_pattern: A glob of llm.c shards: sorted for the first pass, reshuffled after each.
        seq_len: Tokens in a step, over all ranks.
        max_epochs: Passes over the shards.
        device: Where rows are delivered; CUDA by default, if there is one.
        exact: Give the original's batches exactly, though they skip the end of every shard.
    """

    _SIZE_AND_RANK_NAMES = ("seq_len", "process_rank", "num_processes")

    def __init__(
        self,
        filename_pattern: str | os.PathLike[str],
        seq_len: int,
        process_rank: int,
        num_processes: int,
        cls_id: int,
        eos_id: int,
        pad_id: int,
        max_epochs: int = 1,
        *,
        device: Device = None,
        exact: bool = False,
    ) -> None:
        self.cls_id = cls_id
        self.eos_id = self._eos_id = check.integer("eos_id", eos_id, 0, 2**31 - 1)
        self.pad_id = self._pad_id = check.integer("pad_id", pad_id, 0, 2**31 - 1)
        passes = check.MAX_COUNT if max_epochs == math.inf else max_epochs
        self.max_epochs = check.integer("max_epochs", passes, 0, check.MAX_ID)
        super().__init__(
            filename_pattern, seq_len, process_rank, num_processes, device=device, exact=exact
        )

    def __iter__(self) -> Iterator[torch.Tensor]:
        """The rows from the start, as after `reset()`, up to the end signal."""
        if self._taken:
            self.reset()
        while (row := self.next_batch()).numel():
            yield row

    def _restart_rows(self, running: bool) -> _core.RowSource:
        self._rows: _core.EsmPaddedRows = (
            self._rows.after_reset(self._taken)
            if running
            else _core.EsmPaddedRows(self._corpus, self._shape, self.max_epochs)
        )
        return self._rows


def _sorted_matches(pattern: str | os.PathLike[str]) -> list[Path]:
    """The files that match, in the original's order. Unlike there, a pattern may be absolute."""
    if not isinstance(pattern, str | os.PathLike) or not Path(pattern).name:
        raise ConfigError(f"filename_pattern must be a glob of shards, not {pattern!r}.")
    path = Path(as_path("filename_pattern", pattern))
    root = Path(path.anchor) if path.is_absolute() else Path.cwd()
    if os.path.isfile(root / path):
        return [root / path]
    require_searchable(str(path))
    try:
        files = sorted(root.glob(str(path.relative_to(path.anchor))))
    except ValueError as error:
        raise ConfigError(f"filename_pattern {pattern!r} is not a glob: {error}") from None
    if not files:
        raise ShardError(f"{pattern}: no file matches in {root}. Check the pattern.")
    return files


def _open(files: list[Path], eos_id: int | None, exact: bool) -> Corpus:
    corpus = TolerantCorpus(files, format="llmc", eos_id=eos_id)
    if not corpus.num_tokens:
        raise ShardError(f"{files[0]}: the matching shards hold no tokens. Check the pattern.")
    if exact and corpus.dtype != "uint8":
        raise ShardError(
            f"{files[0]}: the shards hold {corpus.dtype} tokens, which the original misreads as "
            "uint8. Leave exact=True out to get the right ids."
        )
    if eos_id is not None:
        try:
            corpus._native.require_documents("packing")
        except ShardError:
            warn(
                f"{files[0]}: eos_id={eos_id} does not occur, so all the tokens are one document. "
                "Check that it is the id of the tokenizer that made the shards."
            )
    return corpus
