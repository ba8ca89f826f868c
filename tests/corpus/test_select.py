"""`select` and `lengths`. A selection's oracle is a dataset written from the same documents.

The properties in tests/contract cover selections too; see `Storage.hiding`.
"""

import itertools
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import shards
from support.cases import ALL_FIELDS, block_cases, cases, fewer_cases, storages
from support.helpers import documents, for_a_child, plain, rows, take, written
from tokenfeed import Blend, ConfigError, Corpus, Loader, StateError, convert

pytestmark = pytest.mark.filterwarnings("ignore:.*(is (dropped|truncated|cropped)|before any of)")
A, B, C, D = [11, 12, 2], [21, 2], [31, 32, 33, 2], [41, 2]
SINGLE = dict(seq_len=4, packing="single")


@pytest.fixture
def four(tmp_path):
    return written(tmp_path / "four", A, B, C, D, shard_tokens=6)


def numbers_below(count):
    """Runs, repeats and jumps."""
    runs = st.tuples(st.integers(0, count - 1), st.integers(1, 5))
    return (
        st.lists(runs, min_size=1, max_size=6)
        .map(
            lambda runs: [i for first, size in runs for i in range(first, min(first + size, count))]
        )
        .filter(lambda numbers: len(numbers) < 8 or max(numbers) > 1)
    )


@fewer_cases
@given(cases(masking=True) | block_cases(masking=True), storages(), st.data())
def test_selections_of_selections_give_the_batches_of_a_written_dataset(case, storage, data):
    wanted = list(filter(None, case.sources["data"][0]))
    gone = [False] * len(wanted)
    if case.order["overflow"] == "truncate" and data.draw(st.booleans()):
        case.order["overflow"] = "crop"
    case.order["overflow"] = case.order["overflow"].replace("drop", "truncate")
    with storage.open(case) as corpus, tempfile.TemporaryDirectory() as folder:
        for _ in range(data.draw(st.integers(1, 3))):
            numbers = data.draw(numbers_below(len(wanted)))
            corpus = corpus.select(numbers)
            wanted, gone = [wanted[i] for i in numbers], [gone[i] for i in numbers]
            for i in data.draw(st.sets(st.integers(0, len(wanted) - 1), max_size=1)):
                corpus, gone[i] = corpus.without([i]), True
        corpus = pickle.loads(pickle.dumps(corpus))
        assert documents(corpus) == wanted
        assert corpus.lengths().tolist() == list(map(len, wanted))
        assert sum(shard.num_tokens for shard in corpus.shards) == sum(map(len, wanted))
        ids = {} if storage.format == "megatron" else {case.delimiter: 2}
        copy = written(folder, *wanted, **ids).without(np.flatnonzero(gone))
        fields = ["input_ids", "labels", "document_numbers"] if case.masked else ALL_FIELDS
        ours, theirs = (case.loader(each, batch_size=3, fields=fields) for each in (corpus, copy))
        assert list(map(plain, ours)) == list(map(plain, theirs))
        assert ours.audit() == theirs.audit()


@pytest.mark.parametrize("packing", ["single", "best_fit", "concat", "dense"])
def test_weights_pairs_and_blends(tmp_path, packing, io):
    chats = [([i, i + 1, i + 2][: 2 + i % 2], [0, 0.5, i][: 2 + i % 2]) for i in range(10, 40)]
    pairs = [([i, 1, 2], [i, 3], 1, (-i, -1.0)) for i in range(10, 40)]
    numbers = [3, 4, 5, 29, 0, 4, 17, 18, 9]
    for kind, items in enumerate([chats, pairs][: 1 + (packing in ("single", "best_fit"))]):
        written(tmp_path / f"all{kind}", *items, shard_tokens=20)
        whole = Corpus(tmp_path / f"all{kind}", io=io)
        copy = written(tmp_path / f"copy{kind}", *(items[i] for i in numbers))
        converted = convert(whole.select(numbers), tmp_path / f"converted{kind}", quiet=True)
        options = dict(seq_len=6, batch_size=2, packing=packing, shuffle=True, overflow="split")
        first, *others = (
            take(Loader(Blend({"a": (each, 2), "b": (whole, 1)}), fields=ALL_FIELDS, **options), 20)
            for each in (copy, whole.select(numbers), converted)
        )
        for batches in others:
            assert list(map(plain, batches)) == list(map(plain, first))


def test_masks_and_numbers_of_any_kind(four):
    mask = [True, False, True, True]
    masks = mask, np.array(mask), np.array(mask, object), torch.tensor(mask), pd.Series(mask)
    for which in *masks, pd.Series([0, 2, 3], [2, 1, 0]), [0, 2, 3], np.array([0, 2, 3], "uint8"):
        assert documents(four.select(which)) == [A, C, D]
    assert documents(four.select(range(3, 0, -1))) == [D, C, B]
    assert documents(four.select(four.lengths() > 2)) == [A, C]
    assert four.lengths().dtype == np.int64


@pytest.mark.parametrize(
    ("which", "cause"),
    [
        ([True, False], "a mask of 2 values, but the corpus has 4 documents"),
        ([False] * 4, "selects none of the 4 documents"),
        ([], "selects none"),
        ([0, 4], "the number 4, but this corpus's documents run from 0 to 3"),
        ([-1], "the number -1"),
        (np.array([2**63], "uint64"), "the number 9,223,372,036,854,775,808"),
        ([0.5], "not float64"),
        (["a"], "documents' numbers, not <U1"),
        ([True, None, False, True], "None for document 1.*== True"),
        (np.ma.array([True] * 4, mask=[0, 1, 0, 0]), "has masked values"),
        (pd.Series([True, False, True, True])[::-1], r"reordered.*sort_index"),
        (pd.Series([True, None, True, True], dtype="boolean"), "<NA> for document 1"),
        (np.where([True] * 4), r"the shape \(1, 4\)"),
        ([[0], [1, 2]], "the type list"),
        *((wrong, f"the type {type(wrong).__name__}") for wrong in (1, None, {0}, slice(2), len)),
    ],
)
def test_a_bad_choice_is_refused(four, which, cause):
    with pytest.raises(ConfigError, match=f"^which .*{cause}"):
        four.select(which)


def test_a_mask_of_whole_numbers_is_not_taken_for_documents(corpus_of):
    with pytest.raises(ConfigError, match="for a mask, pass it as bool"):
        corpus_of(*[A] * 8).select([0, 1] * 4)


def test_choosing_needs_documents(tmp_path):
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", A))
    for use in (
        corpus.lengths,
        lambda: corpus.select([0]),
        lambda: corpus.split(1, 1, seed=0),
        lambda: Loader(corpus, seq_len=2, batch_size=1, fields="document_numbers"),
    ):
        with pytest.raises(ConfigError, match=r"needs documents.*Pass the eos_id"):
            use()


def test_one_id_at_both_ends_and_padding(tmp_path):
    tokens = [9, 5, 9, 9, 9, 9, 7, 7, 9, *[9] * 150, 9, 6, 9, 9, 8]
    whole = Corpus(shards.llmc(tmp_path / "a.bin", tokens), eos_id=9, bos_id=9)
    for corpus in whole, *whole.split(3, 2):
        wanted = documents(corpus)
        numbers = [*range(2, len(wanted)), 0, 1]
        assert documents(corpus.select(numbers)) == [wanted[i] for i in numbers]


@pytest.mark.parametrize("stored", [False, True])
def test_many_documents_and_long_ones(tmp_path, stored):
    """They lie in many spans of the table of documents, and some spans have no edge."""
    chance = np.random.default_rng(0)
    lengths = chance.integers(1, 60, 40_000)
    lengths[[5, 20_000, 20_001, -1]] = 700_000
    tokens = np.repeat(np.arange(len(lengths)) + 10, lengths)
    tokens[np.cumsum(lengths) - 1] = 2
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", tokens), eos_id=2)
    corpus = convert(corpus, tmp_path / "b", shard_tokens=10**6, quiet=True) if stored else corpus
    every = np.split(tokens, np.cumsum(lengths)[:-1])
    half, few = np.flatnonzero(chance.random(40_000) < 0.5), chance.integers(40_000, size=300)
    for which in chance.permutation(40_000), half, [*few, 20_001, 5, 20_000], [39_999]:
        chosen = corpus.select(which)
        assert np.array_equal(chosen.lengths(), lengths[which])
        wanted = np.concatenate([every[i] for i in which])
        assert np.array_equal(chosen.tokens(0, chosen.num_tokens), wanted)


def test_explain_find_and_without_with_repeats(four):
    chosen = four.select([2, 0, 2, 1])
    first, second = (shard.path for shard in four.shards)
    assert [shard[::2] for shard in chosen.shards] == [(first, 5), (second, 8)]
    assert [shard.path for shard in four.select([0]).shards] == [first]
    [pieces] = Loader(chosen, seq_len=13, batch_size=1).explain(0)
    assert pieces == [(second, 0, 4), (first, 0, 3), (second, 0, 4), (first, 3, 2)]
    assert list(map(chosen.find, pieces)) == [0, 1, 0, 3]
    assert chosen.find((first, 2, 3)) == 1
    kept = [[*A, 0], C, [*B, 0, 0]]
    assert rows(chosen.without([0]), **SINGLE) == [[0] * 4, *kept]
    assert rows(chosen.without([pieces[0]]), **SINGLE) == [[0] * 4, kept[0], [0] * 4, kept[2]]
    with pytest.raises(ConfigError, match="not in this corpus"):
        chosen.find((second, 4, 2))


def test_a_part_of_a_selection_and_a_selection_of_a_part(four):
    front, back = four.select([3, 2, 1, 0]).without([2]).split(6, 5)
    assert (documents(front), documents(back)) == ([D, C], [B, A])
    assert rows(for_a_child(back), **SINGLE) == [[0] * 4, [*A, 0]]
    chosen = four.without([3]).split(5, 6)[1].select([1, 0])
    assert rows(for_a_child(chosen), **SINGLE) == [[0] * 4, C]


def test_a_state_refuses_another_selection_but_not_other_files(tmp_path):
    same = [[7, 7, 2]] * 5000  # Only the hash of the selection can tell these apart.
    corpus, recut = (written(tmp_path / str(n), *same, shard_tokens=n) for n in (10**6, 999))
    every = np.arange(5000)
    choices = [corpus, *(corpus.select(np.delete(every, i)) for i in (2000, 2001))]
    choices += [corpus.select(every[::-1]), corpus.split(1, 4999, seed=0)[1]]
    loaders = [Loader(each, seq_len=4, batch_size=2) for each in choices]
    for saved, other in itertools.permutations(loaders, 2):
        with pytest.raises(StateError, match=r"selected documents was.*Select and split as"):
            other.load_state_dict(saved.state_dict())
    take(loaders[1], 3)
    for equal in recut.select(every != 2000), corpus.select(every).select(every != 2000):
        (resumed := Loader(equal, seq_len=4, batch_size=2)).load_state_dict(loaders[1].state_dict())
        assert resumed.step == 3


def test_a_stored_state_and_pickle_of_a_selection_resume(monkeypatch):
    monkeypatch.chdir(shards.FIXTURES / "selection_v3")
    saved = json.loads(Path("run.json").read_text())
    corpus = Corpus("tokens.bin", eos_id=2)
    chosen = corpus.select([5, 6, 7, 1, 1, 0, 9]).split(4, 1, seed=3)[0]
    loader = Loader(chosen, seq_len=4, batch_size=1, shuffle=True, repeat=True, random_offset=True)
    loader.load_state_dict(saved["state"])
    assert [batch["input_ids"].tolist() for batch in take(loader, 8)] == saved["rest"]
    unpickled = pickle.loads(Path("corpus.pickle").read_bytes())
    assert rows(unpickled, seq_len=32) == rows(chosen.without([1]), seq_len=32)
