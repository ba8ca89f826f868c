"""Finds characters that a tokenizer leaves out without a word."""

import unicodedata
from collections.abc import Sequence

from tokenfeed._tools.tokenizers.interface import Tokenizer

# White space, control codes and accents: a tokenizer such as BERT's removes these on purpose.
_INVISIBLE = ("Z", "C", "M")


class Coverage:
    """Each character is tried alone, once. So most texts cost one pass over their bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._kept: set[str] = set()
        self._doubted: set[str] = set()
        self._kept_bytes = bytes(code for code in range(128) if self._keeps(chr(code)))

    @property
    def has_all_of_ascii(self) -> bool:
        return len(self._kept_bytes) == 128

    def check_all(self, texts: Sequence[str]) -> None:
        """Raises ValueError if `encode_all` would lose a character without raising that itself."""
        for text in () if self._tokenizer.is_strict else texts:
            self.check(text)

    def check(self, text: str) -> None:
        """Raises ValueError, naming a character, if the text's ids would lose any of it."""
        if not (rest := text.encode().translate(None, self._kept_bytes)):
            return
        suspects = set(rest.decode()) - self._kept
        for character in suspects - self._doubted:
            (self._kept if self._keeps(character) else self._doubted).add(character)
        if not (suspects := suspects - self._kept):
            return
        # A character that has no token of its own may still be part of one, as "r" is of "Br".
        ids = self._tokenizer.ids_or_none
        whole = ids(text)
        for character in sorted(suspects, key=text.index):
            if whole is None:
                is_lost = any(ids(word) is None for word in text.split(" ") if character in word)
                is_lost = is_lost or character == " "
            else:
                is_lost = whole == ids(text.replace(character, ""))
            if is_lost:
                near = text[max(text.index(character) - 20, 0) : text.index(character) + 20]
                raise ValueError(
                    f"the tokenizer has no token for {character!r}, in {near!r}, nor one for "
                    "unknown text. Remove that from the data, or use another tokenizer"
                )

    def _keeps(self, character: str) -> bool:
        ids = self._tokenizer.ids_or_none(character)
        is_invisible = character == "\ufffd" or unicodedata.category(character)[0] in _INVISIBLE
        return bool(ids) or (ids is not None and is_invisible)
