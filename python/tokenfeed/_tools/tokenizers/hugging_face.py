"""The tokenizers of transformers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tokenfeed._formats.documents import Tokens
from tokenfeed._formats.vocabulary import fingerprint
from tokenfeed._tools.tokenizers.engine import Engine
from tokenfeed._tools.tokenizers.interface import LACKS_A_TOKEN, ROLES, Tokenizer
from tokenfeed._tools.tokenizers.with_engine import WithEngine


def wrapped(name: str, loaded: Any) -> Tokenizer:
    """`loaded` is a tokenizer of transformers, which the result keeps and changes."""
    has_backend = getattr(loaded, "backend_tokenizer", None) is not None
    tokenizer = _WithBackend(name, loaded) if has_backend else _InPython(name, loaded)
    edges = tokenizer.head, tokenizer.tail
    tokenizer.settings = fingerprint([tokenizer.rules, loaded.chat_template, *edges])
    return tokenizer


class _HuggingFace(Tokenizer):
    def __init__(self, name: str, loaded: Any) -> None:
        vocabulary = loaded.get_vocab()
        ids = {role: getattr(loaded, f"{role}_token_id", None) for role in ROLES}
        special_ids = {role: id for role, id in ids.items() if id is not None}
        super().__init__(name, max(len(loaded), max(vocabulary.values()) + 1), special_ids)
        self._loaded = loaded
        self.template, self.variables = loaded.chat_template, loaded.special_tokens_map
        added = {token.content: token.special for token in loaded.added_tokens_decoder.values()}
        self._set_vocabulary(vocabulary, added | dict.fromkeys(loaded.all_special_tokens, True))

        # Encode one letter, to see which special tokens the tokenizer puts around a text.
        letters = ["A"] if "A" in vocabulary else filter(str.isalnum, vocabulary)
        letter = min(letters, key=vocabulary.__getitem__, default="A")
        probe = loaded(letter, return_special_tokens_mask=True)
        is_added, found = probe["special_tokens_mask"], probe["input_ids"]
        self._set_edges(found[: is_added.index(0)], found[len(found) - is_added[::-1].index(0) :])

    def decode(self, ids: Tokens) -> str:
        return str(self._loaded.decode(ids.tolist()))

    def chat_template(self, with_tools: bool) -> str | None:
        if not self._loaded.chat_template:
            return None
        return str(self._loaded.get_chat_template(tools=[] if with_tools else None))


class _WithBackend(_HuggingFace, WithEngine):
    def __init__(self, name: str, loaded: Any) -> None:
        super().__init__(name, loaded)
        self._use(Engine.of(loaded.backend_tokenizer))


class _InPython(_HuggingFace):
    def encode(self, text: str) -> Tokens:
        return self._encode(text, split=False)

    def _encoder_for(self, text: str) -> Callable[[str], Tokens]:
        if not self._has_quoted(text):
            return self.encode
        if self.special.search(text):
            raise ValueError(
                "it spells a special token, which only a tokenizer.json can keep as text within a "
                "chat. To take it for that token, pass --no-split-special"
            )
        return lambda part: self._encode(self._swapped(part), split=True)

    def _encode(self, text: str, *, split: bool) -> Tokens:
        options = {"add_special_tokens": False, "split_special_tokens": split, "verbose": False}
        if None in (ids := self._loaded(text, **options)["input_ids"]):
            raise ValueError(LACKS_A_TOKEN)
        return np.array(ids, np.uint32)
