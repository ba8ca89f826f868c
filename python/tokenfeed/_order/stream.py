"""A loader's stream of rows, and places in it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tokenfeed import _core
from tokenfeed._base import ConfigError, check, logged_when_slow
from tokenfeed._corpus import Blend, Corpus, sources_of
from tokenfeed._corpus.blend import is_finite_blend, reweighted
from tokenfeed._order.carry import Carry
from tokenfeed._order.order import BLOCKS, Order

# How far one source has been read: its epoch, the rows taken from that epoch, the windows passed in
# it, and the rows taken from the current window. In order 2, rounds stand for the windows, and the
# three numbers of the grid follow; see csrc/plan/cursor.h.
Cursor: TypeAlias = Sequence[int]


@dataclass(frozen=True)
class Place:
    """A point between two global batches, in an epoch or in an endless stream."""

    step: int  # The batches before it.
    rows: int  # The rows before it, on all ranks.
    cursors: list[Cursor]  # One for each source.

    @property
    def epoch(self) -> int:
        return self.cursors[0][0]

    @property
    def native(self) -> tuple[int, list[Cursor]]:
        """The place as the core takes it."""
        return self.rows, self.cursors


class Tally(NamedTuple):
    """As in csrc/plan/window.h."""

    rows: int
    tokens: int
    truncated_tokens: int
    dropped_tokens: int
    cuts: int
    excluded_tokens: int


class Stream:
    """A loader's rows under one set of weights. It has no position of its own."""

    def __init__(
        self,
        data: Corpus | Blend,
        order: Order,
        drop_last: bool,
        num_batches: int | None,
        balance: int = 0,
    ) -> None:
        self.data, self.sources = data, sources_of(data)
        self.order = order
        self.num_batches = num_batches
        self.drop_last = drop_last
        self.balance = balance  # The steps in an update, or 0 if rows are not balanced.
        self._epoch_rows: int | None = None  # With windows: known once an epoch's end was found.
        self.carry = Carry()
        self._samples: dict[int, Tally] = {}
        corpora = [(name, corpus._native, weight) for name, corpus, weight in self.sources]
        self.native = _core.Dataset(corpora, order)
        if is_finite_blend(data):
            self._weigh_by_rows()

    def _weigh_by_rows(self) -> None:
        with logged_when_slow("counting a finite blend's rows"):
            rows = [self.native.count_rows(i) for i in range(len(self.sources))]
        if not any(rows):
            raise self.no_batches(1)
        self.sources = [s._replace(weight=n) for s, n in zip(self.sources, rows, strict=True)]
        self.native = self.native.reweighted(rows, True, _core.Carry(0, []))
        self._epoch_rows = None if self.order.repeat else sum(rows)

    def reweighted(self, changes: Mapping[str, float], rows: int = 0) -> "Stream":
        """The stream in which those sources of the blend have other weights after `rows` rows."""
        other = copy.copy(self)
        other.data = reweighted(self.data, changes)
        other.sources = sources_of(other.data)
        if other.shares == self.shares:
            return other
        weights = [(source.name, source.weight) for source in self.sources]
        return other.carrying(self.carry.after(rows, weights, self.native.schedule))

    def carrying(self, carry: Carry) -> "Stream":
        """The stream in which these weights began with `carry`."""
        other = copy.copy(self)
        names, _, weights = zip(*self.sources, strict=True)
        other.carry = carry
        other.native = self.native.reweighted(weights, False, carry.native(names))
        return other

    @property
    def shares(self) -> dict[str, int]:
        """The weights that are above zero."""
        return {source.name: source.weight for source in self.sources if source.weight}

    @property
    def is_counted(self) -> bool:
        """Whether the end of a loop can be found without a pass over the data."""
        return self.order.repeat or self._epoch_rows is not None or not self.order.has_windows

    def rows_after(self, here: Place, wanted: int) -> int:
        """How many of the next `wanted` rows a finite stream's epoch has."""
        if self._epoch_rows is not None:
            return min(wanted, self._epoch_rows - here.rows)
        rows = self.native.advance(here.native, wanted)[0] - here.rows
        if rows < wanted and self.order.has_windows:
            self._epoch_rows = here.rows + rows
        return rows

    def sample_of(self, source: int) -> Tally:
        """What packing a small part of that source gives."""
        if source not in self._samples:
            name, corpus, _ = self.sources[source]
            self._samples[source] = Tally(*_core.pack_sample(corpus._native, self.order, name))
        return self._samples[source]

    def no_batches(self, global_batch: int) -> ConfigError:
        """The error that says why a loop would be empty."""
        rows = sum(map(self.native.count_rows, range(len(self.sources))))
        if rows == 0:
            return ConfigError(
                f"overflow={self.order.overflow!r} drops every document, as none fits in a row. "
                "Raise seq_len, or choose another overflow."
            )
        return ConfigError(
            f"drop_last=True leaves no batch: the data makes {rows:,} rows, and a global batch "
            f"takes {global_batch:,}. Lower batch_size, or leave drop_last off."
        )

    def rows_from(self, here: Place, batch_size: int, world_size: int) -> _core.RowSource:
        if self.order.shuffle == BLOCKS:
            self._check_blocks(here, batch_size, world_size)
        return self.native.rows_from(here.native)

    def _check_blocks(self, here: Place, batch_size: int, world_size: int) -> None:
        if (rows := batch_size * world_size) > check.MAX_COUNTED_ROWS:
            raise ConfigError(
                f"batch_size x world_size is {rows:,}, but shuffle='blocks' allows at most "
                f"{check.MAX_COUNTED_ROWS:,}. Lower batch_size."
            )
        # Where one round ends and the next begins, a rank may hold its blocks of both.
        if (held := 2 * self.native.bytes_held(here.native, world_size)) > check.MEMORY:
            raise ConfigError(
                f"this rank would keep up to {held:,} bytes of blocks in memory, more than this "
                f"machine has. Use more ranks, or lower lanes from {self.order.lanes:,}; that "
                "applies to a resumed run from its next epoch."
            )

    def steps_left(self, here: Place) -> int:
        """How many batches `num_batches` still allows. The epoch may end sooner."""
        return _core.UNLIMITED if self.num_batches is None else max(self.num_batches - here.step, 0)

    def first_loss(self) -> str | None:
        """Describes a document that was truncated or dropped, once one has been planned."""
        return self.native.first_loss()

    def audit(self) -> dict[str, dict[str, int]]:
        report = {}
        has_exclusions = any(source.corpus._native.has_exclusions for source in self.sources)
        with logged_when_slow("audit()"):
            for i, source in enumerate(self.sources):
                tally = Tally(*self.native.audit(i))
                has_sides = source.corpus._native.has_pairs and self.order.packing == "single"
                slots = self.order.seq_len * (2 if has_sides else 1)
                tokens = tally.tokens - tally.excluded_tokens
                report[source.name] = counts = {
                    "rows": tally.rows,
                    "tokens": tokens,
                    "padding": tally.rows * slots - tokens,
                    "truncated_tokens": tally.truncated_tokens,
                    "dropped_tokens": tally.dropped_tokens,
                }
                if self.order.packing == "dense":
                    counts["cuts"] = tally.cuts
                if has_exclusions:
                    counts["excluded_tokens"] = tally.excluded_tokens
        return report
