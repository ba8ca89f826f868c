"""`tokenfeed verify`: reads everything, and reports all damage."""

import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tokenfeed import _core
from tokenfeed._base import ShardError
from tokenfeed._corpus import TolerantCorpus, scan
from tokenfeed._formats import index as indexes
from tokenfeed._formats.format import ShardFiles
from tokenfeed._formats.opening import Describer, Options, open_native
from tokenfeed._tools.index import expected_positions


class Verification:
    """Finds the shards. Go through `faults`, and if there are none, call `check_together`."""

    def __init__(self, paths: list[str], **arguments: Any) -> None:
        """`arguments` are those of Corpus."""
        self._arguments, options = arguments, Options(**arguments)
        self.shards = options.with_masks(options.shards_in(paths))
        self.ids: tuple[int, ...] = ()  # The lowest and the highest id seen so far.
        self.checksums = 0
        self.lacks_vocabulary = False
        self._paths, self._options, self._describer = paths, options, Describer(options)

    def check_together(self) -> int:
        """Raises if the shards don't fit together. Returns the number of their tokens."""
        corpus = TolerantCorpus(self._paths, **self._arguments)
        for files in corpus._files if corpus._native.is_remote else ():
            # Many shards behind URLs are compared with one another only at their first use.
            corpus.tokens(files.start, files.start + min(files.num_tokens, 1))
        scan.check_delimiter(corpus._native, "verify")
        return corpus.num_tokens

    def faults(self, on_progress: Callable[[int], None]) -> Iterator[str]:
        """What is wrong with each shard by itself."""
        for done, (path, mask) in enumerate(self.shards, 1):
            found: list[str] = []
            try:
                files = self._describer.describe(path, mask)
                found += self._checksums(files)
                self._read(files, shard := open_native([files], self._options))
                self._index(files, shard)
            except ShardError as error:
                found.append(str(error))
            yield from found
            on_progress(done)

    def _checksums(self, files: ShardFiles) -> Iterator[str]:
        if files.manifest is None:
            return
        stem = files.path.removesuffix(".bin")
        for suffix, recorded in files.manifest.by_name[os.path.basename(stem)].files.items():
            self.checksums += 1
            if self._options.storage.sha256_of(path := stem + suffix) != recorded["sha256"]:
                yield f"{path}: its checksum is not the manifest's. Copy or make it again."

    def _read(self, files: ShardFiles, shard: _core.Corpus) -> None:
        """Reads the whole shard, and checks the range of its ids.

        Its boundaries, weights and pairs are read only because the core checks them as it reads.
        """
        vocab_size = self._options.vocab_size or (files.manifest and files.manifest.vocab_size)
        self.lacks_vocabulary |= not vocab_size
        limit = vocab_size or 2**63
        for start, stop in scan.spans(shard):
            tokens = shard.tokens(start, stop)
            low, high = int(tokens.min()), int(tokens.max())
            if low < 0 or high >= limit:
                at = int(np.argmin(tokens) if low < 0 else np.argmax(tokens))
                raise ShardError(
                    f"{files.path}: token {start + at:,} has id {tokens[at]}, outside 0 to "
                    f"{limit - 1}. Check --vocab-size and the dtype, or copy the file again."
                )
            self.ids = min((low, *self.ids)), max((high, *self.ids))
            if shard.has_weights:
                shard.weights(start, stop)
            if shard.has_pairs:
                shard.pairs(start, stop)
        if files.stores_boundaries:
            for _edges in scan.document_edges(shard):
                pass

    def _index(self, files: ShardFiles, shard: _core.Corpus) -> None:
        storage, table = self._options.storage, files.table
        stamp = indexes.Stamp.of(storage, files.path, table)
        path = indexes.path_for(files.path, stamp, self._options.index_dir)
        if not storage.is_file(path):
            return
        crc = 0
        if index := indexes.Index.read(storage, path):
            for positions in expected_positions(storage, shard, index.delimiter, table):
                crc = zlib.crc32(indexes.entries_of(positions), crc)
        if not (index and index.is_intact(storage) and crc == index.entries_crc):
            raise ShardError(
                f"{path}: the index is damaged, or is not that of the shard as it is now. Remove "
                "it, and run `tokenfeed index` again."
            )
