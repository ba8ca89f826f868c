"""A text that is encoded in pieces gets the ids of the whole."""

import random

import numpy as np
import pytest

from support.tokenizer_files import END, HAN, PROSE, RULES, encoding, library_ids, saved
from tokenfeed._tools.tokenizers import load, pieces


@pytest.fixture
def loaded(tmp_path):
    others = {"tiktoken": encoding(), "bytes": "bytes", "esm2": "esm2"}
    return lambda kind: load(others.get(kind) or saved(tmp_path, kind))


def sliced(text, size):
    return (text[i : i + size] for i in range(0, len(text), size))


def awkward(rng, specials):
    def part(n):
        start = rng.randrange(len(PROSE))
        alphabets = [HAN, "ACGT", "0123456789", " \n\t", ["e\u0301", "ﬁ", "Σ", " ", "\u200b"]]
        alphabets.append([*specials, " ", "a", "<", "\uff1c/s\uff1e"])
        return rng.choice(
            [
                PROSE[start : start + n],
                rng.choice("a-0 \n\u0301中😀") * n,
                "".join(rng.choices("ab 0,'s\n", k=rng.randint(1, 5))) * (n // 2),
                *("".join(rng.choices(alphabet, k=n)) for alphabet in alphabets),
            ]
        )

    return "".join(part(int(2 ** rng.uniform(0, 11))) for _ in range(12))


@pytest.mark.parametrize("kind", [*RULES, "tiktoken", "bytes"])
def test_awkward_texts(loaded, kind):
    tokenizer, cuts = loaded(kind), 0
    for seed in range(24):
        rng = random.Random(seed)
        text = awkward(rng, tokenizer.specials)
        quoted = tokenizer.quoted(text)
        given, whole, split = [(text, text, False), (quoted, quoted, False), (text, quoted, True)][
            seed % 3
        ]
        parts = list(tokenizer.encode_pieces(sliced(given, rng.choice([7, 100, 900])), split=split))
        assert np.concatenate(parts).tolist() == tokenizer.encode_weighing(whole, [])[0].tolist()
        cuts += len(parts) - 1
    assert cuts > 100


@pytest.mark.parametrize("kind", RULES)
@pytest.mark.parametrize(
    "alphabet", [PROSE.split(" "), HAN, ["ACGT", "GA", "T", "C", "-"], ["to be "]]
)
def test_usual_texts_are_never_held_whole(loaded, kind, alphabet):
    text = (" " if len(alphabet) > 99 else "").join(random.Random(0).choices(alphabet, k=6000))
    tokenizer, sizes = loaded(kind), []

    def encode(part):
        sizes.append(len(part))
        return tokenizer.encode(part)

    ids = np.concatenate(list(tokenizer.encode_pieces(sliced(text, 500), encode)))
    assert [ids.tolist()] == library_ids(kind, [text], add_special_tokens=False)
    assert max(sizes) < 3000


def test_a_special_token_across_two_slices(loaded):
    tokenizer, tiny = loaded("tiktoken"), encoding()
    text = f"{PROSE[:99]}{END}" * 40
    for split, expected in enumerate(
        [tiny.encode(text, allowed_special="all"), tiny.encode_ordinary(text)]
    ):
        parts = list(tokenizer.encode_pieces(sliced(text, 5), split=split))
        assert (np.concatenate(parts).tolist(), len(parts) > 5) == (expected, True)


def test_only_the_last_stops_of_a_protein_are_dropped(loaded):
    text = "".join(random.Random(0).choices(["MK" * 90, "A" * 700, "*", "*" * 300, "\n"], k=60))
    parts = list(loaded("esm2").encode_pieces(sliced(text + "L**", 100)))
    expected = [{"M": 20, "K": 15, "A": 5, "*": 3}[c] for c in text if c != "\n"]
    assert (np.concatenate(parts).tolist(), len(parts) > 5) == ([*expected, 4], True)


def test_no_text_has_no_ids(loaded):
    assert np.concatenate(list(loaded("llama").encode_pieces([]))).size == 0


@pytest.mark.parametrize(
    ("kind", "character", "cause"),
    [
        ("gpt2", " ", "characters in a row, such as '    "),
        ("t5", "a", "can't be cut without changing their tokens"),
        ("esm2", "!", "'!', which is not a residue"),
    ],
)
def test_a_text_without_a_cut_is_refused(loaded, monkeypatch, kind, character, cause):
    monkeypatch.setattr(pieces, "_MOST_UNCUT", 10_000)
    with pytest.raises(ValueError, match=cause):
        list(loaded(kind).encode_pieces(sliced(character * 20_000, 1000)))


def test_a_cut_that_later_text_proves_wrong_is_an_error():
    def encode(text):
        return np.frombuffer((text.upper() if "!" in text else text).encode(), np.uint8)

    with pytest.raises(ValueError, match="depend on text far after"):
        list(pieces.encode_pieces(["a b " * 500, "!"], encode))
