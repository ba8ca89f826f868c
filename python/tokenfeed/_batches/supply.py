"""Hands out the batch at a loader's position, and keeps count."""

from collections.abc import Callable
from dataclasses import replace

from tokenfeed import _core
from tokenfeed._base import ConfigError
from tokenfeed._batches.feed import Feed
from tokenfeed._batches.fields import Contents, bind_transform
from tokenfeed._batches.hazards import Hazards
from tokenfeed._batches.masked_lm import MaskedLM
from tokenfeed._batches.run import Batch, Filled, Run
from tokenfeed._order.bookmark import Masking
from tokenfeed._order.position import Position, Ranks
from tokenfeed._order.stream import Stream


class Supply:
    """It knows nothing of loops. Any thread may use it.

    Args:
        start: Starts a run of batches. If its last argument is true, only one batch is needed.
    """

    def __init__(
        self,
        stream: Stream,
        contents: Contents,
        batch_size: int,
        transform: MaskedLM | None,
        ranks: Ranks,
        start: Callable[[_core.RowSource, _core.Slicing, Contents, bool], Run],
    ) -> None:
        self._feed: Feed[Filled] = Feed()
        masking = None if transform is None else transform._arguments()
        self.position = Position(stream, batch_size, masking, ranks, on_move=self._feed.stop)
        self.contents, self._start = contents, start
        self._closed = False
        self._hazards = Hazards(stream, contents)
        self.batches = self._rows = self._tokens = self._slots = 0
        self._waited = 0.0

    def next(self) -> Batch:
        """The batch at the position, which then moves on. The position's lock must be held."""
        position, hazards = self.position, self._hazards
        # Called only as a check: it raises if torch.distributed has since given us another rank.
        position.ranks()
        try:
            batch, rows, tokens, waited, width, found = self._feed.next(position.step, self._ahead)
        except StopIteration:
            hazards.warn()
            raise
        if hazards.may_lose or found & hazards.unsaid:
            hazards.warn(found)
        # Make no function call from here until the user has the batch. Ctrl-C can raise at any
        # call, and the batch would then be counted but never handed out.
        position.step += 1
        position.is_restored = position.is_settled = False
        self.batches += 1
        self._rows += rows
        self._tokens += tokens
        self._slots += position.choices.size.now * width
        self._waited += waited
        return batch

    def stats(self) -> dict[str, int | float]:
        counts = dict(batches=self.batches, rows=self._rows, tokens=self._tokens)
        return dict(**counts, padding=self._slots - self._tokens, wait_seconds=self._waited)

    def batch_at(self, step: int) -> Batch:
        rows, slicing = self.position.rows_at(step)
        filled = next(self._run(rows, slicing, self.position.masking_at(step), is_brief=True))
        if hazards := filled[-1] & self._hazards.unsaid:
            self._hazards.warn(hazards)
        return filled[0]

    def set_contents(self, contents: Contents) -> None:
        with self.position.lock:
            self.contents = contents
            self._feed.stop()

    def close(self) -> None:
        self._closed = True
        # Stop before taking the lock: a thread that is waiting for a batch holds it until woken.
        self._feed.stop()
        # One that is in another call, such as len(), may be stuck there on a stalled mount.
        if self.position.lock.acquire(timeout=0.1):
            try:
                self._feed.stop()  # Again, as that thread may have been starting a run just then.
            finally:
                self.position.lock.release()

    def _ahead(self, _: int) -> Run:
        position = self.position
        self._hazards.warn_of_downloads(position.ranks()[1])
        return self._run(*position.rows_ahead(), position.choices.masking, is_brief=False)

    def _run(
        self, rows: _core.RowSource, slicing: _core.Slicing, masking: Masking | None, is_brief: bool
    ) -> Run:
        if self._closed:
            raise ConfigError("this loader is closed. Make a new one, and load this one's state.")
        position = self.position
        contents = self.contents.grown(position.choices.size.made_with, slicing.batch_size)
        contents.check_batch_size(slicing.batch_size)  # An earlier step's may be larger.
        contents.check_global_batch(slicing.batch_size * position.ranks()[1])
        if masking:
            bound = bind_transform(MaskedLM(*masking), position.stream, contents.wide_ids)
            contents = replace(contents, transform=bound)
        return self._start(rows, slicing, contents, is_brief)
