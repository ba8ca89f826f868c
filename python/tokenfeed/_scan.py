"""Reads a whole corpus from start to end, in bounded memory."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from tokenfeed import _core
from tokenfeed._documents import PAIR, Documents

BLOCK = 1 << 22


def blocks(corpus: _core.Corpus) -> Iterator[tuple[int, int]]:
    for start in range(0, corpus.num_tokens, BLOCK):
        yield start, min(start + BLOCK, corpus.num_tokens)


def document_edges(corpus: _core.Corpus) -> Iterator[npt.NDArray[np.int64]]:
    """Arrays of edges, each starting where the last one ended."""
    start = 0
    while start < corpus.num_tokens:
        edges = corpus.edges_around(start, min(start + BLOCK, corpus.num_tokens))
        yield edges
        start = int(edges[-1])


def documents_between(corpus: _core.Corpus, edges: npt.NDArray[np.int64]) -> Documents:
    start, stop = int(edges[0]), int(edges[-1])
    return Documents(
        corpus.tokens(start, stop),
        np.diff(edges),
        corpus.weights(start, stop) if corpus.has_weights else None,
        np.frombuffer(corpus.pairs(start, stop), PAIR) if corpus.has_pairs else None,
    )


def documents(corpus: _core.Corpus) -> Iterator[Documents]:
    """Or, if the corpus has none, blocks of its tokens."""
    found = document_edges(corpus) if corpus.has_documents else map(np.array, blocks(corpus))
    return (documents_between(corpus, edges) for edges in found)
