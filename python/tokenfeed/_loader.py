"""The loader, which puts a stream of rows, a position, the fields and their delivery together."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec

import torch

from tokenfeed import _core
from tokenfeed._base import ConfigError, check
from tokenfeed._base.deferring import Deferring, later
from tokenfeed._base.signatures import sign
from tokenfeed._corpus.blend import is_deferred
from tokenfeed._old_pickles import upgraded
from tokenfeed._position.choices import BatchSize
from tokenfeed._position.stream import Stream
from tokenfeed._position.tracker import Tracker
from tokenfeed._run import Batch, Contents, Run
from tokenfeed._run.cuts import refuse_cuts
from tokenfeed._run.frameworks import FRAMEWORKS
from tokenfeed._run.loops import Loop, Loops
from tokenfeed._run.supply import Supply
from tokenfeed._settings import Settings, rules
from tokenfeed._settings.masked_lm import MaskedLM
from tokenfeed._storage.paths import for_users
from tokenfeed._torch import Delivery, Ranks
from tokenfeed._torch.dataloader import Batches, BatchSampler, LoaderView, Sampler
from tokenfeed._torch.workers import WorkerCheck

_Arguments = ParamSpec("_Arguments")
_NO_DATASET = "In place of DataLoader(loader), use the loader itself, or its as_dataloader()."


class Piece(NamedTuple):
    path: Path | str  # A URL is a str.
    offset: int
    length: int


def _with_signature_of(
    model: Callable[_Arguments, Settings],
) -> Callable[[Any], Callable[Concatenate["Loader", _Arguments], None]]:
    """Tells type checkers too."""
    return lambda function: sign(function, model)


class Loader(Deferring):
    """Batches of rows from a corpus or a blend. `Settings` defines the arguments."""

    __doc__ = Settings.__doc__
    __module__ = "tokenfeed"  # The name under which it is pickled.
    _settings: Settings = later()
    _supply: Supply = later()
    _loops: Loops = later()
    _tracker: Tracker = later()

    @_with_signature_of(Settings)
    def __init__(self, data: Any, **arguments: Any) -> None:
        self._settings = settings = rules.enforce(Settings(data, **arguments))
        stream, contents = Stream(settings), Contents.of(settings)
        ranks, delivery = Ranks(settings), Delivery(settings)
        if arguments.get("overflow") is None:  # A pickle has "split", so it takes no second pass.
            refuse_cuts(stream)
        check_worker = WorkerCheck(has_own_rank=settings.rank is not None)

        def start(rows: Any, slicing: Any, contents: Contents, is_brief: bool) -> Run:
            if not is_brief:  # `batch_at` may be called anywhere.
                check_worker()
            return delivery.start(rows, slicing, contents, is_brief)

        self._supply = Supply(stream, contents, ranks, start)
        self._loops, self._tracker = Loops(self._supply), self._supply.tracker

    @property
    def epoch(self) -> int:
        """The current epoch. In an endless stream, the one that its slowest source has reached."""
        return self._tracker.epoch

    @property
    def step(self) -> int:
        """The number of the next batch, in its epoch or in the endless stream."""
        return self._tracker.step

    @property
    def seq_len(self) -> int:
        return self._settings.seq_len

    @property
    def batch_size(self) -> int:
        return self._tracker.batch_size

    @property
    def rank(self) -> int:
        return self._tracker.ranks()[0]

    @property
    def world_size(self) -> int:
        return self._tracker.ranks()[1]

    @property
    def sampler(self) -> Sampler:
        """For frameworks that call `sampler.set_epoch`. That call only moves the loader forward."""
        return Sampler(self)

    @functools.cached_property
    def batch_sampler(self) -> BatchSampler:
        """For frameworks that look for it beside `sampler`."""
        return BatchSampler(self._tracker)

    def __iter__(self) -> Iterator[Batch]:
        for framework in FRAMEWORKS:
            framework.on_iter(self._loops)
        return _Loop(self)

    def __next__(self) -> Batch:
        """Continues the current loop, or starts one."""
        with self._tracker.lock:
            return self._loops.next_in(self._loops.to_continue() or self._begin())

    def _begin(self) -> Loop:
        for framework in FRAMEWORKS:
            framework.on_loop(self._supply)
        return self._loops.begin()

    def __len__(self) -> int:
        if not self._tracker.has_end:
            raise TypeError(
                f"an endless loader has no length, unless it has num_batches. {_NO_DATASET}"
            )
        for framework in FRAMEWORKS:
            framework.on_len(self._supply)
        return self._loops.length()

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(f"a Loader can't be indexed; batch_at(step) gives a batch. {_NO_DATASET}")

    def __bool__(self) -> bool:
        # Otherwise `if loader:` would ask for the length.
        return True

    def set_epoch(self, epoch: int) -> None:
        """Makes that the epoch of the next loop. An endless loader ignores this."""
        self._tracker.set_epoch(check.integer("epoch", epoch, 0, check.MAX_COUNT))

    def set_batch_size(self, batch_size: int) -> None:
        """Applies from the next batch on; no row is skipped or repeated. Call it on every rank.

        A state holds the new size, and restores it in a loader that was made with the same global
        batch size as this one.
        """
        size = check.integer("batch_size", batch_size, 1, check.MAX_COUNT)
        rules.check_size(self._settings, size)
        self._tracker.set_batch_size(size)

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Gives these sources new weights from the next batch on. Call it on every rank.

        The other sources keep theirs. A state holds the new weights, and restores them in a loader
        that was made with the same weights as this one.
        """
        self._tracker.set_weights(weights)

    def set_transform(self, transform: MaskedLM) -> None:
        """Masks like this from the next batch on.

        A state holds the new transform, and restores it in a loader that was made with the same
        transform as this one.
        """
        if not isinstance(transform, MaskedLM) or self._settings.transform is None:
            raise ConfigError(
                f"set_transform replaces one MaskedLM by another, and can't replace "
                f"{self._settings.transform!r} by {transform!r}. Make a new Loader for that."
            )
        self._supply.contents.masked_by(transform)  # It raises if the ids don't fit the dtype.
        self._tracker.set_masking(transform._arguments())

    def seek(self, step: int) -> None:
        """Makes that step, of the current epoch or of the endless stream, the next batch."""
        self._tracker.seek(step)

    def batch_at(self, step: int) -> Batch:
        """That step's batch. The loader does not move."""
        return self._supply.batch_at(step)

    def explain(self, step: int) -> list[list[Piece]]:
        """For each row of that step's batch, the `path`, `offset` and `length` of its pieces."""
        source, slicing = self._tracker.rows_at(step)
        rows = _core.explain(source, slicing)
        rows += [[]] * (slicing.batch_size - len(rows))
        return [[Piece(for_users(path), *place) for path, *place in row] for row in rows]

    def state_dict(self, unconsumed: int = 0) -> dict[str, Any]:
        """The position after the last batch handed out, or before the last `unconsumed` of them.

        It can be stored as JSON, and the state of any one rank can be loaded on all of them.
        """
        return self._tracker.save(check.integer("unconsumed", unconsumed, 0, check.MAX_COUNT))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a saved position, under any world size and batch size.

        With shuffle="blocks", `seq_len` and `lanes` may differ too.
        """
        self._tracker.load(state_dict)

    def stats(self) -> dict[str, Any]:
        """Counts of what this loader has handed out. Filler counts as `padding`, not as `rows`."""
        return self._supply.stats()

    def progress(self, step: int | None = None) -> dict[str, dict[str, Any]]:
        """For each source, the `rows`, `tokens`, `epochs` and `skipped_tokens` of the run so far.

        They count all ranks, across resumes. With a later `step`, they are the forecast for it.
        """
        return self._tracker.progress(step)

    def audit(self) -> dict[str, dict[str, int]]:
        """For each source, the rows and tokens of one epoch, its padding, and the tokens left out.

        This takes one pass over the documents' lengths.
        """
        return self._tracker.stream.audit()

    def as_dataloader(self) -> "torch.utils.data.DataLoader[Batch]":
        """A real DataLoader over this loader, with its state methods and `set_epoch`."""
        return LoaderView(Batches(self))

    def close(self) -> None:
        """Stops the threads for good. Batches, `state_dict()` and `stats()` stay valid."""
        self._supply.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _to_pickle(self) -> tuple[Any, ...]:
        with (tracker := self._tracker).lock:
            arguments = self._settings.arguments()
            if arguments["process_group"] is not None:  # A group can't be pickled.
                arguments |= dict(process_group=None, rank=self.rank, world_size=self.world_size)
            rest = dict(is_restored=tracker.is_restored, is_settled=tracker.is_settled)
            size, _, masking, _ = tracker.choices
            more = dict(size=tuple(size), masking=masking, loop=self._loops.to_pickle())
            return arguments, self.state_dict(), rest | more

    def _needs_server(self, state: tuple[Any, ...]) -> bool:
        return is_deferred(state[0]["data"])

    def _unpickle(self, state: tuple[Any, ...]) -> None:
        arguments, saved, rest = state if len(state) == 3 else upgraded(*state)
        Loader.__init__(self, **arguments)
        tracker, size = self._tracker, BatchSize(*rest["size"])
        tracker.choices = tracker.choices._replace(size=size, masking=rest["masking"])
        tracker.load(saved, is_restored=rest["is_restored"], keeps_choices=True)
        tracker.is_settled = rest["is_settled"]
        if rest["loop"]:
            self._loops.unpickle(**rest["loop"])


class _Loop(Iterator[Batch]):
    """What `iter(loader)` gives.

    It is not a generator, which would end for good at an error, and would refuse a second thread.
    """

    _token: Loop | None = None  # Stands for this loop, once it has begun.

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __next__(self) -> Batch:
        loops = self._loader._loops
        with self._loader._tracker.lock:
            self._token = self._token or self._loader._begin()
            return loops.next_in(self._token)

    def __del__(self) -> None:
        if self._token is not None:
            self._loader._loops.drop(self._token)
