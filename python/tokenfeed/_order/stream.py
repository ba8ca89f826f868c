"""A loader's stream of rows, and the arithmetic between steps and places in it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tokenfeed import _core
from tokenfeed._base import ConfigError, StateError, check, logged_when_slow
from tokenfeed._corpus import Source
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


@dataclass(frozen=True)
class Bookmark:
    """A place, and what is needed to find the steps before it.

    The anchor is the place at which the global batch size or the weights last changed. Every step
    since then has taken `global_batch` rows, so the place of any of them can be computed.
    """

    here: Place
    anchor: Place
    global_batch: int = 0

    def under(self, global_batch: int) -> "Bookmark":
        """This bookmark, for steps of `global_batch` rows. A new size makes `here` the anchor."""
        if global_batch == self.global_batch:
            return self
        return Bookmark(self.here, self.here, global_batch)


class Stream:
    """A loader's rows. It computes bookmarks from one another, and has no position of its own."""

    def __init__(
        self, sources: list[Source], order: Order, drop_last: bool, num_batches: int | None
    ) -> None:
        self.sources = sources
        self.order = order
        self.num_batches = num_batches
        self.drop_last = drop_last
        self._epoch_rows: int | None = None  # With windows: known once an epoch's end was found.
        corpora = [(name, corpus._native, weight) for name, corpus, weight in sources]
        self._native = _core.Dataset(corpora, order)

    def top_of(self, epoch: int) -> Bookmark:
        top = Place(0, 0, [(epoch, 0, 0, 0)] * len(self.sources))
        return Bookmark(top, top)

    def after(self, mark: Bookmark, steps: int) -> Bookmark:
        if steps == 0:
            return mark
        here = mark.here
        rows, cursors = self._native.advance(here.native, steps * mark.global_batch)
        return replace(mark, here=Place(here.step + steps, rows, cursors))

    def at_step(self, mark: Bookmark, step: int, *, needs_batch: bool) -> Bookmark:
        """The bookmark just before `step`.

        If `needs_batch`, that step must have a batch. Otherwise it may also be the end of the loop.
        """
        step = check.integer("step", step, 0, check.MAX_COUNT // mark.global_batch)
        if step < mark.anchor.step:
            raise StateError(
                f"step {step:,} lies before step {mark.anchor.step:,}, at which the global batch "
                "size, the weights, seq_len or lanes changed. Load a state from before the change "
                "to go back."
            )
        with logged_when_slow("finding a step"):
            end = self.end_step(mark, step + needs_batch)
            if end < step + needs_batch:
                raise ConfigError(
                    f"step is {step:,}, but there are only {end:,} batches, counted from 0."
                )
            if step >= mark.here.step:
                return self.after(mark, step - mark.here.step)
            rows = mark.anchor.rows + (step - mark.anchor.step) * mark.global_batch
            earlier = self._native.between(mark.anchor.native, mark.here.native, rows)
            return replace(mark, here=Place(step, *earlier))

    def end_step(self, mark: Bookmark, limit: int) -> int:
        """The step at which a loop from `mark` ends, or `limit` if that is sooner."""
        limit = min(limit, self.num_batches or limit)
        here = mark.here
        if self.order.repeat or limit <= here.step:
            return limit
        wanted = min((limit - here.step) * mark.global_batch, check.MAX_COUNT)
        if self._epoch_rows is None:
            rows = self._native.advance(here.native, wanted)[0] - here.rows
            if rows < wanted and self.order.has_windows:
                self._epoch_rows = here.rows + rows
        else:
            rows = min(wanted, self._epoch_rows - here.rows)
        spare = 0 if self.drop_last else mark.global_batch - 1
        return here.step + (rows + spare) // mark.global_batch

    def length(self, mark: Bookmark) -> int:
        is_known = self.order.repeat or self._epoch_rows is not None or not self.order.has_windows
        with contextlib.nullcontext() if is_known else logged_when_slow("len(loader)"):
            steps = self.end_step(mark, check.MAX_COUNT)
        if steps == 0:
            raise self.no_batches(mark.global_batch)
        return steps

    def no_batches(self, global_batch: int) -> ConfigError:
        """The error that says why a loop would be empty."""
        rows = self._native.audit(0)[0]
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
        return self._native.rows_from(here.native)

    def _check_blocks(self, here: Place, batch_size: int, world_size: int) -> None:
        if (rows := batch_size * world_size) > check.MAX_COUNTED_ROWS:
            raise ConfigError(
                f"batch_size x world_size is {rows:,}, but shuffle='blocks' allows at most "
                f"{check.MAX_COUNTED_ROWS:,}. Lower batch_size."
            )
        # Where one round ends and the next begins, a rank may hold its blocks of both.
        if (held := 2 * self._native.bytes_held(here.native, world_size)) > check.MEMORY:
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
        return self._native.first_loss()

    def audit(self) -> dict[str, dict[str, int]]:
        report = {}
        with logged_when_slow("audit()"):
            for i, source in enumerate(self.sources):
                rows, tokens, truncated, dropped, cuts = self._native.audit(i)
                slots = self.order.seq_len * (2 if source.corpus._native.has_pairs else 1)
                report[source.name] = {
                    "rows": rows,
                    "tokens": tokens,
                    "padding": rows * slots - tokens,
                    "truncated_tokens": truncated,
                    "dropped_tokens": dropped,
                } | ({"cuts": cuts} if self.order.packing == "dense" else {})
        return report
