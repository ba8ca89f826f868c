"""The loader: loops, epochs and the position."""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tokenfeed import _arguments as check
from tokenfeed import _core, _expand
from tokenfeed._blend import Blend, sources_of
from tokenfeed._corpus import Corpus
from tokenfeed._dataloader import Batches, LoaderView, Sampler
from tokenfeed._errors import ConfigError, ShardError
from tokenfeed._feed import Batch, Delivery, Device, Feed
from tokenfeed._fields import contents_for
from tokenfeed._masked_lm import MaskedLM
from tokenfeed._ranks import Ranks
from tokenfeed._state import Checkpoints
from tokenfeed._stream import Bookmark, Order, Place, Stream


class Piece(NamedTuple):
    path: Path
    offset: int
    length: int


class Loader:
    """Batches of rows from a corpus or a blend, the same on any number of ranks.

    Args:
        data: A `Corpus` or a `Blend`.
        seq_len: Slots in a row.
        batch_size: Rows in a batch, on this rank.
        packing: "concat", "greedy", "best_fit" or "single".
        overflow: For documents longer than a row: "split", "truncate", "drop" or "error".
        isolate: Whether each document in a row is a segment. On by default, except for "concat".
        pad_id: The id in the slots that hold no token.
        shuffle: Whether each epoch has its own order, which `seed` decides.
        drop_last: Drop an epoch's incomplete global batch instead of topping it up with filler.
        repeat: Run the epochs together without end, as a blend always does.
        num_batches: The step at which a loop stops.
        fields: The batch's keys; "transformers" stands for the set which that library needs.
        dtype: torch.int64 or torch.int32, for `input_ids` and `position_ids`.
        max_segments: Gives `cu_seqlens` a fixed size, for this many segments in a batch.
        transform: A `MaskedLM`.
        rank: With `world_size`; by default from `process_group`, torch.distributed or RANK.
        device: Where batches are delivered.
        pin_memory: Whether batches are made in pinned memory. On by default for a CUDA device.
        cuda_expand: Send only the narrow tokens to the GPU, where a kernel writes the fields.
        num_threads: Threads that fill batches.
        prefetch: How many batches are filled ahead.
    """

    def __init__(
        self,
        data: Corpus | Blend,
        *,
        seq_len: int,
        batch_size: int,
        packing: str = "concat",
        overflow: str = "split",
        isolate: bool | None = None,
        pad_id: int = 0,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        repeat: bool = False,
        num_batches: int | None = None,
        fields: str | Iterable[str] = ("input_ids", "targets"),
        dtype: torch.dtype = torch.int64,
        max_segments: int | None = None,
        transform: MaskedLM | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        device: Device = None,
        pin_memory: bool | None = None,
        cuda_expand: bool = False,
        num_threads: int | None = None,
        prefetch: int | None = None,
    ) -> None:
        if isinstance(fields, Iterator):
            fields = list(fields)
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        order = Order(
            check.integer("seq_len", seq_len, 1, check.MAX_SEQ_LEN),
            packing,
            overflow,
            check.flag("shuffle", shuffle),
            check.integer("seed", seed, 0, 2**64 - 1),
            check.flag("repeat", repeat) or isinstance(data, Blend),
        )
        self._stream = Stream(
            sources_of(data),
            order,
            check.flag("drop_last", drop_last),
            check.optional_integer("num_batches", num_batches, 1, check.MAX_COUNT),
        )
        self._contents = contents_for(
            self._stream, fields, isolate, pad_id, dtype, max_segments, transform
        )
        self._batch_size = self._contents.check_batch_size(batch_size)
        self._ranks = Ranks(rank, world_size, process_group)
        self._delivery = Delivery.checked(device, pin_memory, num_threads, prefetch)
        if check.flag("cuda_expand", cuda_expand):
            compact = _expand.compact_dtype(self._stream.sources, masked=transform is not None)
            self._contents = replace(self._contents, compact=compact)
            self._delivery = replace(
                self._delivery, kernel=_expand.kernel_for(self._delivery.device)
            )
        self._checkpoints = Checkpoints(self._stream)

        # The position is `_taken` batches past `_mark`; the sum is worked out only on demand.
        self._mark = self._stream.top_of(0)
        self._taken = 0
        self._restored = False  # So the next loop starts here, and not from the top.
        self._loop: object | None = None
        self._feed: Feed | None = None
        self._closed = False
        self._may_lose = packing != "concat" and overflow in ("truncate", "drop")
        self._batches = self._rows = self._slots = self._tokens = 0
        self._wait_seconds = 0.0
        self._lock = threading.RLock()
        _loaders.add(self)

    @property
    def epoch(self) -> int:
        """In an endless stream, the epoch that its slowest source has reached."""
        with self._lock:
            if not self._stream.order.repeat:
                return self._mark.here.epoch
            cursors = zip(self._bookmark().here.cursors, self._stream.sources, strict=True)
            return min(cursor[0] for cursor, source in cursors if source.weight)

    @property
    def step(self) -> int:
        """The number of the next batch, in its epoch or in the endless stream."""
        with self._lock:
            return self._mark.here.step + self._taken

    @property
    def seq_len(self) -> int:
        return self._contents.seq_len

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def rank(self) -> int:
        return self._ranks.get()[0]

    @property
    def world_size(self) -> int:
        return self._ranks.get()[1]

    @property
    def sampler(self) -> Sampler:
        """Its `set_epoch`, which frameworks call, only moves forward."""
        return Sampler(self)

    def __iter__(self) -> Iterator[Batch]:
        return _Loop(self)

    def __next__(self) -> Batch:
        """Continues the current loop, or starts one."""
        with self._lock:
            return self._next_in(self._loop or self._begin_loop())

    def __len__(self) -> int:
        if self._stream.order.repeat and self._stream.num_batches is None:
            raise TypeError("an endless loader has no length. Give it num_batches.")
        with self._lock:
            return self._stream.length(self._anchored())

    def __bool__(self) -> bool:
        # Otherwise `if loader:` would ask for the length.
        return True

    def set_epoch(self, epoch: int) -> None:
        """Moves to the top of another epoch. An endless loader ignores this."""
        epoch = check.integer("epoch", epoch, 0, check.MAX_COUNT)
        with self._lock:
            if not self._stream.order.repeat and epoch != self.epoch:
                self._move_to(self._stream.top_of(epoch))

    def set_batch_size(self, batch_size: int) -> None:
        """Applies from the next batch on; no row is skipped or repeated. Call it on every rank."""
        batch_size = self._contents.check_batch_size(batch_size)
        with self._lock:
            if batch_size != self._batch_size:
                self._move_to(self._bookmark(), restored=self._restored)
                self._batch_size = batch_size

    def seek(self, step: int) -> None:
        """Makes that step, of the current epoch or of the endless stream, the next batch."""
        with self._lock:
            mark = self._stream.at_step(self._anchored(), step, needs_batch=False)
            self._move_to(mark, restored=True)

    def batch_at(self, step: int) -> Batch:
        """That step's batch. The loader does not move."""
        with self._lock:
            here = self._stream.at_step(self._anchored(), step, needs_batch=True).here
            feed = self._feed_from(here, 1, replace(self._delivery, num_threads=1, prefetch=1))
        filled = feed.next()
        assert filled is not None
        return filled[0]

    def explain(self, step: int) -> list[list[Piece]]:
        """For each row of that step's batch, the `path`, `offset` and `length` of its pieces."""
        with self._lock:
            here = self._stream.at_step(self._anchored(), step, needs_batch=True).here
            rows = _core.explain(self._stream.rows_from(here), self._slicing(1))
            rows += [[]] * (self._batch_size - len(rows))
        return [[Piece(Path(path), *place) for path, *place in row] for row in rows]

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. JSON-safe; any rank's serves all."""
        with self._lock:
            with contextlib.suppress(ShardError):  # In a window that only other ranks have reached.
                self._bookmark()
            return self._checkpoints.save(self._mark, self._taken)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a saved position, under any world size and batch size."""
        with self._lock:
            self._move_to(self._checkpoints.restore(state_dict), restored=True)

    def stats(self) -> dict[str, Any]:
        """What this object has handed out. Filler is not among `rows`, but is `padding`."""
        with self._lock:
            return {
                "batches": self._batches,
                "rows": self._rows,
                "tokens": self._tokens,
                "padding": self._slots - self._tokens,
                "wait_seconds": self._wait_seconds,
            }

    def audit(self) -> dict[str, dict[str, int]]:
        """By source, where the tokens of one epoch go. Takes one pass over the lengths."""
        return self._stream.audit()

    def as_dataloader(self) -> "torch.utils.data.DataLoader[Batch]":
        """A real DataLoader over this loader, with its state methods and `set_epoch`."""
        return LoaderView(Batches(self))

    def close(self) -> None:
        """Stops the threads for good. Batches, `state_dict()` and `stats()` stay valid."""
        self._closed = True
        self._stop_feed()  # Before the lock, which a waiting next() holds.
        with self._lock:
            self._stop_feed()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            arguments = self._arguments | {"batch_size": self._batch_size}
            if arguments["process_group"] is not None:
                arguments |= {
                    "process_group": None,
                    "rank": self.rank,
                    "world_size": self.world_size,
                }
            return arguments, self.state_dict(), self._restored, self._loop is not None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        arguments, position, restored, in_loop = state
        Loader.__init__(self, **arguments)
        self._move_to(self._checkpoints.restore(position), restored=restored)
        self._loop = object() if in_loop else None

    def _deferred_state(self) -> Callable[[], dict[str, Any]]:
        """The state as it is now, which costs nothing until it is asked for."""
        mark, taken = self._mark, self._taken
        return lambda: self._checkpoints.save(self._stream.after(mark, taken))

    def _is_at_end(self) -> bool:
        with self._lock:
            if self._stream.order.repeat:
                return self.step == self._stream.num_batches
            return self._stream.end_step(self._anchored(), self.step + 1) <= self.step

    def _bookmark(self) -> Bookmark:
        self._mark, self._taken = self._stream.after(self._mark, self._taken), 0
        return self._mark

    def _anchored(self) -> Bookmark:
        return self._bookmark().under(self._batch_size * self.world_size)

    def _move_to(self, mark: Bookmark, *, restored: bool = False) -> None:
        self._stop_feed()
        self._mark, self._taken, self._restored = mark, 0, restored

    def _stop_feed(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.stop()

    def _slicing(self, steps: int) -> _core.Slicing:
        return self._stream.slicing(self._batch_size, *self._ranks.get(), steps)

    def _feed_from(self, here: Place, steps: int, delivery: Delivery) -> Feed:
        self._require_open()
        global_rows = self._batch_size * self.world_size
        counts = {"num_targets", "num_labels"} & set(self._contents.sides[0].values())
        if counts and global_rows > check.MAX_COUNTED_ROWS:
            raise ConfigError(
                f"{min(counts)} counts the global batch, but batch_size x world_size is "
                f"{global_rows:,}, over the limit of {check.MAX_COUNTED_ROWS:,}. Leave it out."
            )
        rows = self._stream.rows_from(here)
        return Feed(rows, self._slicing(steps), self._contents, self._batch_size, delivery)

    def _require_open(self) -> None:
        if self._closed:
            raise ConfigError("this loader is closed. Make a new one, and load this one's state.")

    def _begin_loop(self) -> object:
        if not (self._stream.order.repeat or self._restored):
            self._move_to(self._stream.top_of(self.epoch))
        self._loop = object()
        return self._loop

    def _next_in(self, loop: object) -> Batch:
        if loop is not self._loop:
            raise StopIteration
        if self._ranks.is_guess:
            self._ranks.get()
        filled = self._next_filled()
        if filled is None:
            self._end_loop()
            raise StopIteration
        batch, rows, tokens, waited, width = filled
        self._taken += 1
        self._restored = False
        self._batches += 1
        self._rows += rows
        self._slots += self._batch_size * width
        self._tokens += tokens
        self._wait_seconds += waited
        return batch

    def _next_filled(self) -> tuple[Batch, int, int, float, int] | None:
        try:
            while True:
                feed = self._feed or self._start_feed()
                filled = feed.next()
                if feed is self._feed:  # Or else close(), or a signal handler, came between.
                    break
            if self._may_lose:
                self._warn_of_loss()
        except BaseException:
            # The position has not moved, so the next call makes this batch afresh.
            self._stop_feed()
            raise
        return filled

    def _start_feed(self) -> Feed:
        self._mark = self._anchored()
        here = self._mark.here
        self._feed = feed = self._feed_from(here, self._stream.steps_left(here), self._delivery)
        return feed

    def _end_loop(self) -> None:
        if self.step == 0:
            self._stop_feed()
            raise self._stream.no_batches(self._mark.global_batch)
        if self._stream.order.repeat:
            self._stop_feed()
        else:
            self._move_to(self._stream.top_of(self.epoch + (self._stream.num_batches is None)))
        self._loop = None

    def _warn_of_loss(self) -> None:
        if (loss := self._stream.first_loss()) is not None:
            self._may_lose = False
            fate = "dropped" if self._stream.order.overflow == "drop" else "truncated"
            cure = "overflow='split'"
            if len(self._contents.sides) > 1:
                fate = "dropped" if fate == "dropped" else "truncated, or dropped if it can't be"
                cure = "a larger seq_len"
            warnings.warn(
                f"{loss}, and is {fate}. loader.audit() counts all such tokens; {cure} keeps them.",
                stacklevel=5,
            )


class _Loop:
    """Not a generator, which would end for good after an error and refuse a second thread."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._token: object | None = None

    def __iter__(self) -> "_Loop":
        return self

    def __next__(self) -> Batch:
        loader = self._loader
        with loader._lock:
            if self._token is None:
                self._token = loader._begin_loop()
            return loader._next_in(self._token)


_loaders: "weakref.WeakSet[Loader]" = weakref.WeakSet()


def _restart_after_fork() -> None:
    """The child has none of the threads, including any that held a loader's lock."""
    for loader in _loaders:
        loader._lock = threading.RLock()
        loader._stop_feed()


os.register_at_fork(after_in_child=_restart_after_fork)
