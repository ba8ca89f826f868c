"""`--fast`: encodes plain text with fastokens, and checks a sample against the reference."""

import zlib
from collections.abc import Sequence

import numpy as np

from tokenfeed._base import TokenfeedError, extras, warn
from tokenfeed._formats.documents import Numbers, Tokens
from tokenfeed._tools.tokenizers import Coverage, Tokenizer

# One character in so many is checked, and at least these. The reference is 10 to 20 times slower,
# so that adds about a quarter to the time of encoding.
_CHECKED_ONE_IN, _CHECKED_CHARACTERS = 64, 1 << 12


class Fast:
    """Raises ValueError if the engine does not support the tokenizer."""

    def __init__(self, tokenizer: Tokenizer, rules: str) -> None:
        fastokens = extras.require("fastokens", "--fast", "fast")
        self._engine = fastokens.Tokenizer.from_json_str(rules)
        self._reference, self._coverage = tokenizer, Coverage(tokenizer)

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Fast | None":
        """None, after a warning, if the reference has to be used."""
        try:
            if (rules := tokenizer.rules) is None:
                raise ValueError("it has no tokenizer.json")
            return Fast(tokenizer, rules)
        except ValueError as error:
            warn(
                f"--fast does not support the tokenizer {tokenizer.name!r} ({str(error)[:200]}), "
                "so its usual engine is used."
            )
            return None

    def encode(self, text: str) -> Tokens:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> tuple[Tokens, Numbers]:
        # `Coverage.check_all` relies on a strict tokenizer to raise, but fastokens drops the text.
        for text in texts if self._reference.is_strict else ():
            self._coverage.check(text)
        ids, edges = self._engine.encode_batch_flat(texts)
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(edges, "<i8"))

    def check(self, texts: Sequence[str]) -> None:
        """Raises if the two engines differ on a sample of `texts`."""
        if not texts:
            return
        # Odd characters are where engines differ, so texts that have any come first.
        first = zlib.crc32(texts[-1][:99].encode()) % len(texts)
        room = max(sum(map(len, texts)) // _CHECKED_ONE_IN, _CHECKED_CHARACTERS)
        for text in sorted([*texts[first:], *texts[:first]], key=str.isascii):
            text = text[:room]
            if not np.array_equal(self.encode(text), self._reference.encode(text)):
                raise TokenfeedError(
                    f"--fast and the tokenizer's usual engine give different tokens for a text "
                    f"that starts {text[:60]!r}. Empty the output folder, and leave out --fast."
                )
            if (room := room - len(text)) <= 0:
                return
