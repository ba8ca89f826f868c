"""A piece is a run of one input's records, in a form that is cheap to pass to a worker."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from tokenfeed._tools.prepare.records import Record

PIECE_BYTES = 1 << 18
_MOST_RECORDS = 2048


@dataclass
class Piece(ABC):
    """Its records have the places from `first` up to `stop`.

    A place is where a job can continue. It is the index of a line, of a row or of a record.
    """

    first: int
    stop: int
    size: int  # Roughly, in bytes.

    @abstractmethod
    def records(self) -> list[Record]: ...

    def places(self, records: list[Record]) -> list[int]:
        return [record.line - 1 for record in records]

    @property
    def is_urgent(self) -> bool:
        """Whether it may end the job, and so must not wait for the next piece, which may be far."""
        return False


@dataclass
class Parsed(Piece):
    """Records that had to be parsed to find where they end."""

    held: list[Record]

    def records(self) -> list[Record]:
        return self.held

    def places(self, records: list[Record]) -> list[int]:
        return list(range(self.first, self.stop))

    @property
    def is_urgent(self) -> bool:
        return any(record.is_bad for record in self.held[-1:])


def piece_of(first: int, records: list[Record]) -> Parsed:
    return Parsed(first, first + len(records), sum(record.size for record in records), records)


def gathered(records: Iterator[Record]) -> Iterator[Piece]:
    """If reading raises, the records before that are still yielded."""
    first, size, held = 0, 0, []
    try:
        for record in records:
            held.append(record)
            size += record.size
            if size >= PIECE_BYTES or len(held) == _MOST_RECORDS or record.is_bad:
                yield piece_of(first, held)
                first, size, held = first + len(held), 0, []
    except Exception:
        yield piece_of(first, held)
        raise
    yield piece_of(first, held)
