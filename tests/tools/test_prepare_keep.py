"""The columns that --keep stores beside each shard."""

import datetime
import decimal
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.helpers import cli, contents_of, documents, run_python
from support.preparing import assistant, stock, use_small_bundles, user
from support.shards import FIXTURES
from tokenfeed import Corpus, ShardError, prepare
from tokenfeed._formats import columns
from tokenfeed._storage.storage import LOCAL
from tokenfeed._tools.prepare.journal import Journal

FIRST = "tokenfeed-00000-00000"
RECORDS = [
    {"text": "a", "score": 3, "good": True, "name": "007"},
    {"text": "", "score": 9, "good": True, "name": "left out"},
    {"text": "b", "score": 3.5, "good": None, "name": "22"},
    {"text": "c", "score": None, "good": False, "name": None},
]
KEPT = {"good": [True, None, False], "name": ["007", "22", None], "score": [3.0, 3.5, None]}


def kept(inputs, out, keep, **options):
    return prepare(inputs, out, keep=keep, workers=1, **{"tokenizer": "bytes", **options})


def stored(corpus):
    tables = [columns.table_of(corpus._options.storage, files) for files in corpus._files]
    return columns.joined(tables).to_pydict()


def jsonl(path, values):
    path.write_text("".join(json.dumps({"text": "a", "x": value}) + "\n" for value in values))
    return path


@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "tsv", "parquet", "arrow", "list", "hf"])
def test_every_input_gives_the_same_columns_and_tokens(tmp_path, form):
    inputs, table = tmp_path / f"in.{form}", pa.Table.from_pylist(RECORDS)
    if form in ("jsonl", "json"):
        lines = "\n".join(map(json.dumps, RECORDS))
        inputs.write_text(lines if form == "jsonl" else json.dumps(RECORDS))
    elif form in ("csv", "tsv"):
        pd.DataFrame(RECORDS).to_csv(inputs, sep="," if form == "csv" else "\t", index=False)
    elif form == "parquet":
        pq.write_table(table, inputs)
    elif form == "arrow":
        pd.DataFrame(RECORDS).to_feather(inputs)
    else:
        inputs = RECORDS if form == "list" else pytest.importorskip("datasets").Dataset(table)
    corpus = kept(inputs, tmp_path / "out", [*KEPT, "text"])
    assert documents(corpus) == [[97, 255], [98, 255], [99, 255]]
    path = tmp_path / "out" / f"{FIRST}.parquet"
    assert pq.read_table(path).to_pydict() == KEPT | {"text": ["a", "b", "c"]}
    assert pd.read_parquet(path)["score"].sum() == 6.5


def test_each_document_of_a_divided_chat_has_its_values(made):
    turns = [user("a"), assistant("b", reasoning="c"), user("d"), assistant("e", reasoning="f")]
    records = [{"messages": turns, "id": 7}, {"messages": turns[:2], "id": 8}]
    corpus = made(records, stock("qwen3"), keep="id", id_key="id")
    assert (stored(corpus), corpus.document_id(1)) == ({"id": [7, 7, 8]}, "7")


def test_a_pair_has_one_row(made):
    record = {"prompt": "a", "chosen": "b", "rejected": "c", "margin": 0.5}
    assert stored(made(record, "bytes", keep="margin")) == {"margin": [0.5]}


def test_a_kept_column_is_still_checked_unless_it_is_ignored(made):
    record = {"prompt": "a", "completion": "b", "label": False}
    with pytest.raises(ShardError, match="KTO data"):
        made(record, "bytes", keep="label")
    assert stored(made(record, "bytes", keep="label", ignore="label")) == {"label": [False]}


def test_the_summary_and_inspect_name_the_columns(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(json.dumps(RECORDS[0]))
    command = ["prepare", path, "--out", tmp_path / "out", "--tokenizer", "bytes", "--workers", 1]
    summary = " ".join(cli(*command, "--keep", "score", "--keep", "good").split())
    assert "columns good, score shape" in summary
    assert "not used name skipped" in summary
    assert "good, score" in cli("inspect", tmp_path / "out")
    assert "from an earlier run" in cli(*command, "--keep", "good", "--keep", "score")
    with pytest.raises(ShardError, match="What differs: --keep"):
        cli(*command)


def test_a_list_with_other_kept_values_is_another_input(tmp_path):
    kept([{"text": "a", "x": 1}], tmp_path, "x")
    with pytest.raises(ShardError, match="What differs: the input files"):
        kept([{"text": "a", "x": 2}], tmp_path, "x")


def test_a_misspelled_name_is_refused(tmp_path):
    with pytest.raises(ShardError, match=r"names 'scor'.*are 'text', 'score', 'good', 'name'"):
        kept(RECORDS, tmp_path, "scor")


def test_dates_decimals_and_what_pandas_gives_for_a_missing_value(tmp_path):
    day = "2020-01-02"
    values = [datetime.date(2020, 1, 2), np.datetime64(day), float("nan"), pd.NaT]
    records = [{"text": "a", "x": value} for value in values]
    assert stored(kept(records, tmp_path / "a", "x")) == {"x": [day, day, None, None]}
    table = pa.table({"text": ["a"], "x": values[:1], "y": [decimal.Decimal("0.10")]})
    pq.write_table(table, path := tmp_path / "in.parquet")
    assert stored(kept(path, tmp_path / "b", ["x", "y"])) == {"x": [day], "y": [0.1]}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, None, "1"], "line 3: 'x' is text here, but was a whole number before"),
        ([0.5, 1, True], "line 3: 'x' is a flag here, but was a float before"),
        ([2**53 + 1, 1, 0.5], "line 3: 'x' is a float here, but was a whole number with too many"),
        ([1, 2**63], "line 2: 'x' is a whole number that doesn't fit int64"),
        ([None, {"a": 1}], "line 2: 'x' is {'a': 1}, but a column holds only"),
    ],
)
def test_values_that_do_not_fit_stop_the_job_and_stop_it_again(tmp_path, values, message):
    path = jsonl(tmp_path / "in.jsonl", values)
    for _ in range(2):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ShardError) as raised:  # noqa: PT012
            use_small_bundles(patch, 1)
            kept(path, tmp_path / "out", "x", shard_tokens=2, skip_bad=True)
        assert f"in.jsonl: {message}" in str(raised.value)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["3", " -4", "", "NA", str(2**63 - 1)], [3, -4, None, None, 2**63 - 1]),
        (["3", "3.50", "1E-05"], [3.0, 3.5, 1e-5]),
        (["TRUE", "false", ""], [True, False, None]),
        (["22", "1e10", "", "NA", "1abc"], ["22", "1e10", None, "NA", "1abc"]),
        (["7", "007"], None),
        (["1", "true"], None),
        (["1", str(2**63)], None),
        (["0.5", str(2**53 + 1)], None),
        (["1", "1e999"], None),
        (["NA", "nan"], None),
    ],
)
def test_a_csv_column_is_text_unless_all_cells_of_all_files_agree(tmp_path, cells, values):
    paths = [tmp_path / f"{i}.csv" for i in range(len(cells))]
    for path, cell in zip(paths, cells, strict=True):
        path.write_text(f"text,x\na,{cell}\n")
    found = stored(kept(paths, tmp_path / "out", "x", shard_tokens=2))["x"]
    assert repr(found) == repr(values or cells)


def test_a_job_that_continues_writes_the_same_bytes(tmp_path, monkeypatch):
    values = [None, None, None, 1, 2, 3, 4.5, 5, None, None]
    path = jsonl(tmp_path / "in.jsonl", values)
    use_small_bundles(monkeypatch, 99)
    whole = prepare(
        path, tmp_path / "whole", tokenizer="bytes", keep="x", shard_tokens=4, workers=2
    )
    assert stored(whole) == {"x": values}
    types = [str(pq.read_schema(files.columns).types[0]) for files in whole._files]
    assert types == ["null", "int64", "int64", "double", "double"]
    save = Journal.save

    def save_and_stop(journal, progress, shards):
        save(journal, progress, shards)
        if len(shards) > len(journal.shards) and not progress.done:
            raise InterruptedError

    monkeypatch.setattr(Journal, "save", save_and_stop)
    for _ in range(4):
        with pytest.raises(InterruptedError):
            kept(path, tmp_path / "out", "x", shard_tokens=4)
    kept(path, tmp_path / "out", "x", shard_tokens=4)
    assert contents_of(tmp_path / "out") == contents_of(tmp_path / "whole")


def test_tasks_must_agree_on_the_kinds(tmp_path, monkeypatch):
    def run_tasks(out, *values):
        paths = [jsonl(tmp_path / f"{i}.jsonl", [value]) for i, value in enumerate(values)]
        monkeypatch.setenv("WORLD_SIZE", "2")
        for rank in "10":
            monkeypatch.setenv("RANK", rank)
            cli("prepare", *paths, "--out", out, "--tokenizer", "bytes", "--keep", "x")
        return Corpus(out)

    assert stored(run_tasks(tmp_path / "mixed", 3, 3.5)) == {"x": [3.0, 3.5]}
    with pytest.raises(ShardError, match="task 1, 'x' is text here, but was a whole number"):
        run_tasks(tmp_path / "clash", 3, "a")
    assert not (tmp_path / "clash" / "tokenfeed.json").exists()


def test_without_columns_pyarrow_is_not_needed(tmp_path):
    code = """
        import sys, tokenfeed
        from tokenfeed._tools.inspect import report_on
        tokenfeed.prepare([{"text": "a", "x": 1}], sys.argv[1], tokenizer="bytes", quiet=True)
        report = report_on(tokenfeed.Corpus(sys.argv[2]), None, None, 0, None)
        print(report["columns"], "pyarrow" in sys.modules)
    """
    printed = run_python(code, tmp_path, FIXTURES / "columns_v3")
    assert printed == "['good', 'name', 'score'] False\n"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "columns_v3", tmp_path / "parent" / "data")


def test_the_parquet_files_are_never_taken_for_data(folder, tmp_path):
    expected = [[97, 255], [98, 255], [99, 255]]
    for i, paths in enumerate([[folder], [folder / "*"], sorted(folder.iterdir())]):
        assert documents(Corpus(paths)) == expected
        cli("verify", *paths)
        cli("convert", *paths, "--out", tmp_path / str(i))
        assert documents(Corpus(tmp_path / str(i))) == expected
    cli("index", folder)
    jsonl(folder.parent / "in.jsonl", [1])
    assert documents(kept(folder.parent, tmp_path / "out", None)) == [[97, 255]]


def test_only_the_named_columns_are_read(folder):
    files = Corpus(folder)._files[1]
    assert columns.names_in(files) == ["good", "name", "score"]
    assert columns.table_of(LOCAL, files, ["name", "other"]).to_pydict() == {"name": ["22"]}
    assert columns.table_of(LOCAL, files, ["other"]).shape == (1, 0)


def test_a_damaged_file_is_named(folder):
    files, path = Corpus(folder)._files[0], folder / f"{FIRST}.parquet"
    path.write_bytes(path.read_bytes().replace(b"007", b"008"))
    assert "checksum" in cli("verify", folder, status=1)
    with pytest.raises(ShardError, match=rf"{FIRST}\.parquet: the table can't be read"):
        columns.table_of(LOCAL, files)
    pq.write_table(pa.table(KEPT), path)
    with pytest.raises(ShardError, match=rf"{FIRST}\.parquet: .*3 rows for 1 documents"):
        columns.table_of(LOCAL, files)


def test_joining_tables_fills_gaps_and_names_a_clash():
    tables = [pa.table({"x": [1]}), columns.blank(1), pa.table({"x": [0.5], "y": ["a"]})]
    assert columns.joined(tables).to_pydict() == {"x": [1.0, None, 0.5], "y": [None, None, "a"]}
    with pytest.raises(ShardError, match="b: 'x' is a float here, but was a whole number with"):
        columns.joined([pa.table({"x": [-(2**60)]}), tables[2]], ["a", "b"])


@pytest.mark.parametrize("cell", ["3,5", "1,200", "1.200,5", "1,200.5"])
def test_a_comma_in_a_column_of_numbers_is_not_guessed_at(tmp_path, cell):
    (path := tmp_path / "a.csv").write_text(f"text;score;name\na;1;{cell}\nb;{cell};Bo\n")
    options = dict(tokenizer="bytes", quiet=True)
    with pytest.raises(ShardError, match=f"line 3: 'score' is '{cell}', in which the comma"):
        prepare(path, tmp_path / "a", keep="score", **options)
    names = prepare(path, tmp_path / "b", keep="name", **options).column("name")
    assert names.tolist() == [cell, "Bo"]
