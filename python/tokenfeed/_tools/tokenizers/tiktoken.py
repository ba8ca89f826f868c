"""The encodings of tiktoken."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tokenfeed._formats.documents import Tokens
from tokenfeed._formats.vocabulary import fingerprint
from tokenfeed._tools.tokenizers import byte_level
from tokenfeed._tools.tokenizers.interface import Tokenizer, joined

_EOS = "<|endoftext|>"  # The one token to which tiktoken gives a role, as `eot_token`.


class Tiktoken(Tokenizer):
    def __init__(self, name: str, encoding: Any) -> None:
        # Tokens are written as in a tokenizer.json, so that the same vocabulary is recognised.
        vocabulary = {
            token.decode("latin-1").translate(byte_level.CHARACTERS): id
            for token, id in encoding._mergeable_ranks.items()
        }
        if not vocabulary.keys() >= byte_level.NEEDED:
            raise ValueError("it lacks a token for some bytes, on which tiktoken would crash")
        specials = dict(sorted(encoding._special_tokens.items(), key=lambda item: item[::-1]))
        super().__init__(
            name, encoding.n_vocab, {"eos": specials[_EOS]} if _EOS in specials else {}
        )
        self._set_vocabulary(vocabulary | specials, dict.fromkeys(specials, True))
        self._set_edges([], [])
        self._encoding, self.engine = encoding, "tiktoken"
        self.settings = fingerprint([encoding._pat_str, self.tail])

    def encode(self, text: str) -> Tokens:
        return np.asarray(self._encoding.encode_to_numpy(text, allowed_special="all"))

    def decode(self, ids: Tokens) -> str:
        try:
            return str(self._encoding.decode(ids.tolist()))
        except KeyError:  # Some vocabularies have gaps.
            return " ".join(map(str, ids.tolist()))

    def _encoder_for(self, text: str) -> Callable[[str], Tokens]:
        return self._encode_quoted if self._has_quoted(text) else self.encode

    def _encode_quoted(self, text: str) -> Tokens:
        parts = [
            self.encode(part)
            if is_special % 2
            else self._encoding.encode_to_numpy(self.unquoted(part), disallowed_special=())
            for is_special, part in enumerate(re.split(f"({self.special.pattern})", text))
        ]
        return joined(parts)[0]
