"""The part of its files that a corpus has: all of them, a slice, or a selection of documents."""

import copy

import numpy as np

from tokenfeed import _core
from tokenfeed._base import ConfigError, check, logged_when_slow
from tokenfeed._corpus.delimiters import DelimiterCheck
from tokenfeed._corpus.identity import sample_hash
from tokenfeed._corpus.metadata import Metadata
from tokenfeed._corpus.pieces import PieceFinder
from tokenfeed._formats.documents import Numbers
from tokenfeed._formats.format import ShardFiles

_BYTES_PER_END = 16  # See csrc/base/ends.h.


class View:
    """It never changes, and caches what takes a while to find out.

    All views of the same files share the last three arguments.
    """

    def __init__(
        self,
        native: _core.Corpus,
        shards: list[ShardFiles],
        metadata: Metadata,
        check_delimiter: DelimiterCheck,
    ) -> None:
        self.native, self._shards = native, shards
        self.metadata, self._check_delimiter = metadata, check_delimiter
        # Before Python 3.12, cached_property holds one lock for all objects, even across a fork.
        self._documents: _core.DocumentTable | None = None
        self._ends: _core.Ends | None = None
        self._pieces: PieceFinder | None = None
        self._sample_hash: str | None = None

    def of(self, native: _core.Corpus) -> "View":
        """Another view of the same files."""
        return View(native, self._shards, self.metadata, self._check_delimiter)

    def select(self, extracts: Numbers) -> "View":
        """`extracts` has a line for each range of documents' numbers; see choosing.py."""
        are_single = extracts[:, 1] - extracts[:, 0] == 1
        return self.of(self.native.select(self.documents.starts(extracts), are_single))

    def without(self, spans: Numbers) -> "View":
        """`spans` has a line for each range of tokens. The documents stay, and so do the caches."""
        rest = copy.copy(self)
        rest.native = self.native.without(spans)
        return rest

    @property
    def may_repeat(self) -> bool:
        """Whether it may have copies of a document, or a record's documents in several places."""
        native = self.native
        return not native.is_in_order or (self.metadata.has_repeats and native.has_documents)

    def require_documents(self, purpose: str) -> None:
        """Raises unless documents can be found, which `purpose` needs. Warns if they look wrong."""
        self.native.require_documents(purpose)
        self._check_delimiter()

    @property
    def documents(self) -> _core.DocumentTable:
        if self._documents is None:
            self.require_documents("counting or reading documents")
            with logged_when_slow("counting documents"):
                self._documents = _core.DocumentTable(self.native)
        return self._documents

    def edges(self) -> Numbers:
        """Where each document starts, and then the end."""
        self._require_room()
        return np.concatenate([[0], self.documents.ends()])

    def places(self) -> Numbers:
        """Where each document starts among the tokens of all the files."""
        return self.native.in_files(self.edges()[:-1])

    @property
    def searchable_ends(self) -> _core.Ends:
        if self._ends is None:
            self._require_room()
            self._ends = self.documents.searchable_ends()
        return self._ends

    @property
    def pieces(self) -> PieceFinder:
        self._pieces = self._pieces or PieceFinder(self._shards, self._ranges())
        return self._pieces

    @property
    def sample_hash(self) -> str:
        self._sample_hash = self._sample_hash or sample_hash(self.native, self.native.boundary_rule)
        return self._sample_hash

    def tokens_by_shard(self) -> list[int]:
        """How many of this view's tokens each shard holds."""
        edges = np.cumsum([0, *(files.num_tokens for files in self._shards)])

        def distances_after(points: Numbers) -> Numbers:
            """For each edge, the sum of its distances from the points before it."""
            points = np.sort(points)
            count = np.searchsorted(points, edges)
            sums: Numbers = count * edges - np.concatenate([[0], np.cumsum(points)])[count]
            return sums

        starts, stops = self._ranges().T
        return list(map(int, np.diff(distances_after(starts) - distances_after(stops))))

    def _ranges(self) -> Numbers:
        """A line for each range of all the files' tokens that makes up this view, in order."""
        return self.native.extracts()[0] + self.native.range[0]

    def _require_room(self) -> None:
        if (size := len(self.documents) * _BYTES_PER_END) > check.MEMORY:
            raise ConfigError(
                f"{self._shards[0].path}: a number for each of {len(self.documents):,} documents "
                f"would take {size:,} bytes, more than this machine has. Use a part of the corpus."
            )
