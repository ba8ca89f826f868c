"""What the drop-ins share in handing their rows to the core."""

import copy
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from tokenfeed import _core
from tokenfeed._base import ShardError, warn
from tokenfeed._base.ahead import map_ahead
from tokenfeed._corpus import Corpus, TolerantCorpus
from tokenfeed._formats.documents import Tokens
from tokenfeed._formats.format import Bytes, ShardFiles
from tokenfeed._formats.opening import Options, open_native
from tokenfeed._run import Contents, Run
from tokenfeed._settings import NO_DATA, Settings, rules
from tokenfeed._storage.paths import Paths
from tokenfeed._torch import Delivery

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def open_tokens(paths: Paths, dtype: Any = None, *, can_state_dtype: bool = True) -> Corpus:
    """Opens files for a drop-in whose original reads every file as bare uint16.

    A file with a header or an index is read as that says. Others are read as `dtype`, or else as
    uint16. If they then look wider than uint16, this raises if `can_state_dtype`, and warns if not.
    """
    if dtype is not None:
        return plain(TolerantCorpus(paths, dtype=dtype))
    try:
        return plain(TolerantCorpus(paths))
    except ShardError:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            corpus = TolerantCorpus(paths, dtype="uint16")
    for files in corpus._files:
        if files.warning and files.num_tokens:
            doubt = f"{files.path}: {files.warning}"
            if can_state_dtype and files.warning.startswith("dtype is"):
                raise ShardError(f"{doubt} Pass it as dtype=.")
            warn(f"{doubt} `tokenfeed convert --format llmc` gives a file a header with its type.")
    return plain(corpus)


def plain(corpus: Corpus) -> Corpus:
    """Returns the corpus, unless it has loss weights or pairs, which the drop-ins would ignore."""
    if corpus._native.has_weights or corpus._native.has_pairs:
        raise ShardError(
            f"{corpus._paths[0]}: the dataset has loss weights or preference pairs, which this "
            "drop-in would ignore. Read it with tokenfeed.Loader."
        )
    return corpus


def settings_for(seq_len: int = 1, batch_size: int = 1, **arguments: Any) -> Settings:
    """A drop-in's own arguments, checked as a Loader's are."""
    return rules.enforce(Settings(NO_DATA, seq_len=seq_len, batch_size=batch_size, **arguments))


def in_memory(name: str, tokens: Tokens) -> _core.Corpus:
    files = ShardFiles(Bytes(name, array=tokens), parser="raw", dtype=tokens.dtype.name)
    return open_native([files], Options())


def listed_run(
    corpus: _core.Corpus,
    starts: npt.NDArray[Any],
    lengths: npt.ArrayLike,
    contents: Contents,
    delivery: Delivery | None = None,
) -> Run:
    """Starts a run over rows that were planned in Python, and are already this rank's share.

    `starts` and `lengths` have a line for each row, and a column for each of its pieces. If
    `contents` has several sides, each piece is one side. If it has one, a row's pieces are joined,
    and their last token is only a target.
    """
    one_side = len(contents.sides) == 1
    rows = _core.listed_rows(corpus, starts, np.broadcast_to(lengths, starts.shape), one_side)
    slicing = _core.Slicing(contents.settings.batch_size, 0, 1, False, _core.UNLIMITED)
    return (delivery or Delivery(contents.settings)).start(rows, slicing, contents)


def is_from_transformers(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("transformers.")


def for_another_thread(tokenizer: Any) -> Any:
    """The tokenizer, or a copy if it is one of transformers'.

    Calling one of those changes its settings for truncation, which other threads would see.
    """
    return (
        copy.deepcopy(tokenizer)
        if any(map(is_from_transformers, type(tokenizer).__mro__))
        else tokenizer
    )


def ahead(
    function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Generator[_Result, None, None]:
    """Like `map`, but runs ahead on another thread.

    It is for the steps that need a tokenizer, which the core can't call. `items` is read on the
    caller's thread. An item's error is raised only after the results of the items before it.
    """
    executor = ThreadPoolExecutor(1, "tokenfeed-text")
    try:
        yield from map_ahead(lambda item: executor.submit(function, item).result, items, 3)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
