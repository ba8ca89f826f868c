"""The tokenizers that need no files."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from tokenfeed._formats.documents import Tokens
from tokenfeed._tools.tokenizers.interface import Tokenizer
from tokenfeed._tools.tokenizers.pieces import Encode


class Bytes(Tokenizer):
    """Each byte of UTF-8 is a token. The byte 255, which UTF-8 never uses, is the EOS."""

    def __init__(self) -> None:
        super().__init__("bytes", 256, {"eos": 255})
        self.tail, self.is_strict = [255], True

    def encode(self, text: str) -> Tokens:
        return np.frombuffer(text.encode(), np.uint8)

    def encode_pieces(
        self, pieces: Iterable[str], encode: Encode | None = None, *, split: bool = False
    ) -> Iterator[Tokens]:
        return map(self.encode, pieces)

    def decode(self, ids: Tokens) -> str:
        return ids.astype(np.uint8).tobytes().replace(b"\xff", b"<eos>").decode(errors="replace")


class Esm2(Tokenizer):
    _MARKS = ("<cls>", "<pad>", "<eos>", "<unk>")
    _TOKENS = (*_MARKS, *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>")

    def __init__(self) -> None:
        special_ids = {"cls": 0, "pad": 1, "eos": 2, "unk": 3, "mask": 32}
        super().__init__("esm2", len(self._TOKENS), special_ids)
        self.head, self.tail, self.has_lower_case = [0], [2], False
        self.ids = ids = {token: id for id, token in enumerate(self._TOKENS)}
        self._table = bytes(ids.get(chr(byte).upper(), 3) for byte in range(256))

    def encode(self, text: str) -> Tokens:
        residues = "".join(text.split()).rstrip("*")
        if stray := re.search(r"[^A-Za-z*.-]", residues):
            raise ValueError(f"the sequence holds {stray[0]!r}, which is not a residue")
        return np.frombuffer(residues.encode().translate(self._table), np.uint8)

    def decode(self, ids: Tokens) -> str:
        return "".join(self._TOKENS[id] for id in ids)
