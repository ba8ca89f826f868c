"""Corpora mixed by weight, or each row of each once."""

import copy
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from tokenfeed._base import ConfigError, ShardError, check
from tokenfeed._corpus import tokenizers
from tokenfeed._corpus.corpus import Corpus

LONE_SOURCE = "data"  # The name of the one source of a loader that has no blend.
# Weights become integers that sum to about this. Changing it would change every blend's order.
_WEIGHT_SCALE = 2**48
_EXAMPLE = 'as in Blend({"web": (web, 0.7), "code": (code, 0.3)})'


class Source(NamedTuple):
    name: str
    corpus: Corpus
    weight: int


class Blend:
    """A mix of corpora, its sources.

    `Blend({name: (corpus, weight)})` is endless. Weights are shares of the rows, and a weight of
    zero pauses a source. `Blend({name: corpus})` is finite: an epoch has each source's rows once.

    A source's name seeds its shuffling and identifies it in a checkpoint, so keep the names the
    same when you resume. Sources that were prepared with tokenizers whose ids may disagree are
    refused, unless `check_tokenizers` is false.
    """

    __module__ = "tokenfeed"  # The name under which it is pickled.
    # A pickle of an earlier release may lack these.
    _checks_tokenizers = False
    _is_finite = False
    _given: dict[str, float] | None = None  # The weights on the user's own scale.

    def __init__(
        self,
        sources: Mapping[str, tuple[Corpus, float]] | Mapping[str, Corpus],
        *,
        check_tokenizers: bool = True,
    ) -> None:
        self._checks_tokenizers = check.flag("check_tokenizers", check_tokenizers)
        if not isinstance(sources, Mapping):
            raise ConfigError(f"sources must be a dict, {_EXAMPLE}, not {type(sources).__name__}.")
        self._is_finite = all(isinstance(entry, Corpus) for entry in sources.values())
        corpora, weights = {}, {}
        for name, entry in sources.items():
            if not (isinstance(name, str) and name.isprintable()):
                raise ConfigError(f"a source's name must be printable text, not {name!r}.")
            pair: Any = (entry, 1) if self._is_finite else entry
            if not (
                isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Corpus)
            ):
                raise ConfigError(
                    f"source {name!r} must be a Corpus and a weight, {_EXAMPLE}, not {entry!r}. "
                    "For a finite blend, give every source without a weight."
                )
            corpora[name], weights[name] = pair
        self._sources = [(name, corpus, 0) for name, corpus in corpora.items()]
        self._weigh(weights)

    def __repr__(self) -> str:
        if self._is_finite:
            return f"<finite Blend of {', '.join(repr(name) for name, _, _ in self._sources)}>"
        shares = (f"{name!r}: {weight / _WEIGHT_SCALE:.3g}" for name, _, weight in self._sources)
        return f"<Blend of {', '.join(shares)}>"

    def _weigh(self, weights: Mapping[str, Any]) -> None:
        """Sets every source's weight."""
        given = {
            name: check.amount(f"the weight of source {name!r}", weight)
            for name, weight in weights.items()
        }
        if not any(given.values()):
            raise ConfigError(f"a blend needs a source with a weight above zero, {_EXAMPLE}.")
        shares, before = shares_of(given), self._sources
        self._given = given
        # Plain tuples, so that a pickle names no private class.
        self._sources = [(name, corpus, shares.get(name, 0)) for name, corpus, _ in before]
        if any(name in shares and not weight for name, _, weight in before):
            shards = (files for corpus in checked_corpora(self) for files in corpus._files)
            if conflict := tokenizers.conflict_among(shards, "Blend"):
                raise ConfigError(conflict)


def checked_corpora(data: Corpus | Blend) -> list[Corpus]:
    """The corpora in use whose tokenizers the user has not vouched for."""
    if isinstance(data, Corpus):
        return [data] * data._options.check_tokenizers
    used = (corpus for _, corpus, weight in data._sources if weight and data._checks_tokenizers)
    return [corpus for corpus in used if corpus._options.check_tokenizers]


def is_deferred(data: Corpus | Blend) -> bool:
    """Whether it has a corpus from a pickle that has not been opened yet."""
    corpora = [entry[1] for entry in data._sources] if isinstance(data, Blend) else [data]
    return any(corpus._is_deferred for corpus in corpora)


def shares_of(weights: Mapping[str, float]) -> dict[str, int]:
    """The weights above zero, as the integers that decide the order."""
    exact = {name: Fraction(weight) for name, weight in weights.items() if weight}
    total = sum(exact.values())
    return {name: max(round(weight / total * _WEIGHT_SCALE), 1) for name, weight in exact.items()}


def is_finite_blend(data: Corpus | Blend) -> bool:
    return isinstance(data, Blend) and data._is_finite


def weights_of(data: Corpus | Blend) -> dict[str, float]:
    """The weights as they were given. It is empty for a corpus and for a finite blend."""
    if not isinstance(data, Blend) or data._is_finite:
        return {}
    return data._given or {name: weight / _WEIGHT_SCALE for name, _, weight in data._sources}


def reweighted(data: Corpus | Blend, changes: Mapping[str, float]) -> Blend:
    """The same blend, with other weights for the sources in `changes`."""
    if not isinstance(data, Blend) or data._is_finite:
        raise ConfigError(
            f"set_weights needs a blend with weights, {_EXAMPLE}, but this loader has {data!r}."
        )
    if not isinstance(changes, Mapping):
        raise ConfigError(f'weights must be a dict, such as {{"code": 0.5}}, not {changes!r}.')
    weights = weights_of(data)
    if unknown := [name for name in changes if name not in weights]:
        raise ConfigError(
            f"weights has {unknown[0]!r}, but the sources are {', '.join(map(repr, weights))}. To "
            "add one, make a new Loader with it, and load this one's state."
        )
    blend = copy.copy(data)
    blend._weigh({**weights, **changes})
    return blend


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
