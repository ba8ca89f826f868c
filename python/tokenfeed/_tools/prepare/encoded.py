"""What became of some consecutive records of one input."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tokenfeed._base import TokenfeedError
from tokenfeed._formats import kinds
from tokenfeed._formats.documents import Documents, Numbers, Tokens, Weights
from tokenfeed._tools.prepare.summary import Note


class Example(NamedTuple):
    """One document."""

    tokens: Tokens
    weights: Weights | None = None
    pair: tuple[Any, ...] | None = None


@dataclass
class Encoded:
    """Each record is known by its index here. Arrays spare the main process a loop over them."""

    documents: Documents
    origins: Numbers  # For each document, the record that it came from.
    lines: Numbers  # Each record's Record.line.
    notes: list[tuple[Note, ...]]  # What the summary counts records as, without repeats.
    noted: Numbers  # For each record, its index in `notes`.
    kept: list[dict[str, kinds.Value]] = field(default_factory=list)  # For each document.
    bad: dict[int, str] = field(default_factory=dict)
    unreadable: set[int] = field(default_factory=set)  # Bad ones that could not even be read.
    # A bad one that ends the job, even with --skip-bad. Later records were not tried.
    fatal: int | None = None
    error: TokenfeedError | None = None  # What the record after all these has raised.

    def __len__(self) -> int:
        return len(self.lines)

    def counts_of_notes(self, first: int, stop: int) -> list[tuple[tuple[Note, ...], int]]:
        """For the records from `first` up to `stop`."""
        counts = np.bincount(self.noted[first:stop]).tolist()
        return [(self.notes[i], count) for i, count in enumerate(counts) if count]

    def up_to(self, stop: int) -> "Encoded":
        """Without the record `stop` and those after it."""
        count, noted = int(np.searchsorted(self.origins, stop)), self.noted[:stop]
        return replace(
            self,
            documents=self.documents.part(0, count),
            origins=self.origins[:count],
            lines=self.lines[:stop],
            notes=self.notes[: noted.max(initial=-1) + 1],
            noted=noted,
            kept=self.kept[:count],
            bad={i: cause for i, cause in self.bad.items() if i < stop},
        )
