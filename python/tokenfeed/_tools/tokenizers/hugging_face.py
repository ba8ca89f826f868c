"""The tokenizers of transformers."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenfeed._formats.documents import Tokens, Weights
from tokenfeed._formats.vocabulary import fingerprint
from tokenfeed._tools.tokenizers.interface import Span, Tokenizer, any_of

# DeepSeek's marks of the roles are not flagged as special, though they too would forge a turn.
_ROLE_MARK = re.compile(r"<\W*(user|assistant|system|im_start|im_end)\W*>", re.IGNORECASE)
_NO_SUCH_TOKEN = "\U000f0000 no such token"
_LACKS_A_TOKEN = "the tokenizer has no token for some of the text"


class HuggingFace(Tokenizer):
    def __init__(self, name: str, loaded: Any) -> None:
        vocabulary = loaded.get_vocab()
        roles = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")
        ids = {role: getattr(loaded, f"{role}_token_id", None) for role in roles}
        special_ids = {role: id for role, id in ids.items() if id is not None}
        super().__init__(name, max(len(loaded), max(vocabulary.values()) + 1), special_ids)
        self._loaded = loaded
        self.fingerprint = fingerprint(sorted(vocabulary.items()))
        self.ids, self.template = vocabulary, loaded.chat_template
        self.has_lower_case = all({c, f"▁{c}"} & vocabulary.keys() for c in "acgt")
        self.variables = loaded.special_tokens_map

        added = {token.content: token.special for token in loaded.added_tokens_decoder.values()}
        added |= dict.fromkeys(loaded.all_special_tokens, True)
        self.marks = {text for text in added if text.strip() and text in vocabulary}
        specials = (t for t in added if t in self.marks and (added[t] or _ROLE_MARK.fullmatch(t)))
        self.specials = {t: vocabulary[t] for t in specials}

        # Encode one letter, to see which special tokens the tokenizer puts around a text.
        letters = ["A"] if "A" in vocabulary else filter(str.isalnum, vocabulary)
        letter = min(letters, key=vocabulary.__getitem__, default="A")
        probe = loaded(letter, return_special_tokens_mask=True)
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
            self._backend.encode_special_tokens = False
            self.rules = self._backend.to_str()
            if getattr(self._backend.model, "unk_token", "") is None:
                # BPE would drop what it doesn't know. Given a token that it lacks, it raises.
                self._backend.model.unk_token, self.unknown_id = _NO_SUCH_TOKEN, None
        self.settings = fingerprint([self.rules, loaded.chat_template, self.head, self.tail])

    def encode(self, text: str) -> Tokens:
        if self._backend is None:
            return self._encode_in_python(text, split=False)
        with _unknown_text_as_value_error():
            [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=False)
        ids = np.fromiter(encoding.ids, np.uint32, len(encoding))
        return self.encode_weighing(text, [])[0] if self._has_look_alike(text, ids) else ids

    def decode(self, ids: Tokens) -> str:
        return str(self._loaded.decode(ids.tolist()))

    def chat_template(self, with_tools: bool) -> str | None:
        if not self._loaded.chat_template:
            return None
        return str(self._loaded.get_chat_template(tools=[] if with_tools else None))

    def encode_weighing(self, text: str, loss: Sequence[Span]) -> tuple[Tokens, Weights]:
        if self._backend is None:
            return super().encode_weighing(text, loss)
        is_usual = not self._has_quoted(text)
        with _unknown_text_as_value_error():
            encoding = self._backend.encode(text, add_special_tokens=False) if is_usual else None
            if encoding is None or self._has_look_alike(text, np.array(encoding.ids, np.uint32)):
                swapped = self._swapped(text)
                encoding = self._backend_of_aliases.encode(swapped, add_special_tokens=False)
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        weights = np.zeros(len(starts), np.float32)
        for start, stop, weight in loss:
            weights[(stops > start) & (starts < stop) & (start < stop)] = weight
        return np.array(encoding.ids, np.uint32), weights

    def _has_look_alike(self, text: str, ids: Tokens) -> bool:
        """Whether normalising has made a special token of other text, as of a full-width </s>."""
        count = int(np.count_nonzero(self._is_special.take(ids)))
        return count > 0 and count > len(self.special.findall(text))

    @functools.cached_property
    def _is_special(self) -> npt.NDArray[np.bool_]:
        return np.isin(
            np.arange(self.vocab_size), list(set(self.specials.values()) - {self.unknown_id})
        )

    def _has_quoted(self, text: str) -> bool:
        # A template that escapes its JSON would leave the disguise in the text.
        if "\\udbc0\\ud" in text and self._has_escaped_alias(text):
            raise ValueError("the chat template escapes a special token that the record spells")
        return not text.isascii() and self._alias.search(text) is not None

    def _has_escaped_alias(self, text: str) -> bool:
        return any(json.dumps(alias)[1:-1] in text for alias in self._aliases.values())

    def _swapped(self, text: str) -> str:
        """Quoted tokens get their true spelling back, and the others get their aliases."""
        return self._either.sub(lambda found: self._partners[found[0]], text)

    @functools.cached_property
    def _either(self) -> re.Pattern[str]:
        return re.compile(any_of(self._partners))

    @functools.cached_property
    def _backend_of_aliases(self) -> Any:
        """A copy in which each special token has its alias for a name, and the same id.

        Nothing in it gives such an id for the token's true spelling. The library's own switch is
        not enough for that, as a Unigram model finds "</s>" among its pieces anyway.
        """
        rules, aliases = json.loads(self._backend.to_str()), self._aliases
        model = rules["model"]
        for token in rules["added_tokens"]:
            token["content"] = aliases.get(token["content"], token["content"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {aliases.get(text, text): id for text, id in model["vocab"].items()}
        else:
            model["vocab"] = [[aliases.get(text, text), score] for text, score in model["vocab"]]
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        if "merges" in model:
            pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
            model["merges"] = [p for p in pairs if aliases.keys().isdisjoint((*p, "".join(p)))]
        return type(self._backend).from_str(json.dumps(rules))

    def _encoder_for(self, text: str) -> Callable[[str], Tokens]:
        if not self._has_quoted(text):
            return self.encode
        if self.special.search(text):
            raise ValueError(
                "it spells a special token, which only a tokenizer.json can keep as text within a "
                "chat. To take it for that token, pass --no-split-special"
            )
        return lambda part: self._encode_in_python(self._swapped(part), split=True)

    def _encode_in_python(self, text: str, *, split: bool) -> Tokens:
        options = {"add_special_tokens": False, "split_special_tokens": split, "verbose": False}
        if None in (ids := self._loaded(text, **options)["input_ids"]):
            raise ValueError(_LACKS_A_TOKEN)
        return np.array(ids, np.uint32)


@contextlib.contextmanager
def _unknown_text_as_value_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library raises plain Exception.
        if "unk" not in str(error).lower():
            raise
        raise ValueError(_LACKS_A_TOKEN) from None
