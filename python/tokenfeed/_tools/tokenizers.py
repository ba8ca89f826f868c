"""The built-in tokenizers and Hugging Face's, behind one interface."""

import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ConfigError, extras
from tokenfeed._formats.documents import Tokens

Spans: TypeAlias = Sequence[tuple[int, int]]
Flags: TypeAlias = npt.NDArray[np.bool_]


class Tokenizer(ABC):
    name: str
    vocab_size: int
    special_ids: dict[str, int]
    fingerprint: str  # Identifies the vocabulary.
    settings: str = ""  # A hash of whatever else decides the ids.
    head: list[int]  # The ids that go before each document.
    tail: list[int]  # The ids that go after each document.
    chat: Any = None  # The transformers tokenizer, if it has a chat template.

    @abstractmethod
    def encode(self, texts: list[str]) -> list[Tokens]:
        """Each text's ids, without `head` and `tail`. Raises ValueError for unencodable text."""

    @abstractmethod
    def decode(self, ids: Tokens) -> str: ...

    def encode_marking(self, text: str, spans: Spans) -> tuple[Tokens, Flags]:
        """The text's ids, and which of those tokens overlap one of the `spans` of characters."""
        [ids] = self.encode([text])
        marked = np.zeros(len(ids), bool)
        for span in spans:
            start, stop = (self._tokens_before(text, at, ids) for at in span)
            marked[start[0] : stop[0] + stop[1]] = True
        return ids, marked

    def _tokens_before(self, text: str, at: int, ids: Tokens) -> tuple[int, bool]:
        """How many of `ids` lie wholly before character `at`, and whether the next straddles it."""
        [before] = self.encode([text[:at]])
        count = min(len(before), len(ids))
        shared = int(np.argmin(np.append(before[:count] == ids[:count], False)))
        return shared, shared < len(before)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "fingerprint": self.fingerprint, "special_ids": self.special_ids}


class _Bytes(Tokenizer):
    """Each byte of UTF-8 is a token. The byte 255, which UTF-8 never uses, is the EOS."""

    def __init__(self) -> None:
        self.name = self.fingerprint = "bytes"
        self.vocab_size, self.special_ids, self.head, self.tail = 256, {"eos": 255}, [], [255]

    def encode(self, texts: list[str]) -> list[Tokens]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Tokens) -> str:
        return ids.astype(np.uint8).tobytes().replace(b"\xff", b"<eos>").decode(errors="replace")


class _Esm2(Tokenizer):
    _MARKS = ("<cls>", "<pad>", "<eos>", "<unk>")
    _TOKENS = (*_MARKS, *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>")

    def __init__(self) -> None:
        self.name = self.fingerprint = "esm2"
        self.vocab_size, self.head, self.tail = len(self._TOKENS), [0], [2]
        self.special_ids = {"cls": 0, "pad": 1, "eos": 2, "unk": 3, "mask": 32}
        ids = {token: id for id, token in enumerate(self._TOKENS)}
        self._table = bytes(ids.get(chr(byte).upper(), 3) for byte in range(256))

    def encode(self, texts: list[str]) -> list[Tokens]:
        encoded: list[Tokens] = []
        for text in texts:
            residues = "".join(text.split()).rstrip("*")
            if stray := re.search(r"[^A-Za-z*.-]", residues):
                raise ValueError(f"the sequence holds {stray[0]!r}, which is not a residue")
            encoded.append(np.frombuffer(residues.encode().translate(self._table), np.uint8))
        return encoded

    def decode(self, ids: Tokens) -> str:
        return "".join(self._TOKENS[id] for id in ids)


class _HuggingFace(Tokenizer):
    def __init__(self, name: str, loaded: Any) -> None:
        self.name = name
        self._loaded = loaded
        vocabulary = loaded.get_vocab()
        self.vocab_size = max(len(loaded), max(vocabulary.values()) + 1)
        self.fingerprint = _hash(sorted(vocabulary.items()))
        roles = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")
        ids = {role: getattr(loaded, f"{role}_token_id", None) for role in roles}
        self.special_ids = {role: id for role, id in ids.items() if id is not None}
        self.chat = loaded if loaded.chat_template else None

        # Encode one letter, to see which special tokens the tokenizer puts around a text.
        probe = loaded("A", return_special_tokens_mask=True)
        added = probe["special_tokens_mask"]
        self.head = probe["input_ids"][: added.index(0)]
        self.tail = probe["input_ids"][len(added) - added[::-1].index(0) :]
        if not self.tail and "eos" in self.special_ids:
            self.tail = [self.special_ids["eos"]]

        self._backend = getattr(loaded, "backend_tokenizer", None)
        rules = None
        if self._backend is not None:
            # Truncation and padding are already off, as encoding `probe` turned them off.
            # Post-processing goes too: some kinds trim the space from a token's offsets.
            self._backend.post_processor = None
            rules = self._backend.to_str()
        self.settings = _hash([rules, loaded.chat_template, self.head, self.tail])

    def encode(self, texts: list[str]) -> list[Tokens]:
        if self._backend is None:
            found = self._loaded(texts, add_special_tokens=False, verbose=False)["input_ids"]
        else:
            found = (
                e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)
            )
        return [np.fromiter(ids, np.uint32, len(ids)) for ids in found]

    def encode_marking(self, text: str, spans: Spans) -> tuple[Tokens, Flags]:
        if self._backend is None:
            return super().encode_marking(text, spans)
        encoding = self._backend.encode(text, add_special_tokens=False)
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        marked = np.zeros(len(starts), bool)
        for start, stop in spans:
            marked |= (stops > start) & (starts < stop) & (start < stop)
        return np.array(encoding.ids, np.uint32), marked

    def decode(self, ids: Tokens) -> str:
        return str(self._loaded.decode(ids.tolist()))


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def load(name: str) -> Tokenizer:
    if name in ("bytes", "esm2"):
        return _Bytes() if name == "bytes" else _Esm2()
    transformers = extras.require("transformers", f"the tokenizer {name!r}")
    if os.path.exists(path := os.path.expanduser(name)):
        name = os.path.abspath(path)
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(loaded) <= len(set(loaded.all_special_ids)):
            raise ValueError("it has no vocabulary files")
        return _HuggingFace(name, loaded)
    except Exception as error:  # The libraries raise many kinds, even plain Exception.
        cause = " ".join(str(error).split())[:400]
        raise ConfigError(
            f"the tokenizer {name!r} can't be loaded ({cause}). Name a Hugging Face model, a "
            "folder from save_pretrained, bytes or esm2."
        ) from None
