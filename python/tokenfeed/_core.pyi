from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Final, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenfeed._formats.format import ShardFiles
from tokenfeed._formats.opening import Options, Vocabulary
from tokenfeed._position.place import Cursor
from tokenfeed._run.contents import Contents
from tokenfeed._settings import Settings
from tokenfeed._settings.masked_lm import MaskedLM as _Masking

HAZARDS: Final[list[str]]
SLICE_LAYOUTS: Final[list[str]]
FIELDS: list[str]
IO_MODES: list[str]
PACKINGS: list[str]
OVERFLOWS: list[str]
UNLIMITED: int
MOST_LANES: int
PAIR: np.dtype[np.void]

_Place: TypeAlias = tuple[int, list[Cursor]]  # The rows before it, and the cursors.
_Ranges: TypeAlias = npt.NDArray[np.int64]  # A line for each, with its start and stop.

def simd_path() -> str: ...

FEW_SHARDS: Final[int]

class Fetcher:
    def __init__(self, command: list[bytes], environment: list[bytes], /) -> None: ...

class Store:
    def __init__(self, fetcher: Fetcher, settings: bytes, /) -> None: ...
    def ask(self, url: str, question: bytes, start: int, stop: int, /) -> bytes: ...

class RemoteFile:
    def __init__(self, store: Store, question: bytes, size: int, /) -> None: ...

class Corpus:
    is_remote: Final[bool]
    num_tokens: Final[int]
    dtype: Final[str]
    has_documents: Final[bool]
    boundary_rule: Final[str]
    has_weights: Final[bool]
    has_pairs: Final[bool]
    has_logps: Final[bool]
    first_id: Final[int | None]
    last_id: Final[int | None]
    def __init__(
        self,
        shards: list[ShardFiles],
        options: Options,
        vocabulary: Vocabulary,
        find_remote: Callable[[str], RemoteFile | None] | None,
        /,
    ) -> None: ...
    def shards(self) -> list[tuple[str, int, str, bool]]:
        """Each file's format, token count and warning, and whether it stores boundaries."""
    has_exclusions: Final[bool]
    def exclusions(self) -> _Ranges: ...
    def without(self, tokens: _Ranges, /) -> Corpus: ...
    range: Final[tuple[int, int]]  # Where in all the files it lies, or what it was selected from.
    is_selection: Final[bool]
    is_in_order: Final[bool]  # Whether its tokens come in the files' order, and so each only once.
    def select(self, tokens: _Ranges, are_single: npt.NDArray[np.bool_], /) -> Corpus:
        """For each extract: its start and stop, and whether it is known to be one document."""
    def extracts(self) -> tuple[_Ranges, npt.NDArray[np.bool_]]:
        """The arguments that select this corpus from its `range`."""
    def selection_hash(self) -> int: ...
    def in_files(self, positions: npt.ArrayLike, /) -> npt.NDArray[np.int64]:
        """Where these tokens are among those of all the files."""
    def weights(self, start: int, stop: int, /) -> npt.NDArray[np.float32]: ...
    def pairs(self, start: int, stop: int, /) -> npt.NDArray[np.void]:
        """The entries of the pairs that start in this range."""
    def edges_around(self, start: int, stop: int, /) -> npt.NDArray[np.int64]:
        """The edges of the documents that hold some of this range, which is not empty."""
    def tokens(self, start: int, stop: int, /) -> npt.NDArray[np.integer[Any]]: ...
    def slice(self, start: int, stop: int, /) -> Corpus: ...
    def require_documents(self, purpose: str, /) -> None: ...
    def document_at(self, position: int, /) -> tuple[int, int]: ...
    def fingerprint(self, with_edges: bool, /) -> int: ...

class Ends: ...

class DocumentTable:
    def __init__(self, corpus: Corpus, /) -> None: ...
    def __len__(self) -> int: ...
    def starts(self, numbers: npt.ArrayLike, /) -> npt.NDArray[np.int64]:
        """As a flat array. The number after the last document's gives the corpus's end."""
    def ends(self) -> npt.NDArray[np.int64]: ...
    def searchable_ends(self) -> Ends: ...
    def number_at(self, position: int, /) -> int: ...

def draw(size: int, seed: int, start: int, stop: int, /) -> npt.NDArray[np.int64]:
    """Those entries of a random permutation of the numbers below `size`."""

class RowSource: ...

class Slicing:
    def balance(
        self, steps: int, skipped: int, order: Order, ranks: int, by_length: bool, /
    ) -> None: ...
    max_rows: int
    batch_size: Final[int]
    def __init__(
        self, batch_size: int, rank: int, world_size: int, drop_last: bool, max_batches: int, /
    ) -> None: ...

def explain(rows: RowSource, slicing: Slicing, /) -> list[list[tuple[str, int, int]]]: ...

class Order:
    def __init__(self, settings: Settings, geometry: Sequence[int] | None, /) -> None: ...
    def tokens_before(self, num_tokens: int, name: str, cursor: Cursor, /) -> int:
        """Those of the cursor's epoch, in an order without windows."""
    def from_length(
        self, old_length: int, num_tokens: int, name: str, cursor: Cursor, /
    ) -> tuple[Cursor, int, int]:
        """The members of `Relength`, in csrc/plan/blocks/block_order.h."""
    def count_windows(self, num_tokens: int, /) -> int: ...
    def pack_sample(self, corpus: Corpus, name: str, /) -> list[int]:
        """The members of a `Tally`."""

CREDIT_BITS: Final[int]

class Schedule:
    def __init__(
        self,
        weights: Sequence[tuple[str, int]],
        order: Order,
        is_periodic: bool,
        first_row: int,
        credits: Sequence[int],
        /,
    ) -> None: ...
    def counts(self, rows: int, /) -> list[int]: ...

class Dataset:
    def __init__(
        self, sources: Sequence[tuple[str, Corpus, int]], order: Order, endless: bool, /
    ) -> None: ...
    def reweighted(self, schedule: Schedule, /) -> Dataset: ...
    def count_rows(self, source: int, /) -> int: ...
    def free_blocks(self) -> None: ...
    def bytes_held(self, place: _Place, ranks: int, /) -> int: ...
    def advance(self, place: _Place, count: int, /) -> _Place: ...
    def between(self, first: _Place, last: _Place, rows: int, /) -> _Place: ...
    def rows_from(self, place: _Place, /) -> RowSource: ...
    def audit(self, source: int, /) -> list[int]:
        """The members of one epoch's `Tally`."""
    def first_loss(self) -> str | None: ...

class EsmShape:
    def __init__(self, row_tokens: int, world_size: int, exact: bool, /) -> None: ...

def esm_plain_rows(corpus: Corpus, shape: EsmShape, /) -> RowSource: ...

class EsmPaddedRows(RowSource):
    def __init__(self, corpus: Corpus, shape: EsmShape, max_epochs: int, /) -> None: ...
    def after_reset(self, batches: int, /) -> EsmPaddedRows: ...

def listed_rows(
    corpus: Corpus, starts: npt.ArrayLike, lengths: npt.ArrayLike, end_with_target: bool, /
) -> RowSource:
    """The two arrays have a line for each row, and a column for each of its pieces."""

def sequence_lengths(corpus: Corpus, /) -> npt.NDArray[np.uint32]: ...

class MegatronShape:
    def __init__(
        self, first: int, stop: int, seq_len: int, epochs: int, samples: int, early: int | None, /
    ) -> None: ...
    order_bytes: Final[int]

class Memory:
    def __buffer__(self, flags: int, /) -> memoryview: ...

def build_megatron_order(
    shape: MegatronShape, lengths: npt.NDArray[np.uint32], seed: int, /
) -> Memory: ...

class MegatronOrder:
    def __init__(
        self, corpus: Corpus, shape: MegatronShape, path: bytes, memory: Memory | None, /
    ) -> None: ...
    def __len__(self) -> int: ...

def megatron_rows(
    sources: Sequence[MegatronOrder],
    weights: Sequence[float],
    size: int,
    exhaustive: bool,
    first: int,
    end_with_target: bool,
    /,
) -> RowSource: ...

class MaskedLM:
    def __init__(self, masking: _Masking, seed: int, source_names: Sequence[str], /) -> None: ...

class EndOfDocument:
    def __init__(self, id: int, resets_positions: bool, masks_loss: bool, /) -> None: ...

class FillSpec:
    buffer_bytes: Final[int]
    side_bytes: Final[int]  # The bytes that the fields of one side take.
    def __init__(
        self,
        contents: Contents,
        fields: Sequence[str],
        batch_size: int,
        max_segments: int | None,
        /,
    ) -> None: ...
    def expansion(self) -> bytes: ...

def expand_on_host(layout: bytes, compact: int, buffer: int, segments: int, /) -> None:
    """What the CUDA kernel does, for tests."""

class Run:
    def __init__(
        self,
        rows: RowSource,
        slicing: Slicing,
        spec: FillSpec,
        keys: Sequence[tuple[str, int, str]],
        num_threads: int,
        depth: int,
        lent: bool,
        bundle_bytes: int,
        torch: ModuleType | None,
        /,
    ) -> None: ...
    is_inherited: Final[bool]  # Whether it was started before this process forked from its parent.
    def lend(self, owner: object, address: int, /) -> None: ...
    def __next__(self) -> tuple[dict[str, Any], int, int, float, int, int]:
        """A `Filled`, as _run/run.py defines it.

        Without `torch`, each tensor's key holds a tuple: its dtype's name, byte offset and sizes.
        The extra key "_buffer" then holds three things: the buffer, which is the one that was lent
        or else an array; how many of its bytes are in use; and the first side's number of segments.
        """
    def close(self) -> None: ...
