"""`Corpus.column`, and writing a selection out with `tokenfeed.convert`."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import tokenfeed
from support import shards
from support.helpers import cli, contents_of, documents, plain, written
from tokenfeed import ConfigError, Corpus, Loader, ShardError, Writer, convert
from tokenfeed._corpus import scan


def with_columns(folder, rows, **options):
    """Document i starts with i. A row's "id" is its id."""
    with Writer(folder, dtype="uint16", **{"shard_tokens": 8} | options) as writer:
        for i, row in enumerate(map(dict, rows)):
            writer.add([i] * (1 + i % 3), id=row.pop("id", None), columns=row)
    return Corpus(folder)


ROWS = [dict(id=f"d{i}", score=i / 2, n=i, odd=i % 2 == 1, name="ab"[i % 2]) for i in range(20)]


def test_filtering_and_splitting_data_that_is_sorted_by_language(tmp_path):
    records = [
        dict(text="word " * (i % 30 + 1), score=i % 6, language="en" if i < 900 else "fr")
        for i in range(1000)
    ]
    pd.DataFrame(records).to_parquet(tmp_path / "raw.parquet")
    options = dict(tokenizer="bytes", keep=["score", "language"], quiet=True)
    for _ in range(2):  # The second time, the pattern matches the file of columns too.
        corpus = tokenfeed.prepare(tmp_path / "*.parquet", tmp_path, **options)
    good = corpus.select((corpus.column("score") > 3) & (corpus.lengths() > 50))
    train, validation = good.split(9, 1, seed=0)
    count = sum(each["score"] > 3 and len(each["text"]) >= 50 for each in records)
    assert (train.num_documents, validation.num_documents) == (count - 26, 26)
    assert set(validation.column("score")) == {4, 5}
    assert (validation.column("language") == "en").mean() > 0.7


@pytest.mark.parametrize("numbers", [range(20), [2, 3, 9, 17], [19, 0, 7, 8, 0]])
def test_a_selections_columns_also_once_it_is_written_out(tmp_path, numbers):
    chosen = with_columns(tmp_path / "a", ROWS).select(numbers)
    with mock.patch.object(scan, "_SPAN_TOKENS", 5):
        copy = convert(chosen, tmp_path / "b", shard_tokens=7, quiet=True)
    assert documents(copy) == documents(chosen)
    for corpus in chosen, copy:
        for name, kind in dict(id="O", score="f", n="i", odd="b", name="O").items():
            assert (found := corpus.column(name)).tolist() == [ROWS[i][name] for i in numbers]
            assert (found.dtype.kind, found.flags.writeable) == (kind, True)
        assert corpus.document_id(1) == f"d{numbers[1]}"


def test_document_numbers_lead_to_a_rows_labels(tmp_path):
    train = with_columns(tmp_path, ROWS).split(3, 1, seed=0)[0]
    fields = ["input_ids", "document_numbers"]
    batch = next(
        Loader(train, seq_len=40, batch_size=1, shuffle=True, packing="dense", fields=fields)
    )
    is_real = batch["document_numbers"] >= 0
    assert is_real.sum() == train.num_tokens
    labels = train.column("n")[batch["document_numbers"][is_real]]
    assert labels.tolist() == batch["input_ids"][is_real].tolist()


def test_missing_values_and_datasets_without_the_column(tmp_path):
    with_columns(tmp_path / "a", [dict(x=1, big=2**60 + 1, name="a", id="first"), {}])
    written(tmp_path / "b", [5])
    with_columns(tmp_path / "c", [dict(x=2.5)])
    both = Corpus([tmp_path / name for name in "abc"])
    for corpus in both, convert(both, tmp_path / "d", quiet=True):
        np.testing.assert_equal(corpus.column("x"), [1, np.nan, np.nan, 2.5])
        assert corpus.column("big").tolist() == [2**60 + 1, None, None, None]
        assert corpus.column("name").tolist() == ["a", None, None, None]
        assert corpus.column("id").tolist() == ["first", None, None, None]
        assert (corpus.select([2]).column("x") > 0).tolist() == [False]
        assert corpus.select([2]).column("name").tolist() == [None]
        assert corpus.split(1, 0)[1].column("x").tolist() == []


def test_float32_and_pandas_missing_value(tmp_path):
    frame = pd.DataFrame(dict(text=["a", "b"], score=np.float32(0.7), n=pd.array([1, None])))
    frame.to_parquet(path := tmp_path / "raw.parquet")
    records = [
        dict(text="a", score=np.float32(0.7), n=1),
        dict(text="b", score=torch.tensor(0.7), n=pd.NA),
    ]
    options = dict(tokenizer="bytes", keep=frame.columns[1:], quiet=True)
    for corpus in (
        tokenfeed.prepare(path, tmp_path / "a", **options),
        tokenfeed.prepare(records, tmp_path / "b", **options),
        with_columns(tmp_path / "c", records),
    ):
        assert corpus.column("score").tolist() == [0.7, 0.7]
        np.testing.assert_equal(corpus.column("n"), [1, np.nan])


def test_a_column_named_id_wins_over_the_ids(tmp_path):
    with Writer(tmp_path, dtype="uint8") as writer:
        writer.add([1], id="a", columns={"id": 7})
    assert (Corpus(tmp_path).column("id").tolist(), Corpus(tmp_path).document_id(0)) == ([7], "a")


def test_an_unknown_column_and_one_of_two_kinds(tmp_path):
    corpus = with_columns(tmp_path / "a", [dict(score=1, id="a")])
    for name in "Score", None:
        with pytest.raises(ConfigError, match=f"no column {name!r}, only 'score', 'id'"):
            corpus.column(name)
    with pytest.raises(ConfigError, match=r"no column 'id', nor any other\. .*keep"):
        written(tmp_path / "b", [1]).column("id")
    with_columns(tmp_path / "c", [dict(score="high")])
    both = Corpus([tmp_path / "a", tmp_path / "c"])
    for use in lambda: both.column("score"), lambda: convert(both, tmp_path / "d", quiet=True):
        with pytest.raises(ShardError, match=r"c/.*parquet: 'score' is text here, but was a whole"):
            use()
    assert not list((tmp_path / "d").iterdir())


def test_convert_does_what_the_command_does(tmp_path, capsys):
    path = shards.raw(tmp_path / "a.bin", [5, 2, 6, 7, 2])
    cli("convert", path, "--out", tmp_path / "b", "--dtype", "uint16", "--eos-id", 2, "--quiet")
    corpus = convert(path, tmp_path / "c", dtype="uint16", eos_id=2)
    assert documents(corpus) == [[5, 2], [6, 7, 2]]
    printed = capsys.readouterr()
    assert (printed.out, printed.err.split()[-2:]) == ("", ["documents", "2"])
    convert(Corpus(path, dtype="uint16", eos_id=2), tmp_path / "d", quiet=True)
    assert contents_of(tmp_path / "b") == contents_of(tmp_path / "c") == contents_of(tmp_path / "d")


def test_a_written_corpus_keeps_what_its_arguments_said(tmp_path):
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", [1, 5, 1, 6, 7]), bos_id=1, vocab_size=9)
    copy = convert(chosen := corpus.select([1, 0]), tmp_path / "b", quiet=True)
    ours, theirs = (Loader(c, seq_len=5, batch_size=1, packing="greedy") for c in (chosen, copy))
    assert plain(next(ours)) == plain(next(theirs))
    assert json.loads((tmp_path / "b/tokenfeed.json").read_text())["vocab_size"] == 9


def test_what_convert_refuses(tmp_path):
    corpus = written(tmp_path / "a", [1], [2])
    for source, options, cause in [
        (corpus.without([0]), {}, "Leave their documents out with `select`"),
        (corpus, dict(dtype="uint8"), "dtype says how to read paths"),
        (with_columns(tmp_path / "c", ROWS), dict(recut=True, eos_id=1), "from their columns"),
        (5, {}, "source must be a path or a list"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            convert(source, tmp_path / "b", **options)
    with pytest.raises(ShardError, match="never overwrites"):
        convert(corpus.select([1]), tmp_path / "a")
    assert documents(Corpus(tmp_path / "a")) == [[1], [2]]
