"""What the drop-ins share in handing their rows to the core."""

import collections
import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from tokenfeed import _core
from tokenfeed._companions import Options
from tokenfeed._companions.shard_files import Bytes, ShardFiles
from tokenfeed._corpus import Corpus, open_native
from tokenfeed._documents import Tokens
from tokenfeed._errors import ShardError
from tokenfeed._feed import Batch, Delivery, Feed
from tokenfeed._fields import Contents
from tokenfeed._paths import Paths

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def open_tokens(paths: Paths, dtype: Any = None, *, can_state_dtype: bool = True) -> Corpus:
    """For originals that take every file to be bare uint16. One that shows otherwise is not."""
    if dtype is not None:
        return plain(Corpus(paths, dtype=dtype))
    try:
        return plain(Corpus(paths))
    except ShardError:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            corpus = Corpus(paths, dtype="uint16")
    for path, _, count, doubt, _ in corpus._native.shards():
        if doubt and count and can_state_dtype:
            raise ShardError(f"{path}: {doubt} Pass it as dtype=.")
        if doubt and count:
            way_out = "`tokenfeed convert --format llmc` gives a file a header with its type."
            warnings.warn(f"{path}: {doubt} {way_out}", stacklevel=2)
    return plain(corpus)


def plain(corpus: Corpus) -> Corpus:
    if corpus._native.has_weights or corpus._native.has_pairs:
        raise ShardError(
            f"{corpus._paths[0]}: the dataset has loss weights or preference pairs, which this "
            "drop-in would ignore. Read it with tokenfeed.Loader."
        )
    return corpus


def in_memory(name: str, tokens: Tokens) -> _core.Corpus:
    files = ShardFiles(Bytes(name, array=tokens), layout="raw", dtype=tokens.dtype.name)
    return open_native([files], Options())


def listed_feed(
    corpus: _core.Corpus,
    starts: npt.NDArray[Any],
    lengths: npt.ArrayLike,
    contents: Contents,
    batch_size: int,
    delivery: Delivery,
) -> Feed:
    """Over rows of this rank. With several sides, a row has a piece for each; with one, its pieces
    are joined and their last token is only a target."""
    one_side = len(contents.sides) == 1
    rows = _core.listed_rows(corpus, starts, np.broadcast_to(lengths, starts.shape), one_side)
    slicing = _core.Slicing(batch_size, 0, 1, False, _core.UNLIMITED)
    return Feed(rows, slicing, contents, batch_size, delivery)


class Cursor:
    """A position in some batches. Their feed starts afresh there after an error or a fork."""

    def __init__(self, feed_from: Callable[[int], Feed], taken: int = 0) -> None:
        self.taken = taken
        self._feed_from = feed_from
        self._feed: Feed | None = None

    def next(self) -> Batch | None:
        feed, self._feed = self._feed, None
        if feed is None or feed.is_inherited:
            feed = self._feed_from(self.taken)
        filled = feed.next()
        if filled is None:
            return None
        self._feed = feed
        self.taken += 1
        return filled[0]


def is_from_transformers(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("transformers.")


def for_another_thread(tokenizer: Any) -> Any:
    """A call to one of transformers' sets its truncation, for all threads."""
    return (
        copy.deepcopy(tokenizer)
        if any(map(is_from_transformers, type(tokenizer).__mro__))
        else tokenizer
    )


def ahead(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Maps on another thread, for the steps that need a tokenizer, which the core can't call.

    `items` is read on the caller's thread. An error is raised in its place among the results.
    """
    pending: collections.deque[Future[_Result]] = collections.deque()
    executor = ThreadPoolExecutor(1, "tokenfeed-text")
    try:
        source, failure = iter(items), None
        while True:
            while failure is None and len(pending) < 3:
                try:
                    pending.append(executor.submit(function, next(source)))
                except Exception as error:
                    failure = error
            if not pending:
                break
            yield pending.popleft().result()
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
