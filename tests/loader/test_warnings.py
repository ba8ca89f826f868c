"""The warnings that remain. Whatever else can go wrong gets the right result, or an error."""

import ast
from collections import Counter

import pytest

from support import shards
from support.helpers import rows, rows_of, take, written
from tokenfeed import Corpus, Loader, _core

# A warning may be only of a loss that the user asked for by name, of slowness, or of a guess that
# can't be checked. Here is each function that gives one, with its kind and its subject.
LOSS, SLOWNESS, GUESS = "loss", "slowness", "guess"
WARNINGS = {
    "_run/hazards.py warn": [
        (LOSS, "overflow='truncate' or 'drop' has met a long document"),
        (LOSS, "overflow has cut a row before any loss; or (a guess) an id is negative"),
    ],
    "_run/hazards.py warn_of_downloads": [(SLOWNESS, "every rank downloads everything")],
    "_run/loops.py _count_peeks": [(GUESS, "next(iter(loader)) was meant as next(loader)")],
    "_corpus/corpus.py __init__": [(GUESS, "a file is not whole; or (slowness) has no index")],
    "_corpus/corpus.py _on_fault": [
        (GUESS, "in tools and drop-ins, which have no way to settle it")
    ],
    "_corpus/delimiters.py __call__": [(GUESS, "the delimiter is the wrong id")],
    "_position/position.py from_length": [(LOSS, "another seq_len passes over tokens")],
    "_storage/remote.py _pinned": [(GUESS, "a file with a weak ETag stays the same")],
    "_torch/delivery.py pins": [(SLOWNESS, "there is no CUDA to pin memory")],
}
NOT_THE_LOADER = ("_base", "_cli", "_tools", "_write", "compat")
ROWS = dict(seq_len=2, batch_size=1, fields="input_ids")


def test_a_new_warning_is_a_decision():
    package, found = shards.ROOT / "python" / "tokenfeed", Counter()
    for path in (path.relative_to(package) for path in package.rglob("*.py")):
        tree = ast.parse("" if path.parts[0] in NOT_THE_LOADER else (package / path).read_text())
        for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
            calls = (ast.unparse(n.func) for n in ast.walk(function) if isinstance(n, ast.Call))
            found[f"{path} {function.name}"] += sum(c in ("warn", "warnings.warn") for c in calls)
    assert dict(+found) == {place: len(warnings) for place, warnings in WARNINGS.items()}
    assert _core.HAZARDS == ["negative id", "cut before loss"]


@pytest.mark.filterwarnings("ignore:.*and is (truncated|dropped)")
@pytest.mark.parametrize("overflow", ["split", "truncate"])
def test_a_prompt_that_is_longer_than_a_row(tmp_path, overflow):
    long, short = ([5, 6, 7, 8, 2], [0, 0, 0, 0, 1]), ([5, 6, 2], [0, 1, 1])
    corpus = written(tmp_path / "a", short, long, long)
    options = dict(seq_len=3, packing="single", field="labels")
    with pytest.warns(UserWarning, match="before any of its tokens has loss.*'drop'") as caught:
        found = rows(corpus, overflow=overflow, **options)
    assert sum("NaN" in str(warning.message) for warning in caught) == 1
    assert found[:2] == [[-100, 6, 2], [-100] * 3]
    assert rows(corpus, overflow="drop", **options) == found[:1]
    assert rows(written(tmp_path / "b", ([5, 6, 7, 2], [0, 1, 1, 1])), overflow=overflow, **options)


def test_a_delimiter_that_is_too_rare(corpus_of):
    tokens = [*[5] * 999, 2] * 600
    tokens[400_000] = 7
    wrong = corpus_of(tokens, eos_id=7)
    Loader(wrong, **ROWS)
    with pytest.warns(UserWarning, match="eos_id=7 occurs only 1 time.* first 600,000") as caught:
        Loader(wrong.split(1, 1)[0], packing="greedy", **ROWS)
    assert len(caught) == 1
    assert corpus_of(tokens).num_documents == 600


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_a_negative_id(tmp_path, dtype):
    corpus = Corpus(shards.raw(tmp_path / "a.bin", [5, 6, -100, 7, -100, 8], dtype), dtype=dtype)
    loader = Loader(corpus, **ROWS)
    next(loader)
    with pytest.warns(UserWarning, match="a negative id") as caught:
        assert rows_of(take(loader, 2)) == [[-100, 7], [-100, 8]]
    assert len(caught) == 1


def test_pairs_that_differ_only_in_what_is_truncated(tmp_path):
    late, early = ([5, 6, 7, 8, 2], [5, 6, 7, 9, 2], 1), ([5, 6, 7, 8, 2], [5, 9, 7, 8, 2], 1)
    corpus = written(tmp_path, late, early, late, ([5, 6, 2], [5, 6, 2], 1))
    with pytest.warns(UserWarning, match=r"leaves 2 pair\(s\) with two sides that are the same"):
        assert (
            len(
                list(Loader(corpus, seq_len=3, batch_size=1, packing="single", overflow="truncate"))
            )
            == 4
        )


@pytest.mark.parametrize(("seq_len", "are_alike"), [(6, True), (7, False)])
def test_packed_sides_are_alike_only_if_they_keep_equal_lengths(tmp_path, seq_len, are_alike):
    corpus = written(tmp_path, ([5, 6, 7, 8, 2], [5, 6, 7, 9, 2], 1))
    with pytest.warns(UserWarning, match="truncated") as caught:
        next(Loader(corpus, seq_len=seq_len, batch_size=1, packing="greedy", overflow="truncate"))
    assert ("that are the same" in str(caught[0].message)) == are_alike
