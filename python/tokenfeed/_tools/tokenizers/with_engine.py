"""The tokenizers that the library `tokenizers` runs."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt

from tokenfeed._formats.documents import Numbers, Tokens, Weights
from tokenfeed._formats.vocabulary import fingerprint
from tokenfeed._tools.tokenizers.engine import Engine, edges_of, library
from tokenfeed._tools.tokenizers.interface import ROLES, Span, Tokenizer, joined


class WithEngine(Tokenizer):
    """A text that is quoted, or has a look-alike of a special token, goes to a second engine."""

    def _use(self, engine: Engine) -> None:
        self._engine = engine
        self.engine, self.is_strict, self.rules = engine.name, engine.is_strict, engine.rules
        if engine.lacks_unknown:
            self.unknown_id = None

    def encode(self, text: str) -> Tokens:
        ids, _ = self._engine.encode_all([text])
        return self._encode_with_aliases(text) if self._has_look_alike(text, ids) else ids

    def encode_all(self, texts: Sequence[str]) -> tuple[Tokens, Numbers]:
        ids, lengths = self._engine.encode_all(texts)
        if not self._count_specials(ids):
            return ids, lengths
        parts = np.split(ids, np.cumsum(lengths[:-1]))
        for i, text in enumerate(texts):
            if self._has_look_alike(text, parts[i]):
                parts[i] = self._encode_with_aliases(text)
        return joined(parts)

    def encode_weighing(self, text: str, loss: Sequence[Span]) -> tuple[Tokens, Weights]:
        if not (loss and self._engine.has_offsets):
            return super().encode_weighing(text, loss)
        found = None if self._has_quoted(text) else self._engine.encode_with_offsets(text)
        if found is None or self._has_look_alike(text, found[0]):
            found = self._engine_of_aliases.encode_with_offsets(self._swapped(text))
        ids, (starts, stops) = found[0], found[1].T
        weights = np.zeros(len(ids), np.float32)
        for start, stop, weight in loss:
            weights[(stops > start) & (starts < stop) & (start < stop)] = weight
        return ids, weights

    def _encoder_for(self, text: str) -> Callable[[str], Tokens]:
        return self._encode_with_aliases if self._has_quoted(text) else self.encode

    def _encode_with_aliases(self, text: str) -> Tokens:
        return self._engine_of_aliases.encode_all([self._swapped(text)])[0]

    @functools.cached_property
    def _engine_of_aliases(self) -> Engine:
        return self._engine.renamed(self._aliases)

    def _has_look_alike(self, text: str, ids: Tokens) -> bool:
        """Whether normalising has made a special token of other text, as of a full-width </s>."""
        count = self._count_specials(ids)
        spelled = self.special.findall(text) if count else ()
        return count > sum(self.specials[each] != self.unknown_id for each in spelled)

    def _count_specials(self, ids: Tokens) -> int:
        # Special ids are mostly the lowest or the highest, and the extremes are quick to find.
        if not len(ids) or (ids.min() >= self._usual.start and ids.max() < self._usual.stop):
            return 0
        return int(np.count_nonzero(self._is_special.take(ids)))

    @functools.cached_property
    def _is_special(self) -> npt.NDArray[np.bool_]:
        return np.isin(
            np.arange(self.vocab_size), list(set(self.specials.values()) - {self.unknown_id})
        )

    @functools.cached_property
    def _usual(self) -> range:
        """The longest range of ids without a special one."""
        edges = [-1, *np.flatnonzero(self._is_special).tolist(), self.vocab_size]
        return max((range(low + 1, high) for low, high in itertools.pairwise(edges)), key=len)


class TokenizerJson(WithEngine):
    """`rules` is the content of a tokenizer.json."""

    def __init__(self, name: str, rules: str) -> None:
        native = library().Tokenizer.from_str(rules)
        head, tail = edges_of(native)
        engine = Engine.of(native)
        if not (vocabulary := engine.vocabulary()):
            raise ValueError("its vocabulary is empty")
        named = {role: engine.roles.get(f"{role}_token") for role in ROLES}
        named["unk"] = engine.unknown
        special_ids = {role: vocabulary[t] for role, t in named.items() if t in vocabulary}
        if head and "cls" not in special_ids:
            special_ids.setdefault("bos", head[0])
        super().__init__(name, max(vocabulary.values()) + 1, special_ids)
        self._set_vocabulary(vocabulary, engine.added)
        self._set_edges(head, tail)
        self._use(engine)
        # From the file itself, as each version of the library writes it in its own way.
        bare = json.loads(rules) | dict.fromkeys(("truncation", "padding", "post_processor"))
        self.rules = json.dumps(bare)
        self.settings = fingerprint([self.rules, self.head, self.tail])

    def decode(self, ids: Tokens) -> str:
        return self._engine.decode(ids)
