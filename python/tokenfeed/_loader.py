"""The loader, which puts a stream of rows, a position, the fields and their delivery together."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import torch

from tokenfeed import _core
from tokenfeed._base import ConfigError, check
from tokenfeed._base.deferring import Deferring, later
from tokenfeed._batches import Batch, Contents, Run, contents_for
from tokenfeed._batches.fields import bind_transform
from tokenfeed._batches.frameworks import FRAMEWORKS
from tokenfeed._batches.loops import Loop, Loops
from tokenfeed._batches.masked_lm import MaskedLM
from tokenfeed._batches.supply import Supply
from tokenfeed._corpus import Blend, Corpus
from tokenfeed._corpus.blend import is_deferred, weights_of
from tokenfeed._old_pickles import upgraded
from tokenfeed._order.batch_size import BatchSize
from tokenfeed._order.cuts import refuse_cuts
from tokenfeed._order.order import Order
from tokenfeed._order.position import Position
from tokenfeed._order.state import Choices
from tokenfeed._order.stream import Stream
from tokenfeed._storage.paths import for_users
from tokenfeed._torch import Delivery, Device, Ranks, expand
from tokenfeed._torch.context_parallel import ContextParallel, slice_of
from tokenfeed._torch.dataloader import Batches, BatchSampler, LoaderView, Sampler
from tokenfeed._torch.workers import WorkerCheck

_NO_DATASET = "In place of DataLoader(loader), use the loader itself, or its as_dataloader()."


class Piece(NamedTuple):
    path: Path | str  # A URL is a str.
    offset: int
    length: int


class Loader(Deferring):
    """Batches of rows from a corpus or a blend, the same on any number of ranks.

    Args:
        data: A `Corpus` or a `Blend`.
        seq_len: Slots in a row.
        batch_size: Rows in a batch, on this rank.
        packing: "concat", "dense", "greedy", "best_fit" or "single".
        overflow: For documents longer than a row: "split", "truncate", "crop", "drop" or "error".
            By default they are split; but cutting a record that has loss weights is an error, and
            so is cutting any document under "single".
        isolate: Whether each document in a row is a segment. On by default, except for "concat".
        pad_id: The id in the slots that hold no token.
        shuffle: Whether each epoch has its own order, which `seed` decides. "blocks" shuffles for
            large runs, in which each rank reads only a few long stretches of the data at a time.
        lanes: With "blocks", from how many places the data is read at once; by default 1,024.
        drop_last: Drop an epoch's incomplete global batch instead of topping it up with filler.
        repeat: Run the epochs together without end, as a blend with weights always does.
        num_batches: The step at which a loop stops.
        fields: The batch's keys; "transformers" stands for the set which that library needs.
        dtype: torch.int64 or torch.int32, for `input_ids` and `position_ids`.
        max_segments: Gives `cu_seqlens` a fixed size, for this many segments in a batch.
        transform: A `MaskedLM`.
        first_position: What each segment's `position_ids` start from: 2 for RoBERTa and ESM-1.
        ignore_index: The negative number that stands for "no loss" in `targets` and `labels`.
        pad_segments_to: Pads each document to a multiple of this many slots.
        context_parallel: A `ContextParallel`, to get only this rank's slice of each row.
        balance: The steps in one optimiser update. Its rows are dealt so that the ranks' attention
            takes about equally long at each step.
        predict_bos: Whether an isolated document's last token has `bos_id` as its target. On by
            default for documents that have a `bos_id` and no `eos_id`.
        rank: Give it together with `world_size`. By default both come from `process_group`,
            torch.distributed, or the environment's RANK and WORLD_SIZE.
        device: Where batches are delivered.
        pin_memory: Whether batches are made in pinned memory. On by default for a CUDA device.
        cuda_expand: Send tokens to the GPU in their stored type, and write the fields there.
        num_threads: Threads that fill batches.
        prefetch: How many batches are filled ahead.
    """

    __module__ = "tokenfeed"  # The name under which it is pickled.
    _arguments: dict[str, Any] = later()
    _supply: Supply = later()
    _loops: Loops = later()
    _position: Position = later()

    def __init__(
        self,
        data: Corpus | Blend,
        *,
        seq_len: int,
        batch_size: int,
        packing: str = "concat",
        overflow: str | None = None,
        isolate: bool | None = None,
        pad_id: int = 0,
        shuffle: bool | Literal["blocks"] = False,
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
        first_position: int = 0,
        lanes: int | None = None,
        ignore_index: int = -100,
        pad_segments_to: int = 1,
        context_parallel: ContextParallel | None = None,
        balance: int | None = None,
        predict_bos: bool | None = None,
    ) -> None:
        if isinstance(fields, Iterator):
            fields = list(fields)
        # A pickle holds these arguments, and is loaded by passing them to this constructor again.
        self._arguments = (
            dict(data=data, seq_len=seq_len, packing=packing, overflow=overflow or "split")
            | dict(batch_size=batch_size, isolate=isolate)
            | dict(pad_id=pad_id, shuffle=shuffle, seed=seed, drop_last=drop_last, repeat=repeat)
            | dict(num_batches=num_batches, fields=fields, dtype=dtype, max_segments=max_segments)
            | dict(transform=transform, rank=rank, world_size=world_size, device=device)
            | dict(process_group=process_group, pin_memory=pin_memory, cuda_expand=cuda_expand)
            | dict(num_threads=num_threads, prefetch=prefetch, first_position=first_position)
            | dict(lanes=lanes, ignore_index=ignore_index, pad_segments_to=pad_segments_to)
            | dict(context_parallel=context_parallel, balance=balance, predict_bos=predict_bos)
        )
        is_endless = check.flag("repeat", repeat) or bool(weights_of(data))
        if check.flag("drop_last", drop_last) and is_endless:
            raise ConfigError(
                "drop_last would have no effect: with repeat=True, or a blend's weights, each "
                "epoch runs into the next, and no batch is short. Leave drop_last out."
            )
        order = Order.checked(
            seq_len, packing, overflow, shuffle, seed, is_endless, lanes, pad_segments_to
        )
        stream = Stream(
            data,
            order,
            bool(drop_last),
            check.optional_integer("num_batches", num_batches, 1, check.MAX_COUNT),
            check.optional_integer("balance", balance, 1, check.MAX_COUNTED_ROWS) or 0,
        )
        contents = contents_for(
            stream,
            fields,
            isolate,
            pad_id,
            dtype,
            max_segments,
            transform,
            first_position,
            ignore_index,
            predict_bos,
        )
        batch_size = contents.check_batch_size(batch_size)
        ranks = Ranks(rank, world_size, process_group)
        if part := slice_of(context_parallel, rank, process_group):
            contents = contents.sliced(part)
        delivery = Delivery.checked(device, pin_memory, num_threads, prefetch)
        if check.flag("cuda_expand", cuda_expand):
            contents = replace(contents, compact=expand.compact_dtype(stream.sources, contents))
            delivery = replace(delivery, kernel=expand.kernel_for(delivery.device))
        if overflow is None:  # A pickle has "split", as its data need not be checked again.
            refuse_cuts(stream)
        check_worker = WorkerCheck(has_own_rank=rank is not None)

        def start(rows: Any, slicing: Any, contents: Contents, is_brief: bool) -> Run:
            if not is_brief:  # `batch_at` may be called anywhere.
                check_worker()
            return delivery.start(rows, slicing, contents, is_brief)

        self._supply = Supply(stream, contents, batch_size, transform, ranks, start)
        self._loops, self._position = Loops(self._supply), self._supply.position

    @property
    def epoch(self) -> int:
        """The current epoch. In an endless stream, the one that its slowest source has reached."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """The number of the next batch, in its epoch or in the endless stream."""
        return self._position.step

    @property
    def seq_len(self) -> int:
        return self._supply.contents.seq_len

    @property
    def batch_size(self) -> int:
        return self._position.batch_size

    @property
    def rank(self) -> int:
        return self._position.ranks()[0]

    @property
    def world_size(self) -> int:
        return self._position.ranks()[1]

    @property
    def sampler(self) -> Sampler:
        """For frameworks that call `sampler.set_epoch`. That call only moves the loader forward."""
        return Sampler(self)

    @functools.cached_property
    def batch_sampler(self) -> BatchSampler:
        """For Lightning, which looks for it beside `sampler`."""
        return BatchSampler(self._position)

    def __iter__(self) -> Iterator[Batch]:
        for framework in FRAMEWORKS:
            framework.on_iter(self._loops)
        return _Loop(self)

    def __next__(self) -> Batch:
        """Continues the current loop, or starts one."""
        with self._position.lock:
            return self._loops.next_in(self._loops.to_continue() or self._begin())

    def _begin(self) -> Loop:
        for framework in FRAMEWORKS:
            framework.on_loop(self._supply)
        return self._loops.begin()

    def __len__(self) -> int:
        if not self._position.has_end:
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
        self._position.set_epoch(check.integer("epoch", epoch, 0, check.MAX_COUNT))

    def set_batch_size(self, batch_size: int) -> None:
        """Applies from the next batch on; no row is skipped or repeated. Call it on every rank.

        A state holds the new size, and restores it in a loader that was made with the same global
        batch size as this one.
        """
        size = check.integer("batch_size", batch_size, 1, check.MAX_COUNT)
        contents = self._supply.contents.grown(self._position.choices.size.made_with, size)
        self._position.set_batch_size(contents.check_batch_size(size))

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Gives these sources new weights from the next batch on. Call it on every rank.

        The other sources keep theirs. A state holds the new weights, and restores them in a loader
        that was made with the same weights as this one.
        """
        self._position.set_weights(weights)

    def set_transform(self, transform: MaskedLM) -> None:
        """Masks like this from the next batch on.

        A state holds the new transform, and restores it in a loader that was made with the same
        transform as this one.
        """
        if not isinstance(transform, MaskedLM) or self._supply.contents.transform is None:
            raise ConfigError(
                f"set_transform replaces one MaskedLM by another, and can't replace "
                f"{self._arguments['transform']!r} by {transform!r}. Make a new Loader for that."
            )
        bind_transform(transform, self._position.stream, self._supply.contents.wide_ids)  # A check.
        self._position.set_masking(transform._arguments())

    def seek(self, step: int) -> None:
        """Makes that step, of the current epoch or of the endless stream, the next batch."""
        self._position.seek(step)

    def batch_at(self, step: int) -> Batch:
        """That step's batch. The loader does not move."""
        return self._supply.batch_at(step)

    def explain(self, step: int) -> list[list[Piece]]:
        """For each row of that step's batch, the `path`, `offset` and `length` of its pieces."""
        source, slicing = self._position.rows_at(step)
        rows = _core.explain(source, slicing)
        rows += [[]] * (slicing.batch_size - len(rows))
        return [[Piece(for_users(path), *place) for path, *place in row] for row in rows]

    def state_dict(self, unconsumed: int = 0) -> dict[str, Any]:
        """The position after the last batch handed out, or before the last `unconsumed` of them.

        It can be stored as JSON, and the state of any one rank can be loaded on all of them.
        """
        return self._position.save(check.integer("unconsumed", unconsumed, 0, check.MAX_COUNT))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a saved position, under any world size and batch size.

        With shuffle="blocks", `seq_len` and `lanes` may differ too.
        """
        self._position.load(state_dict)

    def stats(self) -> dict[str, Any]:
        """Counts of what this loader has handed out. Filler counts as `padding`, not as `rows`."""
        return self._supply.stats()

    def progress(self, step: int | None = None) -> dict[str, dict[str, Any]]:
        """For each source, the `rows`, `tokens`, `epochs` and `skipped_tokens` of the run so far.

        They count all ranks, across resumes. With a later `step`, they are the forecast for it.
        """
        return self._position.progress(step)

    def audit(self) -> dict[str, dict[str, int]]:
        """For each source, the rows and tokens of one epoch, its padding, and the tokens left out.

        This takes one pass over the documents' lengths.
        """
        return self._position.stream.audit()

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
        with (position := self._position).lock:
            arguments = dict(self._arguments)
            if arguments["process_group"] is not None:  # A group can't be pickled.
                arguments |= dict(process_group=None, rank=self.rank, world_size=self.world_size)
            rest = dict(is_restored=position.is_restored, is_settled=position.is_settled)
            size, masking, _ = position.choices
            more = dict(size=tuple(size), masking=masking, loop=self._loops.to_pickle())
            return arguments, self.state_dict(), rest | more

    def _needs_server(self, state: tuple[Any, ...]) -> bool:
        return is_deferred(state[0]["data"])

    def _unpickle(self, state: tuple[Any, ...]) -> None:
        arguments, saved, rest = state if len(state) == 3 else upgraded(*state)
        Loader.__init__(self, **arguments)
        position = self._position
        position.choices = Choices(BatchSize(*rest["size"]), rest["masking"])
        position.load(saved, is_restored=rest["is_restored"], keeps_choices=True)
        position.is_settled = rest["is_settled"]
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
        with self._loader._position.lock:
            self._token = self._token or self._loader._begin()
            return loops.next_in(self._token)

    def __del__(self) -> None:
        if self._token is not None:
            self._loader._loops.drop(self._token)


def contents_of(loader: Loader) -> Contents:
    """What a Loader's batches hold, for the adapters to frameworks."""
    return loader._supply.contents
