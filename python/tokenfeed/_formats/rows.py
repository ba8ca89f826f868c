"""Turns the rows of a table, with columns such as input_ids and labels, into documents."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ShardError
from tokenfeed._formats.documents import Documents

_TOKEN_KEYS = ("input_ids", "tokens")
_MASK_KEYS = ("loss_mask", "completion_mask", "assistant_masks")
# The columns that can mark the documents of a packed row. For documents of 2 and 3 tokens:
_LENGTHS = ("seq_lengths", "seq_lens", "doc_lens")  # 2 3
_STARTS = ("seq_start_id", "cu_seqlens")  # 0 2, or 0 2 5
_POSITIONS = ("position_ids",)  # 0 1 0 1 2
_NUMBERS = ("segment_ids", "sequence_id", "seq_idx", "document_ids", "doc_ids")  # 1 1 2 2 2
_IGNORE = -100
_ROWS = 256


class Column(NamedTuple):
    """One column of several rows: all their values joined, and how many each row has."""

    values: npt.NDArray[Any]
    lengths: npt.NDArray[np.int64]


class Columns:
    """Knows which columns hold tokens and masks. `key` names the tokens' column, if given."""

    def __init__(self, key: str | None, dtype: str | None) -> None:
        self.dtype = dtype  # The user's, for a column of bare bytes.
        self._keys = (key,) if key else _TOKEN_KEYS
        self._required = {*self._keys, *_MASK_KEYS, "labels", "attention_mask", "seq_lengths"}
        self.names = {*self._required, *_LENGTHS, *_STARTS, *_POSITIONS, *_NUMBERS}

    def wants(self, name: str, *, is_array: bool) -> bool:
        """Whether to read a column. One such as "sequence_id" may also be just a row's name."""
        return name in self._required or (is_array and name in self.names)

    def token_key(self, path: str, present: Collection[str]) -> str:
        for key in self._keys:
            if key in present:
                return key
        raise ShardError(
            f"{path}: the columns are {', '.join(map(repr, present))}, but none is named "
            f"{' or '.join(map(repr, self._keys))}. Name the tokens' column with --tokens-key; for "
            "text, use `tokenfeed prepare`."
        )

    def documents(self, path: str, first_row: int, columns: Mapping[str, Column]) -> Documents:
        tokens, lengths = columns[key := self.token_key(path, columns)]

        def refuse(row: Any, cause: str) -> ShardError:
            return ShardError(f"{path}: row {first_row + int(row) + 1}: {cause}.")

        for name, (values, sizes) in columns.items():
            is_whole = values.dtype.kind in ("iu" if name == key else "iub") or not values.size
            if name in (*_MASK_KEYS, "attention_mask") and values.dtype.kind == "f":
                if (wrong := (values != 0) & (values != 1)).any():
                    row = np.searchsorted(np.cumsum(sizes), wrong.argmax(), side="right")
                    raise refuse(row, f"{name!r} holds {values[wrong][0]}, not only 0 and 1")
            elif not is_whole:
                raise refuse(0, f"{name!r} holds {values.dtype}, not integers")
            if name in _LENGTHS:
                sizes = _sums(values, np.cumsum(sizes))
            if name in _STARTS:
                rows = np.repeat(np.arange(len(sizes)), sizes)
                if (beyond := values > lengths[rows]).any():
                    raise refuse(rows[beyond.argmax()], f"{name!r} points past the end of {key!r}")
            elif name not in (*_NUMBERS, *_POSITIONS) and (unequal := sizes != lengths).any():
                raise refuse(unequal.argmax(), f"{name!r} is not as long as {key!r}")
        ends = _document_ends(columns, lengths)
        masks = [columns[name].values != 0 for name in _MASK_KEYS if name in columns]
        if "seq_start_id" in columns and "loss_mask" in columns:
            # NeMo's mask says whether the next token has loss, and not this one.
            masks[0] = np.roll(masks[0], 1)
            masks[0][np.append(0, ends)[np.append(0, ends) < len(tokens)]] = False
        real = _without_padding(columns, lengths)
        if "labels" in columns:
            labels = columns["labels"].values
            masks.append(labels != _IGNORE)
            if (wrong := masks[-1] & (labels != tokens) & (True if real is None else real)).any():
                raise refuse(
                    np.searchsorted(np.cumsum(lengths), wrong.argmax(), side="right"),
                    f"a label is neither -100 nor the token of {key!r} at its place. Only "
                    "unshifted labels can be stored; unshift them, or remove the column",
                )
        weights = np.logical_and.reduce(masks).astype(np.float32) if masks else None
        lengths = np.diff(ends, prepend=0)
        if real is not None and not real.all():
            lengths = _sums(real, ends)
            tokens, weights = tokens[real], None if weights is None else weights[real]
        return Documents(
            tokens if tokens.size else tokens.astype(np.uint8), lengths[lengths > 0], weights
        )

    def gathered(
        self, path: str, rows: Iterable[dict[str, npt.NDArray[Any]]]
    ) -> Iterator[Documents]:
        """Collects single rows into Documents, for formats that are read a row at a time."""
        source, first = iter(rows), 0
        while held := list(itertools.islice(source, _ROWS)):
            yield self.documents(path, first, _columns_of(held))
            first += len(held)


def _without_padding(
    columns: Mapping[str, Column], lengths: npt.NDArray[np.int64]
) -> npt.NDArray[np.bool_] | None:
    """Which tokens are not padding, if a column says so."""
    if "attention_mask" in columns:
        return columns["attention_mask"].values.astype(bool)
    if "segment_ids" in columns and np.array_equal(columns["segment_ids"].lengths, lengths):
        numbers = columns["segment_ids"].values
        # Where the documents are numbered from 1, padding has 0.
        if numbers[(np.cumsum(lengths) - lengths)[lengths > 0]].all():
            return numbers.astype(bool)
    return None


def _document_ends(
    columns: Mapping[str, Column], lengths: npt.NDArray[np.int64]
) -> npt.NDArray[np.int64]:
    """Where the rows end, and the documents that are packed within them."""
    ends = [row_ends := np.cumsum(lengths)]
    for name, (values, sizes) in columns.items():
        if name in _LENGTHS:
            ends.append(np.cumsum(values, dtype=np.int64))
        elif name in _STARTS:  # These may be padded with -1.
            ends.append(np.repeat(row_ends - lengths, sizes) + values.astype(np.int64).clip(0))
        elif not np.array_equal(sizes, lengths):
            continue  # It has no value for each token, so it means something else.
        elif name in _POSITIONS:
            ends.append(np.flatnonzero(values[1:] <= values[:-1]) + 1)
        elif name in ("attention_mask", "segment_ids") and values.max(initial=0) <= 1:
            continue  # It only marks padding, or BERT's two sentences.
        elif name in (*_NUMBERS, "attention_mask"):
            ends.append(np.flatnonzero(values[1:] != values[:-1]) + 1)
    return np.unique(np.concatenate(ends))


def _sums(values: npt.NDArray[Any], ends: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    return np.diff(np.concatenate(([0], np.cumsum(values, dtype=np.int64)))[ends], prepend=0)


def _columns_of(rows: list[dict[str, npt.NDArray[Any]]]) -> dict[str, Column]:
    return {
        name: Column(
            np.concatenate([row[name] for row in rows]), np.array([len(row[name]) for row in rows])
        )
        for name in rows[0]
    }
