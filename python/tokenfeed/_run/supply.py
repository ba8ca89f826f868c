"""Hands out the batch at a loader's position, and keeps count."""

from collections.abc import Callable
from typing import TypeAlias

from tokenfeed import _core
from tokenfeed._base import ConfigError, StateError
from tokenfeed._position.choices import Masking
from tokenfeed._position.stream import Stream
from tokenfeed._position.tracker import Ranks, Tracker
from tokenfeed._run.contents import Contents
from tokenfeed._run.feed import Feed
from tokenfeed._run.hazards import Hazards
from tokenfeed._run.run import Batch, Filled, Run
from tokenfeed._settings.masked_lm import MaskedLM

# Starts a run of batches. If its last argument is true, only one batch is needed.
_Start: TypeAlias = Callable[[_core.RowSource, _core.Slicing, Contents, bool], Run]


class Supply:
    """It knows nothing of loops. Any thread may use it."""

    def __init__(self, stream: Stream, contents: Contents, ranks: Ranks, start: _Start) -> None:
        self._feed: Feed[Filled] = Feed()
        self.tracker = Tracker(stream, ranks, on_move=self._feed.stop)
        self.contents, self._start = contents, start
        self._closed = False
        self._hazards = Hazards(stream, contents)
        self.batches = self._rows = self._tokens = self._slots = 0
        self._waited = 0.0

    def next(self) -> Batch:
        """The batch at the position, which then moves on. The tracker's lock must be held."""
        tracker, hazards = self.tracker, self._hazards
        # Called only as a check: it raises if torch.distributed has since given us another rank.
        tracker.ranks()
        try:
            batch, rows, tokens, waited, width, found = self._feed.next(tracker.step, self._ahead)
        except BaseException as ending:
            # The loop is over; or else a block may be stuck, and the next try must ask anew.
            tracker.stream.native.free_blocks()
            if isinstance(ending, StopIteration):
                hazards.warn()
            raise
        if hazards.may_lose or found & hazards.unsaid:
            hazards.warn(found)
        # Make no function call from here until the user has the batch. Ctrl-C can raise at any
        # call, and the batch would then be counted but never handed out.
        tracker.step += 1
        tracker.is_restored = tracker.is_settled = False
        self.batches += 1
        self._rows += rows
        self._tokens += tokens
        self._slots += tracker.choices.size.now * width
        self._waited += waited
        return batch

    def stats(self) -> dict[str, int | float]:
        counts = dict(batches=self.batches, rows=self._rows, tokens=self._tokens)
        return dict(**counts, padding=self._slots - self._tokens, wait_seconds=self._waited)

    def batch_at(self, step: int) -> Batch:
        rows, slicing = self.tracker.rows_at(step)
        run = self._run(rows, slicing, self.tracker.masking_at(step), is_brief=True)
        if (filled := next(run, None)) is None:
            raise StateError("the saved position is damaged. Load an earlier one.")
        if hazards := filled[-1] & self._hazards.unsaid:
            self._hazards.warn(hazards)
        return filled[0]

    def set_contents(self, contents: Contents) -> None:
        with self.tracker.lock:
            self.contents = contents
            self._feed.stop()

    def close(self) -> None:
        self._closed = True
        # Stop before taking the lock: a thread that is waiting for a batch holds it until woken.
        self._feed.stop()
        # One that is in another call, such as len(), may be stuck there on a stalled mount.
        if self.tracker.lock.acquire(timeout=0.1):
            try:
                self._feed.stop()  # Again, as that thread may have been starting a run just then.
            finally:
                self.tracker.lock.release()
        self.tracker.stream.native.free_blocks()

    def _ahead(self, _: int) -> Run:
        tracker = self.tracker
        self._hazards.warn_of_downloads(tracker.ranks()[1])
        return self._run(*tracker.rows_ahead(), tracker.choices.masking, is_brief=False)

    def _run(
        self, rows: _core.RowSource, slicing: _core.Slicing, masking: Masking | None, is_brief: bool
    ) -> Run:
        if self._closed:
            raise ConfigError("this loader is closed. Make a new one, and load this one's state.")
        contents = self.contents.masked_by(MaskedLM(*masking)) if masking else self.contents
        return self._start(rows, slicing, contents, is_brief)
