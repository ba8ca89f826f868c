"""Token files as one stream."""

import copy
import copyreg
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError, check, warn
from tokenfeed._base.deferring import Deferring, later
from tokenfeed._corpus import splitting, tokenizers
from tokenfeed._corpus.choosing import extracts_chosen_by
from tokenfeed._corpus.delimiters import DelimiterCheck
from tokenfeed._corpus.identity import BOTH_IDS
from tokenfeed._corpus.metadata import Metadata
from tokenfeed._corpus.pieces import is_piece
from tokenfeed._corpus.view import View
from tokenfeed._formats import masks, neox
from tokenfeed._formats.documents import Tokens
from tokenfeed._formats.format import ShardFiles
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
    _view: View = later()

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
            format=format,
            dtype=dtype,
            io=io,
            eos_id=eos_id,
            bos_id=bos_id,
            vocab_size=vocab_size,
            label_masks=label_masks,
            index_dir=index_dir,
            storage_options=storage_options,
            check_tokenizers=check_tokenizers,
        )
        with self._options.storage.keeping_listings():
            self._paths = self._options.shards_in(paths, self._on_fault, may_mix=self._may_mix)
            unindexed = self._open()
            for fault in filter(None, self._faults()):
                self._on_fault(fault)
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
        return len(self._view.documents)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._native.dtype)

    @property
    def shards(self) -> list[Shard]:
        """The files in order.

        A corpus made by `split` or `select` lists only the files that it overlaps, and counts only
        its own tokens in each.
        """
        is_whole = self.num_tokens == self._total_tokens() and not self._native.is_selection
        return [
            Shard(for_users(files.path), files.format, share)
            for files, share in zip(self._files, self._view.tokens_by_shard(), strict=True)
            if share or is_whole
        ]

    def tokens(self, start: int, stop: int) -> Tokens:
        """A copy of the tokens from `start` up to `stop`."""
        start = check.integer("start", start, 0, self.num_tokens)
        return self._native.tokens(start, check.integer("stop", stop, start, self.num_tokens))

    def document(self, i: int) -> Tokens:
        """A copy of document `i`; a negative number counts from the end."""
        return self._native.tokens(*self._span_of(i))

    def document_id(self, i: int) -> str | None:
        """The id that `prepare` kept for document `i`, such as a FASTA entry's name; or None."""
        place = self._native.in_files(self._span_of(i)[:1])
        id: str | None = self._view.metadata.ids(place)[0]
        return id

    def lengths(self) -> npt.NDArray[np.int64]:
        """Each document's length in tokens."""
        return np.diff(self._view.edges())

    def column(self, name: str) -> npt.NDArray[Any]:
        """For each document, its value in a column that was kept. "id" gives the kept ids."""
        self._view.metadata.require_column(name)
        return self._view.metadata.column(name, self._view.places())

    def find(self, piece: Sequence[Any]) -> int:
        """The number of the document in which a piece from `Loader.explain` starts."""
        start, _ = self._view.pieces.spans_of(piece)[0]
        return self._view.documents.number_at(start)

    def select(self, which: Any) -> "Corpus":
        """A corpus of those documents, in that order. Nothing is copied.

        `which` has True or False for each document, or is documents' numbers, which may repeat.
        """
        return self._with(self._view.select(extracts_chosen_by(which, self.num_documents)))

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
                spans += self._view.pieces.spans_of(item)
            elif isinstance(item, list | tuple):
                raise ConfigError(
                    f"items has {item!r}, which is neither a number nor a piece. explain gives a "
                    "list of pieces for each row, so pass one row's list, or join the lists."
                )
            else:
                numbers.append(self._number("a document's number in items", item))
        if self._native.has_pairs:
            spans = [tuple(self._native.edges_around(*span)[[0, -1]]) for span in spans]
        chosen = np.array(numbers, np.int64)[:, None] + (0, 1)
        starts = self._view.documents.starts(chosen) if numbers else chosen
        lines = np.concatenate([np.array(spans, np.int64).ravel(), starts.ravel()]).reshape(-1, 2)
        return self._with(self._view.without(lines) if len(lines) else self._view)

    def split(
        self, *shares: float, seed: int | None = None, groups: Any = None
    ) -> tuple["Corpus", ...]:
        """Divides the corpus, as `split(98, 1, 1, seed=0)` does into a random 98%, 1% and 1%.

        Each part keeps the corpus's order. The documents that `prepare` made of one record stay
        in one part.

        Args:
            seed: Makes the split random, and its shares count records. Without `seed` or `groups`,
                the parts are consecutive, and the shares count tokens.
            groups: A label for each document. A group stays in one part, and the shares count
                groups. Without a seed, they are taken as they first come.
        """
        return tuple(map(self._with, splitting.split(self._view, shares, seed, groups)))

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
        native = self._native
        state = self._paths, options, native.range, self._total_tokens(), self._identity()
        # No arrays, as one that one version of NumPy pickles may not load under another.
        extracts = [each.tobytes() for each in native.extracts()] if native.is_selection else []
        return *state, (native.exclusions() + native.range[0]).tolist(), *extracts

    def _needs_server(self, state: tuple[Any, ...]) -> bool:
        paths, options = state[0], dict(state[1])
        others = *(options.get("label_masks") or ()), options.get("index_dir") or ""
        return any(map(is_url, [*paths, *others]))

    def _unpickle(self, state: tuple[Any, ...]) -> None:
        self._paths, options, (start, stop), num_tokens, identity, *more = state
        # An older pickle may lack the list of exclusions, and only a selection's has extracts.
        exclusions, *extracts = more or [()]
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
        if same_size := self._total_tokens() == num_tokens:
            native = self._native.slice(start, stop)
            if extracts:
                tokens, are_single = extracts
                native = native.select(
                    np.frombuffer(tokens, "<i8"), np.frombuffer(are_single, bool)
                )
            if len(exclusions):
                excluded = np.array(exclusions, np.int64) - start
                native = native.without(excluded.clip(0, native.num_tokens))
            self._view = self._view.of(native)
        if not same_size or self._identity() != identity:
            raise ShardError(
                f"{self._paths[0]}: the corpus had {num_tokens:,} tokens when it was pickled, but "
                f"has {self._total_tokens():,} other ones now. Open it again from its paths."
            )

    def _open(self) -> set[str]:
        """Opens the files. Returns the shards whose index is unusable, or not in `index_dir`."""
        describer = Describer(self._options)
        self._files = describer.describe_all(self._paths)
        whole = open_native(self._files, self._options)
        metadata = Metadata(whole, self._files, self._options.storage)
        check_delimiter = DelimiterCheck(whole, self._files, self._options)
        self._view = View(whole, self._files, metadata, check_delimiter)
        return set(describer.indexes.unfit)

    def _on_fault(self, fault: str) -> None:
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

    @property
    def _native(self) -> _core.Corpus:
        return self._view.native

    def _total_tokens(self) -> int:
        """Those of all the files, of which this corpus may have only a part."""
        return self._files[-1].start + self._files[-1].num_tokens

    def _with(self, view: View) -> "Corpus":
        other = copy.copy(self)
        other._view = view
        return other

    def _number(self, name: str, i: Any) -> int:
        """`i` as the number of a document, from 0."""
        count = self.num_documents
        if not count:
            raise ConfigError(f"there is no document {i!r}, as this corpus has no tokens.")
        return check.integer(name, i, -count, count - 1) % count

    def _span_of(self, i: int) -> tuple[int, int]:
        number = self._number("i", i)
        start, stop = self._view.documents.starts([number, number + 1]).tolist()
        return start, stop

    def _identity(self) -> dict[str, Any]:
        """What a checkpoint or a pickle stores to recognise this data."""
        native = self._native
        return {
            "num_tokens": self.num_tokens,
            "range": list(native.range),
            "boundaries": native.boundary_rule,
            "sample_hash": self._view.sample_hash,
            **({"selection": f"{native.selection_hash():016x}"} if native.is_selection else {}),
        }


def _for_a_child(corpus: Corpus) -> tuple[Any, ...]:
    """How multiprocessing pickles a corpus: with its keys, as only a process of ours gets that."""
    return copyreg.__newobj__, (type(corpus),), Deferring.__getstate__(corpus)  # type: ignore[attr-defined]


ForkingPickler.register(Corpus, _for_a_child)


class TolerantCorpus(Corpus):
    """For those who only look at the files, or can't pass the argument that an error would name."""

    _may_mix = True

    def _on_fault(self, fault: str) -> None:
        warn(fault)
