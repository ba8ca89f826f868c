"""Token files as one stream."""

import copy
import itertools
import os
import warnings
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenfeed import _arguments as check
from tokenfeed import _core
from tokenfeed._companions import FORMATS, Describer, Options
from tokenfeed._companions.shard_files import ShardFiles
from tokenfeed._documents import Tokens
from tokenfeed._errors import ConfigError, ShardError
from tokenfeed._paths import Paths, absolute, as_path, find_files, find_shards
from tokenfeed._slow import logged_when_slow


class Shard(NamedTuple):
    path: Path
    format: str
    num_tokens: int


class Corpus:
    """Token files, read in place as one stream. Every header is validated here.

    Args:
        paths: A file, folder, glob or Megatron prefix, or a list of these.
        format: A name such as "megatron" or "raw"; recognised from content by default.
        dtype: The tokens' type. Headerless files need it; for others it is a check.
        eos_id: The id that ends a document, where no boundaries are stored.
        bos_id: The id that starts a document, used if there is no `eos_id`.
        vocab_size: If given, a batch with an id outside it raises.
        io: "mmap", "pread", or "auto" for mmap except on network file systems.
        label_masks: For each shard, a file with a byte for each token: 1 if it has loss.
        index_dir: The folder to which `tokenfeed index` wrote, if not beside the shards.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        format: str | None = None,
        dtype: Any = None,
        eos_id: int | None = None,
        bos_id: int | None = None,
        vocab_size: int | None = None,
        io: str = "auto",
        label_masks: Paths | None = None,
        index_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = checked_options(
            format, dtype, io, eos_id, bos_id, vocab_size, label_masks, index_dir
        )
        self._paths, masks = find_shards(paths)
        unindexed = self._open()
        self._narrow(0, self._whole.num_tokens)
        for doubt in self._doubts(masks, unindexed):
            warnings.warn(doubt, stacklevel=2)

    @property
    def num_tokens(self) -> int:
        return self._native.num_tokens

    @property
    def num_documents(self) -> int:
        """Counted by one pass over the boundaries, on first use."""
        return len(self._documents())

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._native.dtype)

    @property
    def shards(self) -> list[Shard]:
        """The files in order. A part made by `split` lists those it touches, with its share."""
        start, stop = self._range
        shards, first = [], 0
        for files, (path, format, count, *_) in zip(self._files, self._whole.shards(), strict=True):
            share = min(first + count, stop) - max(first, start)
            if share > 0 or self.num_tokens == self._whole.num_tokens:
                shards.append(Shard(Path(path), files.format or format, share))
            first += count
        return shards

    def tokens(self, start: int, stop: int) -> Tokens:
        """A copy of the tokens from `start` up to `stop`."""
        start = check.integer("start", start, 0, self.num_tokens)
        return self._native.tokens(start, check.integer("stop", stop, start, self.num_tokens))

    def document(self, i: int) -> Tokens:
        """A copy of document `i`; a negative number counts from the end."""
        count = self.num_documents
        if not count:
            raise ConfigError(f"there is no document {i!r}, as this corpus has no tokens.")
        i = check.integer("i", i, -count, count - 1)
        return self._native.tokens(*self._documents().document(i % count))

    def split(self, *shares: float) -> tuple["Corpus", ...]:
        """Corpora over consecutive shares of the tokens, cut at the nearest document edges."""
        parts = [Fraction(check.amount("each share", share)) for share in shares]
        if not any(parts):
            raise ConfigError(f"split needs a share above zero, as in split(98, 1, 1): {shares}.")
        total = sum(parts)
        cuts = [
            self._nearest_edge(round(self.num_tokens * reached / total))
            for reached in itertools.accumulate(parts, initial=Fraction(0))
        ]
        corpora = []
        for i, (start, stop) in enumerate(itertools.pairwise(cuts)):
            if parts[i] and start == stop:
                raise ConfigError(
                    f"share {i} of split{shares} comes out empty: {self.num_tokens:,} tokens in "
                    "whole documents can't be cut that finely. Make it larger, or zero."
                )
            corpora.append(copy.copy(self))
            corpora[-1]._narrow(self._range[0] + start, self._range[0] + stop)
        return tuple(corpora)

    def __repr__(self) -> str:
        return f"<Corpus of {self.num_tokens:,} {self.dtype} tokens in {len(self.shards):,} shards>"

    def __copy__(self) -> "Corpus":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> tuple[Any, ...]:
        return self._paths, self._options, self._range, self._whole.num_tokens, self._identity()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._paths, self._options, (start, stop), num_tokens, identity = state
        self._open()
        if same_size := self._whole.num_tokens == num_tokens:
            self._narrow(start, stop)
        if not same_size or self._identity() != identity:
            raise ShardError(
                f"{self._paths[0]}: the corpus had {num_tokens:,} tokens when it was pickled, but "
                f"has {self._whole.num_tokens:,} other ones now. Open it again from its paths."
            )

    def _open(self) -> set[str]:
        """Returns the shards whose index is missing from `index_dir`, or unfit for use."""
        describer = Describer(self._options)
        self._files = describer.describe_all(self._paths)
        self._whole = open_native(self._files, self._options)
        return set(describer.indexes.unfit)

    def _doubts(self, masks: list[str], unindexed: set[str]) -> Iterator[str]:
        slow = []
        for files, (path, _, _, warning, stored) in zip(
            self._files, self._whole.shards(), strict=True
        ):
            if warning:
                yield f"{path}: {warning}"
            if path in unindexed and (not stored or files.format == "dolma"):
                slow.append(path)
        if slow:
            yield (
                f"{slow[0]}: the index of {len(slow):,} shard(s) is missing, damaged or out of "
                "date, so their boundaries are found without it. Run `tokenfeed index` again."
            )
        unused = set(masks) - {files.mask.path for files in self._files if files.mask}
        if unused and self._options.label_masks is None and self._options.format != "raw":
            yield (
                f"{min(unused)}: this looks like a loss mask, but its name fits no shard, so it is "
                "not applied. To apply it, pass label_masks."
            )
        names = {
            files.manifest.tokenizer["fingerprint"]: files.manifest.tokenizer["name"]
            for files in self._files
            if files.manifest and files.manifest.tokenizer
        }
        if len(names) > 1:
            yield (
                f"{self._paths[0]}: the shards were made with different tokenizers "
                f"({', '.join(map(str, names.values()))}). Check that their ids agree."
            )

    def _narrow(self, start: int, stop: int) -> None:
        self._range = (start, stop)
        self._native = self._whole.slice(start, stop)
        self._table: _core.DocumentTable | None = None
        self._fingerprint: int | None = None

    def _documents(self) -> _core.DocumentTable:
        if self._table is None:
            self._native.require_documents("counting or reading documents")
            with logged_when_slow("counting documents"):
                self._table = _core.DocumentTable(self._native)
        return self._table

    def _nearest_edge(self, position: int) -> int:
        if position in (0, self.num_tokens) or not self._native.has_documents:
            return position
        self._native.require_documents("split")
        start, stop = self._native.document_at(position)
        return start if position - start <= stop - position else stop

    def _identity(self) -> dict[str, Any]:
        """What a checkpoint or a pickle recognises the data by. The files are read only once."""
        if self._fingerprint is None:
            self._fingerprint = self._native.fingerprint()
        return {
            "num_tokens": self.num_tokens,
            "range": list(self._range),
            "boundaries": self._native.boundary_rule,
            "sample_hash": f"{self._fingerprint:016x}",
        }


def checked_options(
    format: str | None,
    dtype: Any,
    io: str,
    eos_id: int | None,
    bos_id: int | None,
    vocab_size: int | None,
    label_masks: Paths | None,
    index_dir: str | os.PathLike[str] | None,
) -> Options:
    if format is not None:
        check.choice("format", format, FORMATS)
    check.choice("io", io, _core.IoMode.__members__)
    vocab_size = check.optional_integer("vocab_size", vocab_size, 1, check.MAX_ID)
    highest = check.MAX_ID if vocab_size is None else vocab_size - 1
    return Options(
        format,
        None if dtype is None else check.token_dtype(dtype),
        io,
        check.optional_integer("eos_id", eos_id, 0, highest),
        check.optional_integer("bos_id", bos_id, 0, highest),
        vocab_size,
        None if label_masks is None else find_files("label_masks", label_masks),
        None if index_dir is None else absolute(as_path("index_dir", index_dir)),
    )


def open_native(shards: list[ShardFiles], options: Options) -> _core.Corpus:
    sizes = {files.manifest.vocab_size if files.manifest else None for files in shards}
    recorded = None if None in sizes else max(size or 0 for size in sizes)
    return _core.Corpus(
        shards,
        options.format and FORMATS[options.format],
        options.dtype,
        _core.IoMode.__members__[options.io],
        options.eos_id,
        options.bos_id,
        options.vocab_size or recorded,
    )
