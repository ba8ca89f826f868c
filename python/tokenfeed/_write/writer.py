"""The public way to make a dataset."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tokenfeed._base import ConfigError, ShardError, check
from tokenfeed._formats import kinds
from tokenfeed._formats.columns import table_from
from tokenfeed._formats.documents import Documents, Tokens, Weights, pair_entry
from tokenfeed._formats.manifest import Manifest
from tokenfeed._storage.paths import absolute, as_path
from tokenfeed._storage.tables import arrow
from tokenfeed._write import series

_BUFFERED_TOKENS = 1 << 18
_BUFFERED_DOCUMENTS = 4096


class _Labels(NamedTuple):
    """What is stored beside a document's tokens."""

    id: str | None
    row: dict[str, kinds.Value]
    held: kinds.Kinds  # Of the dataset's columns, once they have this row.


class Writer:
    """Writes documents or preference pairs to a new dataset, which `Corpus(folder)` opens.

    The dataset exists once the `with` statement has ended without an error, or `close()` has
    returned.

    Args:
        folder: Made if need be. It must hold no token files.
        dtype: The tokens' type. An id that doesn't fit raises.
        format: "megatron", "llmc" or "raw".
        shard_tokens: A shard ends before the document that would take it past this many.
        eos_id: Recorded in the manifest. It is not added to the documents.
        bos_id: The same, for the id that the documents start with.
        vocab_size: Recorded in the manifest. Every id must be below it.
    """

    _open = False  # `__del__` runs even if `__init__` doesn't.

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        dtype: Any,
        format: str = "megatron",
        shard_tokens: int = series.DEFAULT_SHARD_TOKENS,
        eos_id: int | None = None,
        vocab_size: int | None = None,
        bos_id: int | None = None,
    ) -> None:
        dtype = check.token_dtype(dtype)
        shard_tokens = series.checked_shard_tokens(shard_tokens, format, dtype)
        vocab_size = check.optional_integer("vocab_size", vocab_size, 1, check.MAX_ID)
        highest = min(int(np.iinfo(dtype).max), (vocab_size or check.MAX_ID) - 1)
        eos_id = check.optional_integer("eos_id", eos_id, 0, highest)
        bos_id = check.optional_integer("bos_id", bos_id, 0, highest)
        self._folder = absolute(as_path("folder", folder))
        self._manifest = Manifest(format, dtype, eos_id, vocab_size, bos_id=bos_id)
        self._dataset = series.NewDataset(self._folder, self._manifest, shard_tokens)
        self._kind: str | None = None
        self._tokens: list[Tokens] = []
        self._weights: list[Weights | None] = []
        self._pairs: list[tuple[Any, ...]] = []
        self._labels: list[_Labels] = []
        self._held: kinds.Kinds = {}
        self._buffered = 0
        self._process = os.getpid()
        self._open, self._failed = True, False

    def add(
        self,
        tokens: Any,
        loss_weights: Any = None,
        *,
        id: str | int | None = None,
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        """Stores one document. `loss_weights[i]` is the weight of predicting token i.

        `columns` has the document's flag, number or text for each name.
        """
        labels = self._checked_labels(id, columns)
        ids = self._ids("tokens", tokens)
        weights = None if loss_weights is None else _checked_weights(loss_weights, len(ids))
        self._expect("documents")
        if len(ids):
            self._buffer(ids, weights, labels)

    def add_pair(
        self,
        chosen: Any,
        rejected: Any,
        prompt_length: int,
        reference_logps: Sequence[float] | None = None,
        *,
        id: str | int | None = None,
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        """Stores a preference pair. `chosen` and `rejected` each start with the prompt."""
        labels = self._checked_labels(id, columns)
        sides = self._ids("chosen", chosen), self._ids("rejected", rejected)
        lengths = len(sides[0]), len(sides[1])
        prompt_length = check.integer("prompt_length", prompt_length, 0, check.MAX_COUNT)
        if prompt_length >= min(lengths):
            raise ConfigError(
                f"prompt_length is {prompt_length}, but chosen has {lengths[0]} tokens and "
                f"rejected {lengths[1]}. Each must be the prompt followed by a completion."
            )
        if reference_logps is None:
            entry = pair_entry(*lengths, prompt_length)
            self._expect("pairs without reference_logps")
        else:
            entry = pair_entry(*lengths, prompt_length, _checked_logps(reference_logps))
            self._expect("pairs with reference_logps")
        self._pairs.append(entry)
        self._buffer(np.concatenate(sides), None, labels)

    def close(self) -> None:
        """Finishes the last shard, then writes the manifest."""
        if not self._open and not self._failed:
            return
        self._require_open()
        with self._abandoned_on_error():
            self._flush()
            self._dataset.publish()
        self._open = False

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()
        elif self._open:
            self._abandon()

    def __del__(self) -> None:
        if self._open and self._process == os.getpid():
            self._abandon()
            text = f"{self._folder}: the Writer was never closed, so the dataset is unfinished."
            warnings.warn(text, stacklevel=1)

    def _require_open(self) -> None:
        if self._failed:
            raise ShardError(
                f"{self._folder}: writing failed earlier, so the dataset can't be finished. Write "
                "it again, to an empty folder."
            )
        if not self._open or self._process != os.getpid():
            raise ConfigError(
                f"the Writer of {self._folder} is closed, or was made in another process. Make a "
                "new one, for another folder."
            )

    def _expect(self, kind: str) -> None:
        self._require_open()
        if self._kind not in (None, kind):
            raise ConfigError(
                f"this dataset holds {self._kind}, so it can't hold {kind} too. Write those to "
                "another folder."
            )
        self._kind = kind

    def _ids(self, name: str, tokens: Any) -> Tokens:
        ids = _as_array(tokens)
        if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            found = type(tokens).__name__ if ids is None else f"{ids.dtype} of shape {ids.shape}"
            raise ConfigError(f"{name} must be a flat sequence of integer ids, not {found}.")
        if len(ids) > series.MAX_INT32:
            raise ConfigError(
                f"{name} has {len(ids):,} ids, but a document has at most {series.MAX_INT32:,}. "
                "Add it in parts."
            )
        if cause := series.misfit(ids, self._manifest):
            raise ConfigError(f"{name}: {cause}. Nothing of it was stored.")
        return ids.astype(self._manifest.dtype)

    def _checked_labels(self, id: Any, columns: Any) -> _Labels:
        id = id.tolist() if hasattr(id, "tolist") else id
        if isinstance(id, bool) or not isinstance(id, str | int | None):
            raise ConfigError(f"id must be a string or a whole number, not {id!r}.")
        id = None if id is None else str(id)
        if columns is None:
            return _Labels(id, {}, self._held)
        if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
            raise ConfigError(f"columns must be a dict of names to values, not {columns!r:.80}.")
        arrow()  # If pyarrow is missing, say so now, while the dataset can still be finished.
        try:
            row = {
                str(kinds.plain(name, name)): kinds.plain(name, v) for name, v in columns.items()
            }
            return _Labels(id, row, kinds.merged(self._held, kinds.kinds_of(row)))
        except kinds.KindError as error:
            raise ConfigError(f"columns: {error}. Nothing of this document was stored.") from None

    def _buffer(self, ids: Tokens, weights: Weights | None, labels: _Labels) -> None:
        with self._abandoned_on_error():
            self._tokens.append(ids)
            self._weights.append(weights)
            self._labels.append(labels)
            self._held = labels.held
            self._buffered += len(ids)
            if self._buffered >= _BUFFERED_TOKENS or len(self._tokens) >= _BUFFERED_DOCUMENTS:
                self._flush()

    def _flush(self) -> None:
        documents = Documents.of(self._tokens, self._weights, self._pairs)
        table = table_from([each.row for each in self._labels], self._held) if self._held else None
        self._dataset.add(replace(documents, ids=[each.id for each in self._labels], columns=table))
        self._tokens, self._weights, self._pairs, self._labels, self._buffered = [], [], [], [], 0

    @contextlib.contextmanager
    def _abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        self._open, self._failed = False, True
        self._dataset.discard()


def _as_array(values: Any) -> "np.ndarray[Any, Any] | None":
    try:
        if isinstance(values, bytes):
            return np.frombuffer(values, np.uint8)
        return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (TypeError, ValueError):
        return None


def _as_floats(values: Any) -> Weights | None:
    array = _as_array(values.float() if hasattr(values, "detach") else values)
    if array is None or array.dtype.kind not in "biuf":
        return None
    with np.errstate(over="ignore"):
        floats = array.astype(np.float32)
    return floats if np.isfinite(floats).all() else None


def _checked_weights(loss_weights: Any, count: int) -> Weights:
    weights = _as_floats(loss_weights)
    if weights is None or (weights < 0).any():
        raise ConfigError(
            "loss_weights must be finite numbers, none of them negative. Use 0, not -100, for a "
            "token without loss."
        )
    if weights.shape != (count,):
        raise ConfigError(
            f"loss_weights has the shape {weights.shape}, but there are {count} tokens. Give one "
            "weight for each token, not shifted."
        )
    return weights


def _checked_logps(reference_logps: Any) -> list[float]:
    logps = _as_floats(reference_logps)
    if logps is None or logps.shape != (2,):
        raise ConfigError(
            "reference_logps must be two finite numbers, for chosen and for rejected, not "
            f"{reference_logps!r}."
        )
    return [float(logp) for logp in logps]
