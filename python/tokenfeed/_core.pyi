from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenfeed._formats.format import ShardFiles

_Cursor = tuple[int, int, int, int]

# A batch's values, rows, tokens, seconds waited, width and bytes in use. The values are, in order:
# each side's segments, max_seqlen, num_targets and num_labels; False, for use_cache; and each
# side's tensors. Without `wrap`, the whole buffer comes in their place: the one lent, or an array.
Taken: TypeAlias = tuple[list[Any], int, int, float, int, int]

FIELDS: list[str]
UNLIMITED: int

def simd_path() -> str: ...

class IoMode:
    __members__: ClassVar[dict[str, IoMode]]

class Packing:
    __members__: ClassVar[dict[str, Packing]]

class Overflow:
    __members__: ClassVar[dict[str, Overflow]]

class Segmentation:
    whole_row: ClassVar[Segmentation]
    pieces: ClassVar[Segmentation]
    documents: ClassVar[Segmentation]

class Corpus:
    def __init__(
        self,
        shards: list[ShardFiles],
        parser: str | None,
        dtype: str | None,
        io: IoMode,
        eos_id: int | None,
        bos_id: int | None,
        vocab_size: int | None,
        /,
    ) -> None: ...
    @property
    def num_tokens(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def has_documents(self) -> bool: ...
    @property
    def boundary_rule(self) -> str: ...
    @property
    def has_weights(self) -> bool: ...
    @property
    def has_pairs(self) -> bool: ...
    @property
    def has_logps(self) -> bool: ...
    def shards(self) -> list[tuple[str, int, str, bool]]:
        """Each file's format, token count and warning, and whether it stores boundaries."""
    def weights(self, start: int, stop: int, /) -> npt.NDArray[np.float32]: ...
    def pairs(self, start: int, stop: int, /) -> bytes:
        """The entries of the pairs that start in this range."""
    def edges_around(self, start: int, stop: int, /) -> npt.NDArray[np.int64]:
        """The edges of the documents that hold some of this range, which is not empty."""
    def tokens(self, start: int, stop: int, /) -> npt.NDArray[np.integer[Any]]: ...
    def slice(self, start: int, stop: int, /) -> Corpus: ...
    def require_documents(self, purpose: str, /) -> None: ...
    def document_at(self, position: int, /) -> tuple[int, int]: ...
    def fingerprint(self) -> int: ...

class DocumentTable:
    def __init__(self, corpus: Corpus, /) -> None: ...
    def __len__(self) -> int: ...
    def document(self, number: int, /) -> tuple[int, int]: ...

class RowSource: ...

class Slicing:
    batch_size: int
    def __init__(
        self, batch_size: int, rank: int, world_size: int, drop_last: bool, max_batches: int, /
    ) -> None: ...

def explain(rows: RowSource, slicing: Slicing, /) -> list[list[tuple[str, int, int]]]: ...

class Dataset:
    def __init__(
        self,
        sources: Sequence[tuple[str, Corpus, int]],
        seq_len: int,
        packing: Packing,
        overflow: Overflow,
        shuffle: bool,
        seed: int,
        endless: bool,
        geometry: tuple[int, int, int] | None,
        /,
    ) -> None: ...
    def advance(
        self, rows: int, cursors: Sequence[_Cursor], count: int, /
    ) -> tuple[int, list[_Cursor]]: ...
    def rows_from(self, rows: int, cursors: Sequence[_Cursor], /) -> RowSource: ...
    def audit(self, source: int, /) -> tuple[int, int, int, int]:
        """One epoch's rows, tokens, truncated tokens and dropped tokens."""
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
    @property
    def order_bytes(self) -> int: ...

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
    def __init__(
        self,
        mask_id: int,
        low: int,
        high: int,
        special_ids: Sequence[int],
        rate: float,
        mask_share: float,
        random_share: float,
        seed: int,
        source_names: Sequence[str],
        /,
    ) -> None: ...

class EndOfDocument:
    def __init__(self, id: int, resets_positions: bool, masks_loss: bool, /) -> None: ...

class FillSpec:
    def __init__(
        self,
        fields: Sequence[str],
        batch_size: int,
        seq_len: int,
        wide_ids: bool,
        max_segments: int | None,
        pad_ids: Sequence[int],
        segmentation: Segmentation,
        transform: MaskedLM | None,
        end_of_document: EndOfDocument | None,
        compact: str | None,
        /,
    ) -> None: ...
    @property
    def buffer_bytes(self) -> int: ...
    @property
    def side_bytes(self) -> int:
        """What the fields of one side take."""
    def expansion(self) -> bytes: ...
    def regions(self) -> list[tuple[str, str, int, list[int]]]:
        """Each tensor's field, dtype, byte offset and shape."""

def expand_on_host(layout: bytes, compact: int, buffer: int, segments: int, /) -> None:
    """What the CUDA kernel does, for tests."""

class Run:
    def __init__(
        self,
        rows: RowSource,
        slicing: Slicing,
        spec: FillSpec,
        num_threads: int,
        depth: int,
        lent: bool,
        wrap: Callable[[Any], Any] | None,
        /,
    ) -> None: ...
    @property
    def is_inherited(self) -> bool: ...
    def lend(self, owner: object, address: int, /) -> None: ...
    def next(self) -> Taken | None: ...
    def stop(self) -> None: ...
