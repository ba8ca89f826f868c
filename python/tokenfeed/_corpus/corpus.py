"""Token files as one stream."""

import copy
import copyreg
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError, check, logged_when_slow, warn
from tokenfeed._base.deferring import Deferring, later
from tokenfeed._corpus import delimiters, tokenizers
from tokenfeed._corpus.document_ids import DocumentIds
from tokenfeed._corpus.identity import BOTH_IDS, sample_hash
from tokenfeed._corpus.pieces import PieceFinder, is_piece
from tokenfeed._formats import masks, neox
from tokenfeed._formats.documents import Tokens
from tokenfeed._formats.format import ShardFiles
from tokenfeed._formats.joins import joins_between
from tokenfeed._formats.opening import Describer, Options, doubts_about_headers, open_native
from tokenfeed._storage import keys
from tokenfeed._storage.paths import Paths, for_users, is_url


class Shard(NamedTuple):
    path: Path | str  # A URL is a str.
    format: str
    num_tokens: int


class Corpus(Deferring):
    """Token files, read in place as one stream. Their headers are validated here.

    Args:
        paths: A file, folder, glob or Megatron prefix, or a list of these. Each may be a
            URL that starts with s3://, gs://, az://, http://, https:// or hf://.
        format: A name such as "megatron" or "raw"; recognised from content by default.
        dtype: The tokens' type. Headerless files need it; other files must agree with it.
        eos_id: The id that ends a document, where no boundaries are stored.
        bos_id: The id that starts a document, used if there is no `eos_id`, or if it is the same.
        vocab_size: If given, a batch with an id outside it raises.
        io: "mmap", "pread", or "auto" for mmap on local disks only.
        label_masks: For each shard, a file with a byte for each token: 1 if it has loss.
            `()` says that there are none, whatever lies beside the shards.
        index_dir: The folder to which `tokenfeed index` wrote, if not beside the shards.
        storage_options: For URLs: obstore's options, such as `region` and keys.
        check_tokenizers: If false, the ids are taken to agree with any tokenizer's.
    """

    __module__ = "tokenfeed"  # The name under which it is pickled.
    _may_mix = False  # Whether a folder may hold several splits.
    _options: Options = later()
    _paths: list[str] = later()
    _files: list[ShardFiles] = later()
    _whole: _core.Corpus = later()  # All the files, of which a split has only a part.
    _range: tuple[int, int] = later()
    _native: _core.Corpus = later()
    _ids: DocumentIds = later()
    _unchecked: list[_core.Corpus] = later()
    _table: _core.DocumentTable | None = later()
    _finder: PieceFinder | None = later()
    _sample_hash: str | None = later()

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
        storage_options: Mapping[str, Any] | None = None,
        check_tokenizers: bool = True,
    ) -> None:
        self._options = Options(
            *(format, dtype, io, eos_id, bos_id, vocab_size, label_masks, index_dir),
            storage_options=storage_options,
            check_tokenizers=check_tokenizers,
        )
        with self._options.storage.keeping_listings():
            self._paths = self._options.shards_in(paths, self._object, may_mix=self._may_mix)
            unindexed = self._open()
            self._narrow(0, self._whole.num_tokens)
            for fault in filter(None, self._faults()):
                self._object(fault)
            for doubt in self._doubts(unindexed):
                warn(doubt)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ForkingPickler.register(cls, _for_a_child)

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
        """The files in order.

        A corpus made by `split` lists only the files that it overlaps, and counts only its own
        tokens in each.
        """
        start, stop = self._range
        shards = []
        for files in self._files:
            share = min(files.start + files.num_tokens, stop) - max(files.start, start)
            if share > 0 or self.num_tokens == self._whole.num_tokens:
                shards.append(Shard(for_users(files.path), files.format, share))
        return shards

    def tokens(self, start: int, stop: int) -> Tokens:
        """A copy of the tokens from `start` up to `stop`."""
        start = check.integer("start", start, 0, self.num_tokens)
        return self._native.tokens(start, check.integer("stop", stop, start, self.num_tokens))

    def document(self, i: int) -> Tokens:
        """A copy of document `i`; a negative number counts from the end."""
        return self._native.tokens(*self._span_of(i))

    def document_id(self, i: int) -> str | None:
        """The id that `prepare` kept for document `i`, such as a FASTA entry's name; or None."""
        return self._ids.at(self._range[0] + self._span_of(i)[0])

    def find(self, piece: Sequence[Any]) -> int:
        """The number of the document in which a piece from `Loader.explain` starts."""
        start, _ = self._pieces().spans_of(piece)[0]
        return self._documents().number_at(start)

    def without(self, items: Iterable[int | Sequence[Any]]) -> "Corpus":
        """A corpus with the same rows, in which these items are padding.

        Each item is a document's number, or a piece from `Loader.explain`. A preference pair goes
        whole. A saved state does not depend on the items, so they may change at any resume.
        """
        is_single = isinstance(items, str | bytes) or getattr(items, "ndim", 1) == 0
        if is_single or is_piece(items) or not isinstance(items, Iterable):
            raise ConfigError(f"items must be a list of numbers or pieces, not {items!r}.")
        numbers, spans = [], []
        for item in items:
            if is_piece(item):
                spans += self._pieces().spans_of(item)
            elif isinstance(item, list | tuple):
                raise ConfigError(
                    f"items has {item!r}, which is neither a number nor a piece. explain gives a "
                    "list of pieces for each row, so pass one row's list, or join the lists."
                )
            else:
                numbers.append(self._number("a document's number in items", item))
        if self._native.has_pairs:
            spans = [tuple(self._native.edges_around(*span)[[0, -1]]) for span in spans]
        rest = copy.copy(self)
        if spans:
            rest._exclude(np.array(spans, np.uint64))
        if numbers:
            rest._exclude(self._documents().documents(sorted(numbers)))
        return rest

    def split(self, *shares: float) -> tuple["Corpus", ...]:
        """Cuts the corpus into consecutive parts, as `split(98, 1, 1)` does into 98%, 1% and 1%.

        Each cut moves to the nearest edge of a document, if the corpus has documents. The
        documents that `prepare` made of one chat stay in one part.
        """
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
        if self._is_deferred:
            return f"<Corpus of {self._deferred[0][0]}, not opened yet>"
        return f"<Corpus of {self.num_tokens:,} {self.dtype} tokens in {len(self.shards):,} shards>"

    def __copy__(self) -> "Corpus":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: Any) -> "Corpus":
        return copy.copy(self)  # Nothing in it ever changes.

    def __getstate__(self) -> tuple[Any, ...]:
        """Without keys, as a pickle may end up in a checkpoint that others get."""
        paths, options, *rest = super().__getstate__()
        public = {
            "storage_options": keys.options_without_keys(options.get("storage_options", {})),
            "addresses": keys.addresses_without_keys(options.get("addresses", {})),
        }
        return paths, options | public, *rest

    def _to_pickle(self) -> tuple[Any, ...]:
        options = self._options.arguments()
        state = self._paths, options, self._range, self._whole.num_tokens, self._identity()
        # A list, as an array that one version of NumPy pickles may not load under another.
        return *state, self._native.exclusions().tolist()

    def _needs_server(self, state: tuple[Any, ...]) -> bool:
        paths, options = state[0], dict(state[1])
        others = *(options.get("label_masks") or ()), options.get("index_dir") or ""
        return any(map(is_url, [*paths, *others]))

    def _unpickle(self, state: tuple[Any, ...]) -> None:
        self._paths, options, (start, stop), num_tokens, identity, *exclusions = state
        try:
            self._options = Options(**options)
            self._options.joins_bos = BOTH_IDS in identity["boundaries"]
            with self._options.storage.keeping_listings():
                self._options.storage.remote.expect(filter(is_url, self._paths))
                self._open()
        except ShardError as error:
            if not self._needs_server(state):
                raise
            raise ShardError(
                f"{error} This corpus comes from a pickle, which holds no keys. If it needs some, "
                "set them in the environment, or open it again from its URLs."
            ) from None
        if exclusions and len(exclusions[0]):  # An older pickle may lack the list.
            self._whole = self._whole.without(np.array(exclusions[0], np.uint64))
        if same_size := self._whole.num_tokens == num_tokens:
            self._narrow(start, stop)
        if not same_size or self._identity() != identity:
            raise ShardError(
                f"{self._paths[0]}: the corpus had {num_tokens:,} tokens when it was pickled, but "
                f"has {self._whole.num_tokens:,} other ones now. Open it again from its paths."
            )

    def _open(self) -> set[str]:
        """Opens the files. Returns the shards whose index is unusable, or not in `index_dir`."""
        describer = Describer(self._options)
        self._files = describer.describe_all(self._paths)
        self._whole = open_native(self._files, self._options)
        self._unchecked = [self._whole]  # Shared with its splits, so that they warn only once.
        self._ids = DocumentIds(self._whole, self._files, self._options.storage)
        return set(describer.indexes.unfit)

    def _object(self, fault: str) -> None:
        raise ShardError(fault)

    def _faults(self) -> Iterator[str | None]:
        """Yields what would make the batches wrong, unless an argument says that it is meant."""
        options, storage = self._options, self._options.storage
        if options.format is None:
            yield from (f"{files.path}: {files.warning}" for files in self._files if files.warning)
        unmasked = [files.path for files in self._files if not (files.mask or files.manifest)]
        if options.label_masks is None and options.format != "raw":
            yield from (masks.refusal_for(storage, path) for path in unmasked if is_url(path))
        beside = (neox.labels_of(storage, path) for path in unmasked)
        if options.label_masks is None and (labels := next(filter(None, beside), None)):
            yield (
                f"{labels}: these labels of GPT-NeoX's say which tokens have loss. Pass this file "
                "as label_masks; or label_masks=(), to give every token loss."
            )
        if options.check_tokenizers:
            yield tokenizers.conflict_among(self._files, "Corpus")

    def _doubts(self, unindexed: set[str]) -> Iterator[str]:
        """Yields warnings about the shards."""
        yield from doubts_about_headers(self._files, self._options)
        slow = [
            files.path
            for files in self._files
            if files.path in unindexed and (files.table or not files.stores_boundaries)
        ]
        if slow:
            yield (
                f"{slow[0]}: the index of {len(slow):,} shard(s) is missing, damaged or out of "
                "date, so their boundaries are found without it. Run `tokenfeed index` again."
            )

    def _narrow(self, start: int, stop: int) -> None:
        """Limits this corpus to the tokens from `start` up to `stop` of all its files."""
        self._range = (start, stop)
        self._native = self._whole.slice(start, stop)
        self._table = self._finder = self._sample_hash = None

    def _exclude(self, spans: npt.NDArray[np.uint64]) -> None:
        """`spans` has a line for each range of this corpus's tokens."""
        self._whole = self._whole.without(spans + np.uint64(self._range[0]))
        self._native = self._whole.slice(*self._range)

    def _require_documents(self, purpose: str) -> None:
        """Raises unless documents can be found, which `purpose` needs. Warns if they look wrong."""
        self._native.require_documents(purpose)
        if self._unchecked and not any(files.stores_boundaries for files in self._files):
            ids = self._options.eos_id, self._options.bos_id
            if doubt := delimiters.doubt_about(self._unchecked.pop(), *ids):
                warn(f"{self._paths[0]}: {doubt}")

    def _documents(self) -> _core.DocumentTable:
        if self._table is None:
            self._require_documents("counting or reading documents")
            with logged_when_slow("counting documents"):
                self._table = _core.DocumentTable(self._native)
        return self._table

    def _pieces(self) -> PieceFinder:
        self._finder = self._finder or PieceFinder(self._files, *self._range)
        return self._finder

    def _number(self, name: str, i: Any) -> int:
        """`i` as the number of a document, from 0."""
        count = self.num_documents
        if not count:
            raise ConfigError(f"there is no document {i!r}, as this corpus has no tokens.")
        return check.integer(name, i, -count, count - 1) % count

    def _span_of(self, i: int) -> tuple[int, int]:
        [[start, stop]] = self._documents().documents([self._number("i", i)]).tolist()
        return start, stop

    def _nearest_edge(self, position: int) -> int:
        if position in (0, self.num_tokens) or not self._native.has_documents:
            return position
        self._require_documents("split")
        start, stop = self._native.document_at(position)
        at = self._range[0] + position
        inner = joins_between(self._options.storage, self._files, at, at + 1) - self._range[0]
        while start and start in inner:
            start = self._native.document_at(start - 1)[0]
        while stop < self.num_tokens and stop in inner:
            stop = self._native.document_at(stop)[1]
        return start if position - start <= stop - position else stop

    def _identity(self) -> dict[str, Any]:
        """What a checkpoint or a pickle stores to recognise this data. Its hash is cached."""
        if self._sample_hash is None:
            self._sample_hash = sample_hash(self._native, self._native.boundary_rule)
        return {
            "num_tokens": self.num_tokens,
            "range": list(self._range),
            "boundaries": self._native.boundary_rule,
            "sample_hash": self._sample_hash,
        }


def _for_a_child(corpus: Corpus) -> tuple[Any, ...]:
    """How multiprocessing pickles a corpus: with its keys, as only a process of ours gets that."""
    return copyreg.__newobj__, (type(corpus),), Deferring.__getstate__(corpus)  # type: ignore[attr-defined]


ForkingPickler.register(Corpus, _for_a_child)


class TolerantCorpus(Corpus):
    """For those who only look at the files, or can't pass the argument that an error would name."""

    _may_mix = True

    def _object(self, fault: str) -> None:
        warn(fault)
