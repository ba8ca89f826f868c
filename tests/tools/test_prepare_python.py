"""`tokenfeed.prepare`, and the fast engine."""

import copy
import glob
import inspect
import json
import logging
import os
import subprocess
import sys

import datasets
import numpy as np
import pytest
import typer

from support.helpers import cli, contents_of, documents
from support.preparing import assistant, call, chat_ids, stock, user
from support.shards import GPT2, SMOL
from tokenfeed import ConfigError, Corpus, ShardError, TokenfeedError, prepare
from tokenfeed._cli import app
from tokenfeed._tools.prepare.fast import Fast

ROWS = [{"text": f"row {i}", "n": i} for i in range(2500)]
TOKENS = [[*row["text"].encode(), 255] for row in ROWS]


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return path


def test_every_flag_is_a_keyword_with_its_default():
    flags = {p.name: p for p in typer.main.get_command(app).commands["prepare"].params}
    keywords = dict(inspect.signature(prepare).parameters)
    del keywords["storage_options"]  # Others can read a command's arguments, so it takes no keys.
    assert list(flags) == list(keywords)
    assert all(flags[n].required or flags[n].default == p.default for n, p in keywords.items())


def test_files_give_what_the_command_gives(path, tmp_path, caplog):
    cli("prepare", path, "--out", tmp_path / "command", "--tokenizer", "bytes")
    environment = dict(os.environ)
    for i, inputs in enumerate([path, [str(path)], tmp_path.glob("*.jsonl"), path]):
        with caplog.at_level(logging.INFO, "tokenfeed"):
            prepare(inputs, out := tmp_path / str(i % 3), tokenizer="bytes")
        assert contents_of(out) == contents_of(tmp_path / "command")
    assert all(text in caplog.text for text in ("not used: n", "from an earlier run"))
    assert os.environ == environment


def one_dict_reused():
    row = {"unused": object()}
    for each in ROWS:
        row["text"] = np.str_(each["text"])
        yield row


@pytest.mark.parametrize(
    "make",
    [
        lambda: ROWS,
        one_dict_reused,
        lambda: (row["text"] for row in ROWS),
        lambda: datasets.Dataset.from_list(ROWS),
        lambda: datasets.Dataset.from_list(ROWS)["text"],
        lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
    ],
)
def test_any_iterable_of_records(make, tmp_path):
    assert documents(prepare(make(), tmp_path, tokenizer="bytes", shard_tokens=9999)) == TOKENS


def test_a_datasets_calls_keep_only_their_own_arguments(tmp_path):
    calls = [call("f", {"a": 1}), call("g", {"b": "x"})]
    rows = [{"messages": [user("Go."), assistant("", tool_calls=[each])]} for each in calls]
    dataset, qwen = datasets.Dataset.from_list(rows), stock("qwen2_5")
    expected = [chat_ids(qwen, row["messages"]) for row in rows]
    for _ in range(2):
        assert documents(prepare(dataset, tmp_path, tokenizer=qwen)) == expected
    for other in (dataset.select([1, 0]), rows):
        with pytest.raises(ShardError, match="never overwrites"):
            prepare(other, tmp_path, tokenizer=qwen)


def test_a_generator_is_read_only_up_to_the_limit(tmp_path):
    rows = iter(ROWS)
    assert documents(prepare(rows, tmp_path, tokenizer="bytes", limit=3)) == TOKENS[:3]
    assert next(rows) == ROWS[3]


def test_a_generators_own_error_comes_through_and_leaves_no_dataset(tmp_path):
    def rows():
        yield from ROWS
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        prepare(rows(), tmp_path, tokenizer="bytes")
    assert contents_of(tmp_path) == {}


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ({"train": ROWS}, {}, "one split"),
        (5, {}, "paths or records"),
        (ROWS, {"chat": "no"}, "chat must be True or False"),
        (ROWS, {"text_key": 0}, "text_key must be a string"),
        (ROWS, {"text_key": "a", "messages_key": "b"}, "give either"),
        (ROWS, {"gaps": "drop"}, "'keep', 'remove'"),
        (ROWS, {"limit": 0}, "--limit"),
        *((ROWS, {"max_tokens": n}, "--max-tokens") for n in (0, -1, 1.5, True, "10G", "1,5B", "")),
        (ROWS, {"storage_options": "key"}, "storage_options must be a dict"),
        (ROWS, {"chat_template": "{{ messages }}"}, "the path of a file"),
    ],
)
def test_bad_arguments(inputs, options, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        prepare(inputs, tmp_path, tokenizer="bytes", **options)


@pytest.mark.parametrize("inputs", ["sys.argv[1]", "list(map(json.loads, open(sys.argv[1])))"])
def test_every_rank_of_a_script_may_call_it(path, tmp_path, inputs):
    code = (
        f"import json, sys, tokenfeed; inputs, out = {inputs}, sys.argv[2]\n"
        "print(tokenfeed.prepare(inputs, out, tokenizer='bytes', shard_tokens=999).num_documents)"
    )
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code, path, tmp_path / "out"],
            env={**os.environ, "RANK": rank, "WORLD_SIZE": "4"},
            stdout=subprocess.PIPE,
        )
        for rank in "013"
    ]
    assert [rank.communicate(timeout=60)[0] for rank in ranks] == [b"2500\n"] * 3
    assert documents(Corpus(tmp_path / "out")) == TOKENS


def test_strings_outside_a_list_are_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "c.txt"):
        (tmp_path / name).write_text("inside")
    assert documents(prepare(iter("ab"), "out", tokenizer="bytes")) == [[97, 255], [98, 255]]
    for pattern in (f"{tmp_path}/?", f"{tmp_path}/a", "*.txt"):
        with pytest.raises(ConfigError, match="Pass paths as a list"):
            prepare(glob.iglob(pattern), "other", tokenizer="bytes")


def test_the_summary_goes_to_standard_error(made, capsys):
    rows = [{"text": "a"}, *[{"text": None}] * 9]
    made(rows, "bytes", skip_bad=True)
    printed = capsys.readouterr()
    assert (printed.out, "9 bad records" in printed.err) == ("", True)
    assert "Skipped: inputs: record 2" in printed.err
    made(rows, "bytes", skip_bad=True, quiet=True)
    assert capsys.readouterr() == ("", "")


def test_a_dataset_is_reused_only_if_it_would_be_made_again(tmp_path):
    tokenizer, rows = copy.deepcopy(stock("llama3")), [{"messages": [user("a"), assistant("b")]}]
    expected = documents(prepare(rows, tmp_path, tokenizer=tokenizer))
    tokenizer.pad_token = tokenizer.eos_token
    assert documents(prepare(rows, tmp_path, tokenizer=tokenizer)) == expected
    tokenizer.bos_token = "<|eot_id|>"
    with pytest.raises(ShardError, match=r"differs: the tokenizer's special tokens.*Corpus\(out\)"):
        prepare(rows, tmp_path, tokenizer=tokenizer)
    assert documents(Corpus(tmp_path)) == expected


def test_a_second_try_with_a_generator(tmp_path):
    def rows():
        yield from ROWS
        raise KeyError("mine")

    with pytest.raises(KeyError):
        prepare(rows(), tmp_path, tokenizer="bytes", shard_tokens=999)
    with pytest.raises(
        ShardError, match=r"empty the folder\. A generator's records can't be recognised"
    ):
        prepare(rows(), tmp_path, tokenizer="bytes", shard_tokens=999)


ODD = ["Plain text.", "  é́ 日本語 🎉\r\n\n\tx", "it's 12345 I'LL", "a<|endoftext|>b", "\u200d\xa0 "]


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_fast_gives_the_same_tokens(tokenizers, tmp_path, name):
    tokenizer, folder = tokenizers(name)
    corpus = prepare(iter(ODD), tmp_path, tokenizer=folder, fast=True, split_special=True)
    expected = tokenizer(ODD, split_special_tokens=True)["input_ids"]
    assert documents(corpus) == [[*ids, tokenizer.eos_token_id] for ids in expected]


def test_fast_stops_at_a_difference(tokenizers, tmp_path, monkeypatch):
    real = Fast.encode
    monkeypatch.setattr(Fast, "encode", lambda self, text: real(self, text.replace("é", "e")))
    rows = [*ROWS[:1500], {"text": "café"}]
    with pytest.raises(TokenfeedError, match=r"different tokens .*'café'.*leave out --fast"):
        prepare(rows, tmp_path, tokenizer=tokenizers(GPT2)[1], fast=True, skip_bad=True)
    assert contents_of(tmp_path) == {}


def test_fast_says_what_it_does_not_support(tokenizers, tmp_path):
    with pytest.warns(UserWarning, match="--fast does not support the tokenizer 'bytes'"):
        assert documents(prepare(ROWS, tmp_path / "a", tokenizer="bytes", fast=True)) == TOKENS
    gpt2, folder = tokenizers(GPT2)
    with pytest.warns(UserWarning, match="1 record.*not plain text"):
        corpus = prepare(
            [{"prompt": "a", "completion": " b"}], tmp_path / "b", tokenizer=folder, fast=True
        )
    assert documents(corpus) == [gpt2.encode("a b<|endoftext|>")]
