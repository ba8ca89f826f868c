"""`split` with `seed` and `groups`."""

import datetime
import itertools
import tempfile
from fractions import Fraction
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import model
from support.cases import fewer_cases
from support.helpers import documents, written
from tokenfeed import ConfigError, Corpus, convert
from tokenfeed._corpus import scan
from tokenfeed._formats.documents import Documents
from tokenfeed._formats.manifest import Manifest
from tokenfeed._write.series import NewDataset


def numbered(folder, count):
    """Each document starts with its number."""
    return written(folder, *([i] * (1 + i % 3) for i in range(count)), shard_tokens=500)


def numbers_in(parts):
    return [[document[0] for document in documents(part)] for part in parts]


def owners(count, shares, seed):
    """The model: the part of each of `count` units."""
    order = range(count)
    if seed is not None:
        order = model.permutation(count, model.derive(0, seed, "split", count))
    sums = itertools.accumulate(shares, initial=0)
    cuts = [round(Fraction(count * reached, sum(shares))) for reached in sums]
    return {
        unit: i for i, cut in enumerate(itertools.pairwise(cuts)) for unit in order[slice(*cut)]
    }


@fewer_cases
@given(
    st.lists(st.integers(2, 30), min_size=1, max_size=40),
    st.lists(st.integers(0, 5), min_size=2, max_size=4).filter(any),
    st.none() | st.integers(0, 2**64 - 1),
    st.sampled_from([None, int, str, float]),
    st.booleans(),
)
def test_the_parts_are_the_models(chosen, shares, seed, label, is_in_order):
    chosen = sorted(set(chosen)) if is_in_order else chosen
    seed = 0 if seed is None and label is None else seed
    labels = [label(7 * i % 11) if label else i for i in chosen]
    units = list(dict.fromkeys(labels))
    owner = owners(len(units), shares, seed)
    expected = [
        [i for i, own in zip(chosen, labels, strict=True) if owner[units.index(own)] == part]
        for part in range(len(shares))
    ]
    with tempfile.TemporaryDirectory() as folder:
        corpus = numbered(folder, 31).select(chosen)
        for groups in (labels, np.array(labels)) if label else [None]:
            if any(share and not part for share, part in zip(shares, expected, strict=True)):
                with pytest.raises(ConfigError, match=r"share \d of .* comes out empty"):
                    corpus.split(*shares, seed=seed, groups=groups)
            else:
                assert numbers_in(corpus.split(*shares, seed=seed, groups=groups)) == expected


def test_the_draw_never_changes(tmp_path):
    parts = numbered(tmp_path / "a", 100).split(0.95, 0.05, seed=0)
    assert numbers_in(parts)[1] == [7, 24, 56, 90, 94]
    owner = owners(5000, [998, 1, 1], 7)
    _, *small = numbers_in(numbered(tmp_path / "b", 5000).split(998, 1, 1, seed=7))
    assert small == [sorted(i for i in owner if owner[i] == part) for part in (1, 2)]
    assert small[0] == [2428, 3012, 3155, 3844, 4527]


def test_sorted_data_gives_a_fair_sample(tmp_path):
    corpus = numbered(tmp_path, 10_000)
    for seed in range(5):
        [held_out] = numbers_in(corpus.split(9, 1, seed=seed)[1:])
        assert all(70 < count < 130 for count in np.bincount(np.array(held_out) // 1000))


def test_a_records_documents_count_as_one_and_stay_together(tmp_path):
    records = np.repeat(np.arange(20), [1, 3, 2, 4] * 5)  # Each document is its record's number.
    joins = np.diff(records, prepend=-1) == 0
    dataset = NewDataset(str(tmp_path / "a"), Manifest("megatron", "uint8"), shard_tokens=12)
    dataset.add(Documents(records, np.ones(50, np.int64), joins=joins))
    dataset.publish()
    corpus = Corpus(tmp_path / "a")
    gapped = corpus.select(np.arange(50) % 5 != 2)
    with mock.patch.object(scan, "_SPAN_TOKENS", 2):
        copy = convert(gapped, tmp_path / "b", shard_tokens=9, quiet=True)
        backwards = convert(corpus.select(range(49, -1, -1)), tmp_path / "c", quiet=True)
    mixed = corpus.select(np.random.default_rng(0).permutation(50))
    for each, seed in itertools.product((corpus, gapped, copy, backwards, mixed), range(3)):
        train, held_out = map(set, numbers_in(each.split(3, 1, seed=seed)))
        assert (len(train), len(held_out), len(train | held_out)) == (15, 5, 20)
    for each, share in itertools.product((corpus, gapped, copy, backwards), range(2, 9)):
        front, back = map(set, numbers_in(each.split(share, 10 - share)))
        assert front.isdisjoint(back)
    with pytest.raises(ConfigError, match="documents 1 and 2, which come from one record"):
        corpus.split(1, 1, groups=range(50))
    with pytest.raises(ConfigError, match=r"would share a record.*Pass a seed"):
        mixed.split(1, 1)
    with pytest.raises(ConfigError, match="Split before you write it"):
        convert(mixed, tmp_path / "d", quiet=True).split(1, 1, seed=0)


def test_copies_stay_together_or_the_split_is_refused(tmp_path):
    corpus = numbered(tmp_path / "a", 20)
    tiled, twice = corpus.select([*range(20)] * 2), Corpus([tmp_path / "a"] * 2)
    doubled = convert(corpus.select(np.repeat(range(20), 2)), tmp_path / "b", quiet=True)
    [wanted] = numbers_in(corpus.split(3, 1, seed=0)[1:])
    for each in tiled, twice, doubled:
        assert sorted(numbers_in(each.split(3, 1, seed=0))[1]) == sorted(wanted * 2)
    with pytest.raises(ConfigError, match="would share a record"):
        tiled.split(8, 2)
    for name, each in dict(c=tiled, d=twice).items():
        copy = convert(each, tmp_path / name, quiet=True)
        copy = convert(copy, tmp_path / f"{name}2", quiet=True)
        for options in {}, dict(seed=0):
            with pytest.raises(ConfigError, match="Split before you write it; or pass groups"):
                copy.split(3, 1, **options)
        assert numbers_in(copy.split(3, 1, seed=0, groups=[*range(20)] * 2))[1] == wanted * 2
    shuffled = convert(corpus.select(range(19, -1, -1)), tmp_path / "e", quiet=True)
    assert shuffled.split(3, 1, seed=0)[1].num_documents == 5


def test_other_kinds_of_label_and_a_lone_share(tmp_path):
    corpus, labels = numbered(tmp_path, 4), [1, 2, 1, 2]
    for groups in list(torch.tensor(labels)), [datetime.date(2000, 1, day) for day in labels]:
        assert numbers_in(corpus.split(1, 1, groups=groups)) == [[0, 2], [1, 3]]
    with pytest.raises(ConfigError, match="a share for each part"):
        corpus.split(0.1, seed=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(seed=-1), "seed must be a whole number"),
        (dict(seed=True), "seed must be a whole number"),
        (dict(groups=[1, 2]), "groups has 2 labels, but the corpus has 3 documents"),
        (dict(groups="abc"), r"Pass corpus.column\('abc'\)"),
        (dict(groups=7), "groups must be a label for each document"),
        (
            dict(groups=pd.Series([1, 2, 3])[::-1]),
            "groups is a Series whose rows have been reordered",
        ),
        (dict(groups=pd.Series(["a", None, "b"], dtype="string")), "<NA> for document 1"),
        (dict(groups=["a", None, "b"]), "groups has None for document 1"),
        (dict(groups=["a", "b", float("nan")]), "groups has nan for document 2"),
        (dict(groups=np.array([np.nan, 1, 2])), "nan.* for document 0"),
        (dict(groups=[[1], [2], [3]]), "for document 0, which is no label"),
        (dict(groups=["a"] * 3), r"1 group\(s\) can't be cut that finely"),
    ],
)
def test_bad_arguments(tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        numbered(tmp_path, 3).split(1, 1, **options)
