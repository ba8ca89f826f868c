"""Reads a whole corpus from start to end, in bounded memory."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from tokenfeed import _core
from tokenfeed._formats.documents import Documents

_SPAN_TOKENS = 1 << 22


def spans(corpus: _core.Corpus) -> Iterator[tuple[int, int]]:
    """Starts and stops that cut the corpus into parts small enough to hold in memory."""
    for start in range(0, corpus.num_tokens, _SPAN_TOKENS):
        yield start, min(start + _SPAN_TOKENS, corpus.num_tokens)


def document_edges(corpus: _core.Corpus) -> Iterator[npt.NDArray[np.int64]]:
    """Yields the edges of all documents in parts, such as [0, 3, 7] and then [7, 9, 12]."""
    start = 0
    while start < corpus.num_tokens:
        edges = corpus.edges_around(start, min(start + _SPAN_TOKENS, corpus.num_tokens))
        yield edges
        start = int(edges[-1])


def documents_between(corpus: _core.Corpus, edges: npt.NDArray[np.int64]) -> Documents:
    start, stop = int(edges[0]), int(edges[-1])
    return Documents(
        corpus.tokens(start, stop),
        np.diff(edges),
        corpus.weights(start, stop) if corpus.has_weights else None,
        corpus.pairs(start, stop) if corpus.has_pairs else None,
    )


def documents(corpus: _core.Corpus) -> Iterator[Documents]:
    """Yields all documents, many at a time. Without documents, each of `spans` counts as one."""
    found = document_edges(corpus) if corpus.has_documents else map(np.array, spans(corpus))
    return (documents_between(corpus, edges) for edges in found)


def check_delimiter(corpus: _core.Corpus, purpose: str) -> None:
    """Raises if the corpus's documents depend on an eos_id or a bos_id that never occurs."""
    if corpus.has_documents and corpus.num_tokens:
        corpus.require_documents(purpose)
