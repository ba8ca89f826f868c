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
_IGNORE = -100
_ROWS = 256


class Column(NamedTuple):
    """One column of several rows: all their values joined, and how many each row has."""

    values: npt.NDArray[Any]
    lengths: npt.NDArray[np.int64]


class Columns:
    """Knows which columns hold tokens and masks. `key` names the tokens' column, if given."""

    def __init__(self, key: str | None) -> None:
        self._keys = (key,) if key else _TOKEN_KEYS
        self.names = {*self._keys, *_MASK_KEYS, "labels", "attention_mask", "seq_lengths"}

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
        ends = np.cumsum(lengths)

        def refuse(row: Any, cause: str) -> ShardError:
            return ShardError(f"{path}: row {first_row + int(row) + 1}: {cause}.")

        for name, column in columns.items():
            if (
                column.values.dtype.kind not in ("iu" if name == key else "iub")
                and column.values.size
            ):
                raise refuse(0, f"{name!r} holds {column.values.dtype}, not integers")
            sizes = column.lengths
            if name == "seq_lengths":
                sizes = _sums(column.values, np.cumsum(column.lengths))
            if (unequal := sizes != lengths).any():
                raise refuse(unequal.argmax(), f"{name!r} is not as long as {key!r}")
        masks = [columns[name].values != 0 for name in _MASK_KEYS if name in columns]
        real = columns["attention_mask"].values != 0 if "attention_mask" in columns else None
        if "labels" in columns:
            labels = columns["labels"].values
            masks.append(labels != _IGNORE)
            if (wrong := masks[-1] & (labels != tokens) & (True if real is None else real)).any():
                raise refuse(
                    np.searchsorted(ends, wrong.argmax(), side="right"),
                    f"a label is neither -100 nor the token of {key!r} at its place. Only "
                    "unshifted labels can be stored; unshift them, or remove the column",
                )
        weights = np.logical_and.reduce(masks).astype(np.float32) if masks else None
        if "seq_lengths" in columns:  # A packed row is cut into its documents again.
            ends = np.union1d(ends, np.cumsum(columns["seq_lengths"].values, dtype=np.int64))
        # An attention_mask such as 1 1 2 2 2 0 numbers the documents of a packed row.
        if real is not None and (numbers := columns["attention_mask"].values).max(initial=0) > 1:
            ends = np.union1d(ends, np.flatnonzero(np.diff(numbers)) + 1)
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


def _sums(values: npt.NDArray[Any], ends: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    return np.diff(np.concatenate(([0], np.cumsum(values, dtype=np.int64)))[ends], prepend=0)


def _columns_of(rows: list[dict[str, npt.NDArray[Any]]]) -> dict[str, Column]:
    return {
        name: Column(
            np.concatenate([row[name] for row in rows]), np.array([len(row[name]) for row in rows])
        )
        for name in rows[0]
    }
