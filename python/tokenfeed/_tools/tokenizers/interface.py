"""What `prepare` and `inspect` need of a tokenizer."""

import functools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ConfigError
from tokenfeed._formats import vocabulary
from tokenfeed._formats.documents import Numbers, Tokens, Weights
from tokenfeed._tools.tokenizers.pieces import Encode, encode_pieces

ROLES = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")
LACKS_A_TOKEN = "the tokenizer has no token for some of the text"
# DeepSeek's marks of the roles are not flagged as special, though they too would forge a turn.
_ROLE_MARK = re.compile(r"<\W*(user|assistant|system|im_start|im_end)\W*>", re.IGNORECASE)
_PRIVATE = 0x100000  # Where Unicode's last plane starts, which is for private use.


class Span(NamedTuple):
    """The characters start:stop of a text, and their loss weight."""

    start: int
    stop: int
    weight: float


def any_of(texts: Collection[str]) -> str:
    """A regular expression for the longest of `texts` that matches."""
    return "|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)"


def joined(parts: Sequence[npt.NDArray[Any]]) -> tuple[Tokens, Numbers]:
    ids = np.concatenate(parts or [np.empty(0)], dtype=np.uint32, casting="unsafe")
    return ids, np.fromiter(map(len, parts), np.int64, len(parts))


class Tokenizer(ABC):
    def __init__(self, name: str, vocab_size: int, special_ids: dict[str, int]) -> None:
        self.name, self.vocab_size, self.special_ids = name, vocab_size, special_ids
        self.fingerprint = name  # Identifies the vocabulary.
        self.ids: dict[str, int] = {}  # Of each token, if they are texts.
        self.template: Any = None  # Its chat template, or several by name.
        self.settings = ""  # A hash of whatever else decides the ids.
        self.engine = ""  # The library that encodes, if another version of it may give other ids.
        self.is_strict = False  # Whether `encode` is known to raise rather than leave text out.
        self.rules: str | None = None  # The content of its tokenizer.json.
        self.head: list[int] = []  # The ids that go before each document.
        self.tail: list[int] = []  # The ids that go after each document.
        self.bos_id: int | None = None  # That of --bos-token.
        self.specials: dict[str, int] = {}  # The special tokens that a text can spell.
        self.marks: set[str] = set()  # All tokens that were added to the vocabulary.
        self.variables: dict[str, Any] = {}  # For a chat template, such as "eos_token".
        self.has_lower_case = True
        # GPT-2 calls its EOS the unknown token too, though it knows every byte.
        is_own = special_ids.get("unk") not in (special_ids.get("eos"), special_ids.get("bos"))
        self.unknown_id = special_ids.get("unk") if is_own else None

    def _set_vocabulary(self, ids: dict[str, int], added: Mapping[str, bool]) -> None:
        """`added` says of each added token whether it is special."""
        self.ids, self.fingerprint = ids, vocabulary.fingerprint(sorted(ids.items()))
        self.has_lower_case = all(c in ids or f"▁{c}" in ids for c in "acgt")
        self.marks = {text for text in added if text.strip() and text in ids}
        specials = (t for t in added if t in self.marks and (added[t] or _ROLE_MARK.fullmatch(t)))
        self.specials = {text: ids[text] for text in specials}

    def _set_edges(self, head: list[int], tail: list[int]) -> None:
        """These are the ids that the tokenizer itself puts around a text."""
        eos = self.special_ids.get("eos")
        self.head, self.tail = head, tail or ([] if eos is None else [eos])

    @abstractmethod
    def encode(self, text: str) -> Tokens:
        """The text's ids, without `head` and `tail`. Raises ValueError for unencodable text."""

    @abstractmethod
    def decode(self, ids: Tokens) -> str: ...

    def encode_all(self, texts: Sequence[str]) -> tuple[Tokens, Numbers]:
        """The ids that `encode` gives for each text, in one array; and how many each text has."""
        return joined(list(map(self.encode, texts)))

    def encode_pieces(
        self, pieces: Iterable[str], encode: Encode | None = None, *, split: bool = False
    ) -> Iterator[Tokens]:
        """The ids of one long text, which may be `quoted`, from any consecutive slices of it.

        With `split`, its special tokens are quoted here. `encode` stands in for `self.encode`.
        Raises ValueError if the text can't be encoded, or has too long a part that can't be cut.
        """

        def encode_part(text: str) -> Tokens:
            if split and self.spelling_specials([text]):
                text = self.quoted(text)
            is_quoted = self._has_alias(text)
            return (self._encoder_for(text) if is_quoted else encode or self.encode)(text)

        return encode_pieces(pieces, encode_part)

    def spelling_specials(self, texts: Sequence[str]) -> list[int]:
        """The indices of the texts that spell a special token."""
        # Looking for one character is ten times as fast as the regular expression.
        suspects = {i for first in self._firsts for i, text in enumerate(texts) if first in text}
        return [i for i in sorted(suspects) if self.special.search(texts[i])]

    def ids_or_none(self, text: str) -> list[int] | None:
        try:
            return [int(id) for id in self.encode(text)]
        except ValueError:
            return None

    def chat_template(self, with_tools: bool) -> str | None:
        return None

    def mark_documents(self, bos_token: str | None, eos_token: str | None) -> None:
        """Applies --bos-token and --eos-token."""
        if eos_token is not None:
            self.tail = [*self.tail[:-1], self._id_of("--eos-token", eos_token)]
        if bos_token is not None:
            self.bos_id = self._id_of("--bos-token", bos_token)
            self.head = [self.bos_id, *self.head[1:]]
            if eos_token is None and self.tail[-1:] == [self.bos_id]:
                self.tail = self.tail[:-1]  # One delimiter between two documents is enough.

    def require_edges(self, *, is_answer: bool) -> None:
        """Raises if nothing would mark a text's edges, or the end of an answer."""
        if self.tail or (self.bos_id is not None and not is_answer):
            return
        if is_answer and self.bos_id is not None:
            raise ConfigError(
                "with --bos-token alone, no EOS would end the answers. Name the token that ends "
                f"them with --eos-token. {self._choices()}"
            )
        if is_answer:
            raise ConfigError(
                f"the tokenizer {self.name!r} has no EOS to end the answers with. Name the token "
                f"that ends them with --eos-token. {self._choices()}"
            )
        raise ConfigError(
            f"the tokenizer {self.name!r} has no EOS, so nothing would divide the documents. Name "
            "the token that ends them with --eos-token, or the one that starts them with "
            f"--bos-token. {self._choices()}"
        )

    def _id_of(self, flag: str, token: str) -> int:
        ids = [self.ids[token]] if token in self.specials else self.ids_or_none(token) or []
        if len(ids) != 1 or ids[0] == self.unknown_id:
            raise ConfigError(
                f"{flag} is {token!r}, which is not one token of {self.name!r}. {self._choices()}"
            )
        return ids[0]

    def _choices(self) -> str:
        listed = ", ".join(map(repr, list(self.specials)[:20]))
        return f"Its special tokens include {listed}." if listed else "It has no special tokens."

    def without_head(self, text: str) -> str:
        """`text` without the BOS that it may already spell, as `head` will add that."""
        return text.removeprefix(self._spelled_ends[0])

    def without_tail(self, text: str) -> str:
        tail = self._spelled_ends[1]
        return text.rpartition(tail)[0] if tail and text.rstrip().endswith(tail) else text

    def quoted(self, text: str) -> str:
        """`text` with each special token disguised, so that `encode_weighing` takes it for text."""
        return self.special.sub(lambda found: self._aliases[found[0]], text)

    def unquoted(self, text: str) -> str:
        return (
            text
            if text.isascii()
            else self._alias.sub(lambda found: self._partners[found[0]], text)
        )

    def encode_weighing(self, text: str, loss: Sequence[Span]) -> tuple[Tokens, Weights]:
        """The text's ids, and for each the weight of the span that it overlaps, or 0."""
        encode = self._encoder_for(text)
        ids = encode(text)

        def tokens_before(at: int) -> tuple[int, bool]:
            """How many of `ids` lie wholly before character `at`, and if the next straddles it."""
            before = encode(text[:at])
            count = min(len(before), len(ids))
            shared = int(np.argmin(np.append(before[:count] == ids[:count], False)))
            return shared, shared < len(before)

        weights = np.zeros(len(ids), np.float32)
        for start, stop, weight in loss:
            weights[tokens_before(start)[0] : sum(tokens_before(stop))] = weight
        return ids, weights

    def describe(self) -> dict[str, Any]:
        """For a manifest."""
        facts = dict(name=self.name, fingerprint=self.fingerprint, special_ids=self.special_ids)
        template = vocabulary.template_fingerprint(self.template)
        checksums = vocabulary.checksums_of(self.ids, self.marks) if self.ids else {}
        return facts | checksums | {"chat_template": template}

    def _encoder_for(self, text: str) -> Callable[[str], Tokens]:
        """What encodes this text, which may be quoted, and any start of it."""
        return self.encode

    def _has_quoted(self, text: str) -> bool:
        # A template that escapes its JSON would leave the disguise in the text.
        if "\\udbc0\\ud" in text and self._has_escaped_alias(text):
            raise ValueError("the chat template escapes a special token that the record spells")
        return self._has_alias(text)

    def _has_alias(self, text: str) -> bool:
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
    def special(self) -> re.Pattern[str]:
        return re.compile(any_of(self.specials))

    @functools.cached_property
    def _firsts(self) -> set[str]:
        return {text[0] for text in self.specials}

    @functools.cached_property
    def _aliases(self) -> dict[str, str]:
        """Each special token with a private-use character first, so that it keeps its length."""
        return {text: chr(_PRIVATE + i) + text[1:] for i, text in enumerate(sorted(self.specials))}

    @functools.cached_property
    def _alias(self) -> re.Pattern[str]:
        return re.compile(any_of(self._aliases.values()))

    @functools.cached_property
    def _partners(self) -> dict[str, str]:
        return self._aliases | {alias: text for text, alias in self._aliases.items()}

    @functools.cached_property
    def _spelled_ends(self) -> list[str]:
        texts = {id: text for text, id in self.specials.items()}
        # Where documents only have a start, the next one's start is what ends this one.
        tail = self.tail or ([] if self.bos_id is None else [self.bos_id])
        return ["".join(texts.get(id, "") for id in ids) for ids in (self.head, tail)]
