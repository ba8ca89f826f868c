"""Megatron's order of samples: how large it is, and where it is kept."""

import functools
import hashlib
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenfeed import _core
from tokenfeed._base import ConfigError, ShardError, check, warn
from tokenfeed._corpus import TolerantCorpus
from tokenfeed._storage import disk
from tokenfeed._storage.paths import absolute, as_path
from tokenfeed._storage.storage import LOCAL
from tokenfeed.compat._feeding import plain

SPLITS = ("training", "validation", "test")
_MOST_ENTRIES = 2**32 - 2
_CACHE_VERSION = 1


def normalised(weights: Sequence[float]) -> list[float]:
    """Scales the weights to sum to 1.

    The sum must be NumPy's, as in Megatron, because a plain loop rounds differently.
    """
    array = np.array(weights, np.float64)
    return [float(weight) for weight in array / array.sum()]


def parse_split(split: Any) -> list[float]:
    try:
        shares = [float(number) for number in re.findall(r"[.0-9]+", split)]
    except (TypeError, ValueError):
        shares = []
    if len(shares) > 3 or not any(shares):
        raise ConfigError(f"split must be up to three shares, such as '98,1,1', not {split!r}.")
    return normalised(shares + [0] * (3 - len(shares)))


def parse_blend(name: str, entries: Any) -> tuple[list[str], list[float] | None]:
    """The prefixes and weights of a list like [0.3, "web", 0.7, "code"]. Weights may be None."""
    entries = list(entries) if isinstance(entries, list | tuple) else [entries]
    numbers = [_as_number(entry) for entry in entries]
    weights = None
    if len(entries) > 1 and any(number is not None for number in numbers[::2]):
        weights = [number for number in numbers[::2] if number and 0 < number < np.inf]
        entries = entries[1::2]
    if not 0 < len(entries) < 32767 or (weights is not None and 2 * len(weights) != len(numbers)):
        raise ConfigError(
            f"{name} must be a prefix, or a list in which each of up to 32,766 prefixes follows "
            "its weight, which is above zero, as in [0.3, 'web', 0.7, 'code']."
        )
    return [as_path(f"each prefix in {name}", entry).strip() for entry in entries], weights


def _as_number(entry: Any) -> float | None:
    try:
        return float(entry)
    except (TypeError, ValueError):
        return None


class Source:
    """One .bin and .idx pair."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.corpus = plain(TolerantCorpus(prefix, format="megatron"))._native
        self.lengths = _core.sequence_lengths(self.corpus)


@dataclass(frozen=True)
class Share:
    """A split's share of a source: sequences `first` up to `stop`, and the samples `wanted`."""

    source: Source
    first: int
    stop: int
    wanted: int | None


@dataclass(frozen=True)
class Samples:
    """A split's samples, of one source or of a blend."""

    orders: list[_core.MegatronOrder]
    weights: list[float]
    size: int
    is_blend: bool = True
    exhaustive: bool = False

    def rows_from(self, first: int, *, end_with_target: bool) -> _core.RowSource:
        return _core.megatron_rows(
            self.orders, self.weights, self.size, self.exhaustive, first, end_with_target
        )


class Builder:
    def __init__(self, seq_len: int, seed: int, cache_dir: str | os.PathLike[str] | None) -> None:
        self.seq_len = seq_len
        self._seed = check.integer("seed", seed, 0, 2**32 - 1)
        self._cache = None if cache_dir is None else absolute(as_path("the cache", cache_dir))
        self.source = functools.cache(Source)

    def samples(
        self, split: str, shares: list[Share], weights: list[float] | None, size: int | None
    ) -> Samples | None:
        """Builds one split's samples. Without `weights`, each source is weighted by its length."""
        for share in shares:
            if not share.source.lengths[share.first : share.stop].any():
                cause = f"{share.source.prefix}: its share of the {split} split has no tokens"
                if split == SPLITS[0]:
                    raise ConfigError(f"{cause}. Check the files, or make the share larger.")
                warn(f"{cause}, so that split has no loader.")
                return None
        orders = [self._order(share) for share in shares]
        if weights is not None:
            return Samples(orders, normalised(weights), size or 0)
        orders = [order for order in orders if len(order)] or orders[:1]
        total = sum(map(len, orders))
        weights = [len(order) / max(total, 1) for order in orders]
        if len(shares) == 1 or size is None:
            return Samples(orders, weights, total, is_blend=len(shares) > 1, exhaustive=True)
        return Samples(orders, weights, min(size, total))

    def _order(self, share: Share) -> _core.MegatronOrder:
        lengths = share.source.lengths[share.first : share.stop]
        sizes = self._sizes(share, int(lengths.sum(dtype=np.uint64)))
        shape = _core.MegatronShape(share.first, share.stop, self.seq_len, *sizes)
        path = None
        if self._cache is not None:
            # The file is named for everything that the order depends on, so data that has been made
            # again never gets a stale order.
            digest = hashlib.sha256(repr((self.seq_len, self._seed, sizes)).encode())
            digest.update(lengths.data)
            path = os.path.join(self._cache, f"{digest.hexdigest()[:32]}.order{_CACHE_VERSION}")
            if _is_whole(path, shape.order_bytes):
                return _core.MegatronOrder(share.source.corpus, shape, os.fsencode(path), None)
        if shape.order_bytes > check.MEMORY:
            raise _too_large(
                share, f"takes {shape.order_bytes:,} bytes, more than this machine has"
            )
        memory = _core.build_megatron_order(shape, lengths, self._seed)
        if path is not None and _saved(path, memoryview(memory)):
            # Read the saved file instead of `memory`: all the ranks on this machine share its
            # pages.
            return _core.MegatronOrder(share.source.corpus, shape, os.fsencode(path), None)
        return _core.MegatronOrder(share.source.corpus, shape, b"the order in memory", memory)

    def _sizes(self, share: Share, tokens: int) -> tuple[int, int, int | None]:
        """The `epochs`, `samples` and `early_samples` of a MegatronShape, by Megatron's rules.

        If less than 80% of the last of several epochs is wanted, Megatron shuffles that epoch
        separately. `early_samples` is then the number of samples before it, and otherwise None.
        """
        wanted = share.wanted or 0
        epochs = -(-(wanted * self.seq_len + 1) // tokens)
        samples = (epochs * tokens - 1) // self.seq_len
        if max(samples, epochs * (share.stop - share.first)) > _MOST_ENTRIES:
            raise _too_large(share, f"has more than {_MOST_ENTRIES:,} samples or sequences")
        early = ((epochs - 1) * tokens - 1) // self.seq_len
        apart = epochs > 1 and wanted - early < int(0.8 * ((tokens - 1) // self.seq_len))
        return epochs, samples, early if apart else None


def _too_large(share: Share, cause: str) -> ConfigError:
    return ConfigError(
        f"{share.source.prefix}: Megatron's order for {share.wanted} samples {cause}. Ask for "
        "fewer, or use tokenfeed.Loader, which builds nothing ahead."
    )


def _is_whole(path: str, size: int) -> bool:
    """Whether the cached order is complete: `size` bytes, followed by their CRC."""
    try:
        return LOCAL.size_of(path) == size + 4 and LOCAL.crc_of(path) == _CRC_OF_WHOLE
    except ShardError:
        return False


_CRC_OF_WHOLE = zlib.crc32(bytes(4))  # The same for any bytes that end with their own CRC.


def _saved(path: str, order: memoryview) -> bool:
    try:
        if not _is_whole(path, len(order)):  # Another rank may have been quicker.
            with disk.writing(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
            with disk.replacing(path) as file:
                file.write(order)
                file.write(zlib.crc32(order).to_bytes(4, "little"))
    except ShardError as error:
        warn(f"{error} Carrying on without the cache.")
        return False
    return True
