"""`tokenfeed verify`: reads everything, and reports all damage."""

import os
import zlib
from collections.abc import Iterator

import numpy as np
import typer

from tokenfeed import _core, _files, _scan
from tokenfeed._cli import display, options
from tokenfeed._cli.index import expected_positions
from tokenfeed._companions import Describer, Options, dolma
from tokenfeed._companions import index as indexes
from tokenfeed._companions.shard_files import ShardFiles
from tokenfeed._corpus import Corpus, checked_options, open_native
from tokenfeed._errors import ShardError
from tokenfeed._paths import find_shards


def verify(
    paths: options.Paths,
    eos_id: options.EosId = None,
    bos_id: options.BosId = None,
    dtype: options.Dtype = None,
    format: options.Format = None,
    vocab_size: options.VocabSize = None,
    label_masks: options.LabelMasks = None,
    index_dir: options.IndexDir = None,
) -> None:
    """Read everything: check indexes, the range of ids and checksums. Exits with 1 on damage."""
    chosen = checked_options(
        format, dtype, "pread", eos_id, bos_id, vocab_size, label_masks, index_dir
    )
    shards = find_shards(paths)[0]
    check = _Check(chosen)
    faults = 0
    with display.progress_bar() as bar:
        for path, mask in bar.track(chosen.with_masks(shards), description="Verifying"):
            for fault in check.faults_of(path, mask):
                display.complain("Damage", fault)
                faults += 1
    if faults:
        display.print_facts({"result": f"{faults:,} fault(s) in {len(shards):,} shard(s)"})
        raise typer.Exit(1)

    # Some faults lie between shards.
    corpus = Corpus(paths, **vars(chosen))
    if corpus._native.has_documents and corpus.num_tokens:
        corpus._native.require_documents("verify")
    ids = f"from {min(check.ids):,} to {max(check.ids):,}" if check.ids else "none"
    display.print_facts(
        {
            "tokens": f"{corpus.num_tokens:,} in {len(shards):,} shard(s)",
            "ids": ids + ("; pass --vocab-size to check them" if check.lacks_vocabulary else ""),
            "checksums": f"{check.checksums:,} match" if check.checksums else "none are stored",
            "result": "no damage found",
        }
    )


class _Check:
    def __init__(self, chosen: Options) -> None:
        self.ids: tuple[int, ...] = ()
        self.checksums = 0
        self.lacks_vocabulary = False
        self._options = chosen
        self._describer = Describer(chosen)

    def faults_of(self, path: str, mask: str | None) -> Iterator[str]:
        try:
            files = self._describer.describe(path, mask)
            yield from self._checksums(files)
            shard = open_native([files], self._options)
            self._read(files, shard)
            self._index(files, shard)
        except ShardError as error:
            yield str(error)

    def _checksums(self, files: ShardFiles) -> Iterator[str]:
        if files.manifest is None:
            return
        entry = self._describer.dataset_in(os.path.dirname(files.path)).entry(files.path)
        for suffix, recorded in entry.files.items():
            self.checksums += 1
            if (
                _files.sha256_of(path := files.path.removesuffix(".bin") + suffix)
                != recorded["sha256"]
            ):
                yield f"{path}: its checksum is not the manifest's. Copy or make it again."

    def _read(self, files: ShardFiles, shard: _core.Corpus) -> None:
        """The core checks each entry of an index, a mask or a list of pairs as it reads it."""
        vocab_size = self._options.vocab_size or (files.manifest and files.manifest.vocab_size)
        self.lacks_vocabulary |= not vocab_size
        limit = vocab_size or 2**63
        for start, stop in _scan.blocks(shard):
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
        [(*_, stores_boundaries)] = shard.shards()
        if stores_boundaries:
            for _edges in _scan.document_edges(shard):
                pass

    def _index(self, files: ShardFiles, shard: _core.Corpus) -> None:
        table = dolma.table_of(files.path) if files.format == "dolma" and files.ends else None
        stamp = indexes.Stamp.of(files.path, table)
        if not os.path.exists(path := indexes.path_for(files.path, stamp, self._options.index_dir)):
            return
        index = indexes.Index.read(path)
        crc = 0
        for positions in expected_positions(shard, index.delimiter, table) if index else ():
            crc = zlib.crc32(indexes.entries_of(positions), crc)
        if not (index and index.is_intact() and crc == index.entries_crc):
            raise ShardError(
                f"{path}: the index is damaged, or is not that of the shard as it is now. Remove "
                "it, and run `tokenfeed index` again."
            )
