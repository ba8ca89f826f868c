"""The library `tokenizers`. Only this file knows how its versions 0.2x and 1.x differ."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenfeed._base import extras
from tokenfeed._formats.documents import Numbers, Tokens
from tokenfeed._tools.tokenizers import byte_level
from tokenfeed._tools.tokenizers.interface import LACKS_A_TOKEN, joined

_NO_SUCH_TOKEN = "\U000f0000 no such token"
# The normalizers and pre-tokenizers that remove nothing, unless their settings say so.
_KEEPING = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Prepend", "Replace"}
_KEEPING |= {"ByteLevel", "Digits", "Metaspace", "Punctuation", "Split"}


def library() -> Any:
    return extras.require("tokenizers", "a tokenizer.json", "text")


def is_version_1() -> bool:
    return not library().__version__.startswith("0.")


class Engine(ABC):
    """Gives the ids of texts and nothing else: it never truncates, pads or adds tokens."""

    name: str
    has_offsets = False

    def __init__(self, native: Any) -> None:
        # Some post-processors would trim the space from a token's offsets.
        native.post_processor = None
        self.rules: str = native.to_str()
        rules = json.loads(self.rules)
        model = rules["model"]
        steps = [*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"])]
        is_byte_level = model.get("byte_level") or any(s["type"] == "ByteLevel" for s in steps)
        has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        self._knows_all = bool(
            is_byte_level
            and model["type"] == "BPE"
            and not has_affixes
            and model["vocab"].keys() >= byte_level.NEEDED
        )
        self.is_strict = all(map(_keeps_all, steps))
        # Left to itself, such a model drops what it doesn't know.
        self.lacks_unknown = model["type"] == "BPE" and model.get("unk_token") is None
        self.unknown: str | None = None if self._knows_all else model.get("unk_token")
        if model.get("unk_id") is not None:
            self.unknown = model["vocab"][model["unk_id"]][0]
        # Whether each added token is special.
        self.added = {t["content"]: t["special"] or t.get("control") for t in rules["added_tokens"]}
        self.roles: dict[str, str] = rules.get("role_to_token") or {}
        self._native = self._built(native)

    @staticmethod
    def of(native: Any) -> "Engine":
        """`native` is a tokenizers.Tokenizer, which the engine keeps and changes."""
        return _Version1(native) if is_version_1() else _Version0(native)

    @staticmethod
    def parsed(rules: str) -> "Engine":
        return Engine.of(library().Tokenizer.from_str(rules))

    @abstractmethod
    def _built(self, native: Any) -> Any:
        """The library's object, ready to encode without dropping unknown text."""

    @abstractmethod
    def encode_all(self, texts: Sequence[str]) -> tuple[Tokens, Numbers]: ...

    def encode_with_offsets(self, text: str) -> tuple[Tokens, npt.NDArray[np.int64]]:
        """The ids, and each one's start and stop in the text. Only if it `has_offsets`."""
        with _unknown_text_as_value_error():
            encoding = self._native.encode(text, add_special_tokens=False)
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
        return np.array(encoding.ids, np.uint32), offsets

    def vocabulary(self) -> dict[str, int]:
        # Version 1 respells some tokens in its own `get_vocab`.
        known = json.loads(self.rules)["model"]["vocab"]
        ids = known if isinstance(known, dict) else {t: id for id, (t, _) in enumerate(known)}
        return ids | {text: self._native.token_to_id(text) for text in self.added}

    def decode(self, ids: Tokens) -> str:
        return str(self._native.decode(ids.tolist(), skip_special_tokens=False))

    def renamed(self, names: Mapping[str, str]) -> "Engine":
        """A copy in which these tokens have other names, and the same ids.

        Nothing in it gives such an id for the token's old name. The library's own switch is
        not enough for that, as a Unigram model finds "</s>" among its pieces anyway.
        """
        rules = json.loads(self.rules)
        rules.pop("role_to_token", None)
        model = rules["model"]
        for token in rules["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(text, text): id for text, id in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
            model["merges"] = [p for p in pairs if names.keys().isdisjoint((*p, "".join(p)))]
        return Engine.parsed(json.dumps(rules))


class _Version0(Engine):
    """Its threads are turned off by TOKENIZERS_PARALLELISM, which `prepare` sets."""

    name = "tokenizers 0.x"
    has_offsets = True

    def _built(self, native: Any) -> Any:
        native.no_truncation()
        native.no_padding()
        native.encode_special_tokens = False
        if self.lacks_unknown:  # Given a token that it lacks, the model raises.
            native.model.unk_token = _NO_SUCH_TOKEN
        return native

    def encode_all(self, texts: Sequence[str]) -> tuple[Tokens, Numbers]:
        with _unknown_text_as_value_error():
            encodings = self._native.encode_batch_fast(texts, add_special_tokens=False)
        return joined([np.fromiter(each.ids, np.uint32, len(each)) for each in encodings])


class _Version1(Engine):
    name = "tokenizers 1.x"

    def _built(self, native: Any) -> Any:
        native.truncation = native.padding = None
        self._library = library()
        self._encoder = compiled = native.compile()
        self._true_ids: npt.NDArray[np.int64] | None = None
        if self.lacks_unknown and not self._knows_all:
            # The encoder gets a token for unknown text, which stands for -1. That may move the ids
            # of the added tokens.
            rules, trap = json.loads(native.to_str()), max(compiled.get_vocab().values()) + 2
            rules["model"]["vocab"][_NO_SUCH_TOKEN] = trap
            rules["model"]["unk_token"] = _NO_SUCH_TOKEN
            self._encoder = self._library.Tokenizer.from_str(json.dumps(rules)).compile()
            self._true_ids = np.append(np.arange(trap), -1)
            for text in self.added:
                self._true_ids[self._encoder.token_to_id(text)] = compiled.token_to_id(text)
            self._first_moved = int(np.argmax(self._true_ids != np.arange(trap + 1)))
        return compiled

    def encode_all(self, texts: Sequence[str]) -> tuple[Tokens, Numbers]:
        # There is a worker process for each core. The limit is the whole program's, so put it back.
        threads = self._library.get_max_threads()
        self._library.set_max_threads(1)
        try:
            with _unknown_text_as_value_error():
                encodings = self._encoder.encode_batch(texts, add_special_tokens=False)
        finally:
            self._library.set_max_threads(threads)
        ids, lengths = joined([np.from_dlpack(each.ids_dlpack) for each in encodings])
        if self._true_ids is not None and ids.max(initial=0) >= self._first_moved:
            if (true_ids := self._true_ids[ids]).min() < 0:
                raise ValueError(LACKS_A_TOKEN)
            ids = true_ids.astype(np.uint32)
        return ids, lengths


def edges_of(native: Any) -> tuple[list[int], list[int]]:
    """The ids that a tokenizers.Tokenizer puts before and after each text."""
    head: list[int] = []
    tail: list[int] = []
    for step in _steps(native.post_processor and json.loads(native.post_processor.__getstate__())):
        parts: list[list[int] | None] = [None]  # None stands for the text.
        if "cls" in step:
            parts = [[step["cls"][1]], None, [step["sep"][1]]]
        elif step["type"] == "TemplateProcessing":
            parts = [
                step["special_tokens"][part["SpecialToken"]["id"]]["ids"]
                if "SpecialToken" in part
                else part.get("ids")
                for part in step["single"]
            ]
        text = parts.index(None)
        head = [id for part in parts[:text] for id in part or ()] + head
        tail += [id for part in parts[text:] for id in part or ()]
    return head, tail


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor as a flat list."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    [inner] = (value for value in part.values() if isinstance(value, list))
    return [step for each in inner for step in _steps(each)]


def _keeps_all(step: dict[str, Any]) -> bool:
    removes = step.get("behavior") == "Removed" or step.get("content") == ""
    return step["type"] in _KEEPING and not removes


@contextlib.contextmanager
def _unknown_text_as_value_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Version 0.2x raises plain Exception.
        if "unk" not in str(error).lower():
            raise
        raise ValueError(LACKS_A_TOKEN) from None
