"""Rearranges documents so that a model learns to fill in their middles."""

from typing import Any

import numpy as np

from tokenfeed._base import ConfigError
from tokenfeed.compat._feeding import for_another_thread

_SENTINELS = ("<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>")


class FillInTheMiddle:
    def __init__(self, tokenizer: Any, rate: float, spm_rate: float, seed: int) -> None:
        self._rate, self._spm_rate, self._seed = rate, spm_rate, seed
        vocabulary = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else {}
        self._eod = getattr(tokenizer, "eos_token_id", None)
        if self._eod is None or not vocabulary.keys() >= set(_SENTINELS):
            raise ConfigError(
                "fim_rate needs a Hugging Face tokenizer with an EOS token and the tokens "
                f"{', '.join(_SENTINELS)}. Add them, or set fim_rate to 0."
            )
        self._prefix, self._middle, self._suffix, self._pad = map(vocabulary.get, _SENTINELS)
        self._tokenizer = for_another_thread(tokenizer)

    def __call__(self, row: "np.ndarray[Any, Any]", key: tuple[int, ...]) -> None:
        """Rewrites the row in place. The random choices depend only on the seed and `key`."""
        # NumPy promises that RandomState's numbers never change, so neither do the rows.
        random = np.random.RandomState([self._seed, *key])
        result: list[Any] = []
        start = 0
        for end in np.flatnonzero(row == self._eod).tolist():
            if end > start:
                result += [*self._rearranged(row[start:end].tolist(), random), self._eod]
            start = end + 1
        result += self._rearranged(row[start:].tolist(), random)
        row[:] = self._pad
        row[: len(result)] = result[: len(row)]

    def _rearranged(self, ids: list[int], random: np.random.RandomState) -> list[Any]:
        if random.random_sample() >= self._rate:
            return ids
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        low, high = sorted(random.randint(0, len(text) + 1, 2))
        prefix, middle, suffix = (
            self._tokenizer.encode(part, add_special_tokens=False, verbose=False)
            for part in (text[:low], text[low:high], text[high:])
        )
        if random.random_sample() < self._spm_rate:
            return [self._prefix, self._suffix, *suffix, self._middle, *prefix, *middle]
        return [self._prefix, *prefix, self._suffix, *suffix, self._middle, *middle]
