"""Corpora mixed by weight."""

from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from tokenfeed._base import ConfigError, ShardError, check, warn
from tokenfeed._corpus.corpus import Corpus, doubts_about_tokenizers

LONE_SOURCE = "data"  # The name of the one source of a loader that has no blend.
# Weights become integers that sum to about this. Changing it would change every blend's order.
_WEIGHT_SCALE = 2**48


class Source(NamedTuple):
    name: str
    corpus: Corpus
    weight: int


class Blend:
    """An endless mix of corpora, given as `{name: (corpus, weight)}`.

    Weights are shares of the rows, and a weight of zero pauses a source. A source's name seeds its
    shuffling and identifies it in a checkpoint, so keep the names the same when you resume.
    """

    __module__ = "tokenfeed"  # The name under which it is pickled.

    def __init__(self, sources: Mapping[str, tuple[Corpus, float]]) -> None:
        example = 'as in Blend({"web": (web, 0.7), "code": (code, 0.3)})'
        if not isinstance(sources, Mapping):
            raise ConfigError(f"sources must be a dict, {example}, not {type(sources).__name__}.")
        weights = {}
        for name, entry in sources.items():
            if not (isinstance(name, str) and name.isprintable()):
                raise ConfigError(f"a source's name must be printable text, not {name!r}.")
            if not (
                isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[0], Corpus)
            ):
                raise ConfigError(
                    f"source {name!r} must be a Corpus and a weight, {example}, not {entry!r}."
                )
            weights[name] = Fraction(check.amount(f"the weight of source {name!r}", entry[1]))
        total = sum(weights.values())
        if not total:
            raise ConfigError(f"a blend needs a source with a weight above zero, {example}.")
        # Plain tuples, so that a pickle names no private class.
        self._sources = [
            (name, sources[name][0], _as_integer(weight / total))
            for name, weight in weights.items()
        ]
        for doubt in doubts_about_tokenizers(entry[1] for entry in self._sources if entry[2]):
            warn(doubt)

    def __repr__(self) -> str:
        shares = (f"{name!r}: {weight / _WEIGHT_SCALE:.3g}" for name, _, weight in self._sources)
        return f"<Blend of {', '.join(shares)}>"


def _as_integer(share: Fraction) -> int:
    return max(round(share * _WEIGHT_SCALE), 1) if share else 0


def sources_of(data: Corpus | Blend) -> list[Source]:
    """The sources that a loader reads. A lone corpus counts as a blend of one."""
    if isinstance(data, Blend):
        sources = [Source(*entry) for entry in data._sources]
    elif isinstance(data, Corpus):
        sources = [Source(LONE_SOURCE, data, _WEIGHT_SCALE)]
    else:
        raise ConfigError(
            f"data must be a Corpus or a Blend, not {type(data).__name__}. To read files, pass "
            "tokenfeed.Corpus(paths)."
        )
    for name, corpus, weight in sources:
        if weight and not corpus.num_tokens:
            raise ShardError(
                f"{corpus._paths[0]}: source {name!r} has no tokens. Check its files, and its "
                "share if it comes from split()."
            )
    return sources
