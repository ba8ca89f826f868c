"""A loader's stream of rows."""

import copy
from typing import NamedTuple

from tokenfeed import _core
from tokenfeed._base import ConfigError, check, logged_when_slow
from tokenfeed._corpus import Blend, Corpus, sources_of
from tokenfeed._corpus.blend import is_finite_blend
from tokenfeed._position.mix import Mix
from tokenfeed._position.place import UNREAD, Cursor, Place
from tokenfeed._settings import BLOCKS, Settings

# Tests set this to shrink the chunks, windows and blocks, and so get several of each from little
# data. It has the members of `Geometry` in csrc/plan/order.h. Any value but None changes the order.
_GEOMETRY: tuple[int, ...] | None = None


class Tally(NamedTuple):
    """As in csrc/plan/row_stream.h."""

    rows: int
    tokens: int
    truncated_tokens: int
    dropped_tokens: int
    cuts: int
    excluded_tokens: int


class Stream:
    """A loader's rows under one mix of its sources. It has no position of its own."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.data, self.sources = settings, settings.data, sources_of(settings.data)
        self.order = _core.Order(settings, _GEOMETRY)
        self._epoch_rows: int | None = None  # With windows: known once an epoch's end was found.
        self._samples: dict[str, Tally] = {}
        self._corpora = {name: corpus._native for name, corpus, _ in self.sources}
        corpora = [(name, corpus._native, weight) for name, corpus, weight in self.sources]
        self.native = _core.Dataset(corpora, self.order, settings.repeat)
        self.mix = Mix(self.order, {name: weight for name, _, weight in self.sources})
        if is_finite_blend(self.data):
            self._weigh_by_rows()

    def _weigh_by_rows(self) -> None:
        with logged_when_slow("counting a finite blend's rows"):
            rows = {name: self.native.count_rows(i) for i, name in enumerate(self._corpora)}
        if not any(rows.values()):
            raise self.no_batches(1)
        self.mix = Mix(self.order, rows, is_finite=True)
        self.native = self.native.reweighted(self.mix.schedule)
        self._epoch_rows = None if self.settings.repeat else sum(rows.values())

    def reweighted(self, data: Corpus | Blend, before: Mix, rows: int) -> "Stream":
        """The stream that has the weights of `data`, once `before` has dealt `rows` rows."""
        other = copy.copy(self)
        other.data, other.sources = data, sources_of(data)
        given = {name: weight for name, _, weight in other.sources}
        other.mix = before.changed_to(self.mix.weights if self.mix.is_finite else given, rows)
        other.native = self.native.reweighted(other.mix.schedule)
        return other

    @property
    def is_counted(self) -> bool:
        """Whether the end of a loop can be found without a pass over the data."""
        return self.settings.repeat or self._epoch_rows is not None or not self.settings.has_windows

    def advance(self, place: Place, steps: int, rows: int) -> Place:
        """The place that many steps and rows further on, or at the end of a finite epoch."""
        return self._moved(
            place, place.step + steps, *self.native.advance(self._cursors(place), rows)
        )

    def between(self, first: Place, last: Place, step: int, rows: int) -> Place:
        """The place with that many steps and rows before it, found from the nearer of the two."""
        found = self.native.between(self._cursors(first), self._cursors(last), rows)
        return self._moved(first, step, *found)

    def _cursors(self, place: Place) -> tuple[int, list[Cursor]]:
        """The place as the core takes it."""
        return place.rows, [place.sources.get(name, UNREAD).cursor for name in self._corpora]

    def _moved(self, place: Place, step: int, rows: int, cursors: list[Cursor]) -> Place:
        sources = dict(place.sources)
        for (name, turns), cursor in zip(
            self.mix.turns(place.rows, rows).items(), cursors, strict=True
        ):
            if turns:
                sources[name] = place.of(name).after(turns, cursor)
        return Place(step, rows, sources)

    def rows_after(self, here: Place, wanted: int) -> int:
        """How many of the next `wanted` rows a finite stream's epoch has."""
        if self._epoch_rows is not None:
            return min(wanted, self._epoch_rows - here.rows)
        rows = self.native.advance(self._cursors(here), wanted)[0] - here.rows
        if rows < wanted and self.settings.has_windows:
            self._epoch_rows = here.rows + rows
        return rows

    def sample_of(self, name: str) -> Tally | None:
        """What packing a small part of that source gives. None if it has left the blend."""
        if name not in self._samples and name in self._corpora:
            self._samples[name] = Tally(*self.order.pack_sample(self._corpora[name], name))
        return self._samples.get(name)

    def no_batches(self, global_batch: int) -> ConfigError:
        """The error that says why a loop would be empty."""
        rows = sum(map(self.native.count_rows, range(len(self.sources))))
        if rows == 0:
            return ConfigError(
                f"overflow={self.settings.overflow!r} drops every document, as none fits in a row. "
                "Raise seq_len, or choose another overflow."
            )
        return ConfigError(
            f"drop_last=True leaves no batch: the data makes {rows:,} rows, and a global batch "
            f"takes {global_batch:,}. Lower batch_size, or leave drop_last off."
        )

    def rows_from(self, here: Place, world_size: int) -> _core.RowSource:
        place = self._cursors(here)
        # Where one round ends and the next begins, a rank may hold its blocks of both.
        has_blocks = self.settings.shuffle == BLOCKS
        if has_blocks and (held := 2 * self.native.bytes_held(place, world_size)) > check.MEMORY:
            raise ConfigError(
                f"this rank would keep up to {held:,} bytes of blocks in memory, more than this "
                f"machine has. Use more ranks, or lower lanes from {self.settings.num_lanes:,}; "
                "that applies to a resumed run from its next epoch."
            )
        return self.native.rows_from(place)

    def audit(self) -> dict[str, dict[str, int]]:
        report = {}
        has_exclusions = any(source.corpus._native.has_exclusions for source in self.sources)
        with logged_when_slow("audit()"):
            for i, source in enumerate(self.sources):
                tally = Tally(*self.native.audit(i))
                has_sides = source.corpus._native.has_pairs and self.settings.packing == "single"
                slots = self.settings.seq_len * (2 if has_sides else 1)
                tokens = tally.tokens - tally.excluded_tokens
                report[source.name] = counts = {
                    "rows": tally.rows,
                    "tokens": tokens,
                    "padding": tally.rows * slots - tokens,
                    "truncated_tokens": tally.truncated_tokens,
                    "dropped_tokens": tally.dropped_tokens,
                }
                if self.settings.packing == "dense":
                    counts["cuts"] = tally.cuts
                if has_exclusions:
                    counts["excluded_tokens"] = tally.excluded_tokens
        return report
