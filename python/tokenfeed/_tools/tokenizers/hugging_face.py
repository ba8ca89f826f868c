"""The tokenizers of transformers."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenfeed._formats.documents import Tokens, Weights
from tokenfeed._formats.vocabulary import fingerprint
from tokenfeed._tools.tokenizers.interface import Span, Tokenizer

# Replaces the first character of a special token, to make an alias that is just as long.
_PRIVATE = "\U000f0000"


class HuggingFace(Tokenizer):
    def __init__(self, name: str, loaded: Any, split_special: bool) -> None:
        vocabulary = loaded.get_vocab()
        roles = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")
        ids = {role: getattr(loaded, f"{role}_token_id", None) for role in roles}
        special_ids = {role: id for role, id in ids.items() if id is not None}
        super().__init__(name, max(len(loaded), max(vocabulary.values()) + 1), special_ids)
        self._loaded, self.splits_special = loaded, split_special
        self.fingerprint = fingerprint(sorted(vocabulary.items()))
        self.ids, self.template = vocabulary, loaded.chat_template
        self.has_lower_case = all({c, f"▁{c}"} & vocabulary.keys() for c in "acgt")
        self.variables = loaded.special_tokens_map

        added = {token.content: token.special for token in loaded.added_tokens_decoder.values()}
        added |= dict.fromkeys(loaded.all_special_tokens, True)
        self.marks = {text for text in added if text.strip() and text in vocabulary}
        specials = (text for text in added if text in self.marks and added[text])
        self.specials = {t: vocabulary[t] for t in specials if vocabulary[t] != self.unknown_id}

        # Encode one letter, to see which special tokens the tokenizer puts around a text.
        probe = loaded("A", return_special_tokens_mask=True)
        is_added = probe["special_tokens_mask"]
        self.head = probe["input_ids"][: is_added.index(0)]
        self.tail = probe["input_ids"][len(is_added) - is_added[::-1].index(0) :]
        if not self.tail and "eos" in self.special_ids:
            self.tail = [self.special_ids["eos"]]

        self._backend: Any = getattr(loaded, "backend_tokenizer", None)
        if self._backend is not None:
            # Truncation and padding are already off, as encoding `probe` turned them off.
            # Post-processing goes too: some kinds trim the space from a token's offsets.
            self._backend.post_processor = None
            self._backend.encode_special_tokens = split_special
            self.rules = self._backend.to_str()
        self.settings = fingerprint([self.rules, loaded.chat_template, self.head, self.tail])

    def encode(self, text: str) -> Tokens:
        if self._backend is None:
            return self._encode_in_python(text, split=self.splits_special)
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return np.fromiter(encoding.ids, np.uint32, len(encoding))

    def decode(self, ids: Tokens) -> str:
        return str(self._loaded.decode(ids.tolist()))

    def chat_template(self, with_tools: bool) -> str | None:
        if not self._loaded.chat_template:
            return None
        return str(self._loaded.get_chat_template(tools=[] if with_tools else None))

    def encode_weighing(
        self, text: str, loss: Sequence[Span], data: Sequence[tuple[int, int]]
    ) -> tuple[Tokens, Weights]:
        if self._backend is None:
            return super().encode_weighing(text, loss, data)
        backend, true_ids = self._backend, None
        if self.splits_special:
            backend, true_ids = self._with_aliases
            text = self._special.sub(functools.partial(_alias_outside, data), text)
        encoding = backend.encode(text, add_special_tokens=False)
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        weights = np.zeros(len(starts), np.float32)
        for start, stop, weight in loss:
            weights[(stops > start) & (starts < stop) & (start < stop)] = weight
        ids = np.array(encoding.ids, np.uint32)
        return ids if true_ids is None else true_ids[ids], weights

    @functools.cached_property
    def _with_aliases(self) -> tuple[Any, Tokens]:
        """A backend that splits special tokens, but not their aliases; and each id's true id.

        A chat template's own special tokens are replaced by the aliases, and so stay whole.
        """
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        aliases = {}
        for id, token in self._backend.get_added_tokens_decoder().items():
            if token.content in self.specials:
                aliases[alias := _PRIVATE + token.content[1:]] = id
                edges = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                backend.add_tokens([type(token)(alias, normalized=token.normalized, **edges)])
        true_ids = np.arange(self.vocab_size + len(aliases), dtype=np.uint32)
        true_ids[list(map(backend.token_to_id, aliases))] = list(aliases.values())
        return backend, true_ids

    def _encoder_for(self, text: str, data: Sequence[tuple[int, int]]) -> Callable[[str], Tokens]:
        split = self.splits_special and self.has_special(text, data)
        if split and list(data) != [(0, len(text))]:
            raise ValueError("--split-special needs a tokenizer.json to work within a chat")
        return functools.partial(self._encode_in_python, split=split)

    def _encode_in_python(self, text: str, *, split: bool) -> Tokens:
        options = {"add_special_tokens": False, "split_special_tokens": split, "verbose": False}
        return np.array(self._loaded(text, **options)["input_ids"], np.uint32)


def _alias_outside(places: Sequence[tuple[int, int]], found: re.Match[str]) -> str:
    is_inside = any(start <= found.start() and found.end() <= stop for start, stop in places)
    return found[0] if is_inside else _PRIVATE + found[0][1:]
