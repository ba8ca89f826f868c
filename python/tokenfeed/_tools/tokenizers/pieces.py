"""Encodes a long text in pieces, with the ids of the whole. See docs/internals/tokenizers.md."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tokenfeed._formats.documents import Tokens

Encode = Callable[[str], Tokens]

_CONTEXT = 256  # Characters. BERT looks furthest, as it takes a word of over 100 for unknown.
_MOST_UNCUT = 1 << 24
_TRIES = 16  # For each kind of place, in each new part of the text.
# Each kind of place, best first, and with how many lengths of the text after it it is tried. Within
# a word, the tokens may depend on where the word ends. No place follows white space, as a run of
# that can be treated as a whole.
_PLACES = ((re.compile(r"\S(?=\s)"), 1), (re.compile(r"(\S)(?!\1)"), 32), (re.compile(r"\S"), 32))


def encode_pieces(pieces: Iterable[str], encode: Encode) -> Iterator[Tokens]:
    text = ""  # The last cut's context, and all that has come since.
    context: Tokens = np.empty(0, np.uint32)  # That context's ids.
    searched = 2 * _CONTEXT
    for piece in pieces:
        text += piece
        # Waiting for an eighth more keeps the work linear where no cut is found.
        if (stop := len(text) - _CONTEXT) < searched + searched // 8:
            continue
        if found := _likely_cut(text, searched, stop, encode):
            cut, overlap = found
            ids, shared = _after(context, text[:cut], encode), len(overlap) // 2
            if np.array_equal(ids[-shared:], overlap[-shared:]):
                yield ids
                text, context = text[cut - _CONTEXT :], overlap
                searched = max(len(text) - _CONTEXT, 2 * _CONTEXT)
                continue
        searched = stop
        _refuse_uncut(text, encode)
    yield _after(context, text, encode)


def _likely_cut(text: str, start: int, stop: int, encode: Encode) -> tuple[int, Tokens] | None:
    """A place between `start` and `stop` that the text near it allows, and its context's ids."""
    for pattern, lengths in _PLACES:
        for match in itertools.islice(pattern.finditer(text, start, stop), _TRIES):
            cut = match.end()
            near = text[cut - _CONTEXT : cut + _CONTEXT]
            # The tokens of a run of one character depend on where it began, unless none merge.
            least = _CONTEXT if text[cut - 1] == text[cut] else 2
            try:
                ids = encode(near[:_CONTEXT])
                longer = (encode(near[: len(near) - less]) for less in range(lengths))
                if len(ids) >= least and all(_extends(each, ids) for each in longer):
                    return cut, ids
            except ValueError:  # Part of a word may have no token, though the word has.
                continue
    return None


def _extends(ids: Tokens, start: Tokens) -> bool:
    return len(ids) > len(start) and np.array_equal(ids[: len(start)], start)


def _after(context: Tokens, text: str, encode: Encode) -> Tokens:
    """The ids of a text, without those of the context with which it starts."""
    ids = encode(text)
    if not np.array_equal(ids[: len(context)], context):
        raise ValueError(
            f"it is too long to encode at once, and the tokens of {text[:_CONTEXT][-40:]!r} "
            "depend on text far after that. Divide the document there"
        )
    return ids[len(context) :]


def _refuse_uncut(text: str, encode: Encode) -> None:
    if len(text) > _MOST_UNCUT:
        middle = text[len(text) // 2 :][:_CONTEXT]
        encode(middle)  # Text that can't be encoded has no cuts, and this gives the better error.
        raise ValueError(
            f"it is too long to encode at once, and {len(text):,} characters in a row, such as "
            f"{middle[:20]!r}, can't be cut without changing their tokens. Shorten that part, or "
            "divide the document"
        )
