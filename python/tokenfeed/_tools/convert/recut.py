"""--recut: finds the documents again in rows that another tool has packed."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ConfigError
from tokenfeed._formats.documents import Documents
from tokenfeed._formats.format import Reader


def recut_at(read: Reader, eos_id: int | None, bos_id: int | None) -> Reader:
    if (delimiter := bos_id if eos_id is None else eos_id) is None:
        raise ConfigError("--recut needs --eos-id or --bos-id, at which to cut.")
    read = functools.partial(_recut, read, delimiter, ends_document=eos_id is not None)
    return functools.partial(_with_their_bos, read) if eos_id == bos_id else read


def _joined(parts: list[Documents]) -> Documents:
    return Documents.of([part.tokens for part in parts], [part.weights for part in parts])


def _with_their_bos(read: Reader) -> Iterator[Documents]:
    """For one id that is both BOS and EOS. Cut after each 9, `9 5 9` has become `9` and `5 9`."""
    held: list[Documents] = []  # A BOS whose document is in the next batch.
    for batch in read():
        parts = [*held, batch]
        lengths: list[int] = []
        is_open = False
        for length in np.concatenate([part.lengths for part in parts]).tolist():
            if is_open:
                lengths[-1] += length
            else:
                lengths.append(length)
            is_open = length == 1 and not is_open
        joined = replace(_joined(parts), lengths=np.array(lengths, np.int64))
        yield joined.part(0, len(joined) - is_open)
        held = [joined.part(len(joined) - 1, len(joined))] * is_open
    yield from held


def _recut(read: Reader, delimiter: int, *, ends_document: bool) -> Iterator[Documents]:
    """Joins the rows, and cuts them again at each delimiter."""
    held: list[Documents] = []  # What follows the last delimiter so far.

    def cut(whole: Documents, ends: npt.NDArray[np.int64]) -> Documents:
        lengths = np.diff(ends, prepend=0, append=len(whole.tokens))
        return Documents(whole.tokens, lengths, whole.weights)

    for batch in read():
        if batch.pairs is not None:
            raise ConfigError("--recut would take preference pairs apart. Leave it out.")
        if batch.columns is not None:
            raise ConfigError("--recut would part the documents from their columns. Leave it out.")
        held.append(batch)
        if (batch.tokens == delimiter).any():
            whole = _joined(held)
            ends = np.flatnonzero(whole.tokens == delimiter) + ends_document
            parts = cut(whole, ends[ends > 0])
            yield parts.part(0, len(parts) - 1)
            held = [parts.part(len(parts) - 1, len(parts))]
    if len((rest := _joined(held)).tokens):
        yield cut(rest, np.zeros(0, np.int64))
