"""Hands a loader's batches out, one loop at a time, and keeps count of them."""

from collections.abc import Callable

from tokenfeed import _core
from tokenfeed._base import ConfigError, warn
from tokenfeed._batches.feed import Feed
from tokenfeed._batches.fields import Contents
from tokenfeed._batches.hazards import Hazards
from tokenfeed._batches.run import Batch, Filled, Run
from tokenfeed._order.position import Position
from tokenfeed._order.stream import Stream


class Loop:
    """Identifies one loop."""

    has_ended = False


class Loops:
    """A loop is one `for` statement over a loader, or a series of calls to `next(loader)`.

    Only the loop that began last gets batches. Any thread may ask for them.

    Args:
        ranks: Gives this process's rank, and the world size.
        start: Starts a run of batches. If its last argument is true, only one batch is needed.
    """

    def __init__(
        self,
        stream: Stream,
        contents: Contents,
        batch_size: int,
        ranks: Callable[[], tuple[int, int]],
        start: Callable[[_core.RowSource, _core.Slicing, Contents, bool], Run],
    ) -> None:
        self._feed: Feed[Filled] = Feed()
        self.position = Position(stream, batch_size, ranks, on_move=self._feed.stop)
        self.current: Loop | None = None  # The loop under way, if there is one.
        self.contents, self._start = contents, start
        self._closed = False
        self._hazards = Hazards(stream, contents)
        self.stats = dict(batches=0, rows=0, tokens=0, padding=0, wait_seconds=0.0)

    def begin(self) -> Loop:
        """Starts a loop, which ends any earlier one. The position's lock must be held."""
        position = self.position
        if position.step and not position.is_restored:
            self._warn_of_repeat()
        position.begin_loop()
        self.current = Loop()
        return self.current

    def next_in(self, loop: Loop) -> Batch:
        """The next batch of a loop that `begin` has started. The position's lock must be held."""
        if loop is not self.current:
            if not loop.has_ended:
                loop.has_ended = True
                warn(
                    "this loop ends early, because another began over the same loader, as with "
                    "next(iter(loader)). Use next(loader) or batch_at(step), or a second Loader."
                )
            raise StopIteration
        position = self.position
        # Called only as a check: it raises if torch.distributed has since given us another rank.
        position.ranks()
        try:
            filled = self._feed.next(position.step, self._run_ahead)
        except StopIteration:
            self._hazards.warn()
            self._end(loop)
            raise
        batch, rows, tokens, waited, width, hazards = filled
        if self._hazards.may_lose or hazards & self._hazards.unsaid:
            self._hazards.warn(hazards)
        # Make no function call between here and the return. Ctrl-C can raise at any call, and the
        # batch would then be counted but never handed out.
        position.step += 1
        position.is_restored = False
        self.stats["batches"] += 1
        self.stats["rows"] += rows
        self.stats["tokens"] += tokens
        self.stats["padding"] += position.batch_size * width - tokens
        self.stats["wait_seconds"] += waited
        return batch

    def batch_at(self, step: int) -> Batch:
        filled = next(self._run(*self.position.rows_at(step), is_brief=True))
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

    def _run_ahead(self, _: int) -> Run:
        self._hazards.warn_of_downloads(self.position.ranks()[1])
        return self._run(*self.position.rows_ahead(), is_brief=False)

    def _run(self, rows: _core.RowSource, slicing: _core.Slicing, is_brief: bool) -> Run:
        if self._closed:
            raise ConfigError("this loader is closed. Make a new one, and load this one's state.")
        self.contents.check_batch_size(slicing.batch_size)  # An earlier step's may be larger.
        self.contents.check_global_batch(slicing.batch_size * self.position.ranks()[1])
        return self._start(rows, slicing, self.contents, is_brief)

    def _end(self, loop: Loop) -> None:
        position, stream = self.position, self.position.stream
        if position.step == 0:
            raise stream.no_batches(position.batch_size * position.ranks()[1]) from None
        position.end_loop()
        self.current, loop.has_ended = None, True

    def _warn_of_repeat(self) -> None:
        """Warns if the loop that is about to begin follows one that has had all of its batches."""
        position, stream = self.position, self.position.stream
        if position.is_endless:
            if stream.num_batches is not None and position.step >= stream.num_batches:
                warn(
                    f"this loop gets no batches: num_batches={stream.num_batches} makes this blend "
                    "or repeating loader finite, and it has given them all. Call seek(0) first to "
                    "read the same batches again, as for validation."
                )
        elif (
            stream.order.shuffle
            and stream.num_batches is None
            and position.step > 1
            and position.is_at_end()
        ):
            warn(
                f"epoch {position.epoch} starts again in the same order, as the last loop took all "
                "its batches but stopped before the loader ended it. Before each loop, call "
                "set_epoch with a new epoch; or seek(0), to repeat this one on purpose."
            )
