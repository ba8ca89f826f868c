"""However the records are cut up, shared out, stopped or continued, they give the same bytes."""

import gzip
import hashlib
import itertools
import json
import random

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from support.helpers import cli, contents_of, documents
from support.preparing import byte_tokenizer, template, texts, use_small_bundles, user
from tokenfeed import ConfigError, ShardError, prepare
from tokenfeed._base.ahead import chain_ahead
from tokenfeed._tools.prepare import channel
from tokenfeed._tools.prepare.journal import Journal
from tokenfeed._tools.prepare.plain import Picker, Plain
from tokenfeed._write import shard

TEXTS = [f"{i} " + "é" * (i * 7 % 40) for i in range(300)]


def table(rows):
    return pyarrow.table({"text": rows})


def lines(rows):
    return "".join(json.dumps({"text": t}) + "\n" * (1 + len(t) % 2) for t in rows).encode()


WRITERS = {
    "jsonl": lambda path, rows: path.write_bytes(lines(rows)),
    "jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(lines(rows))),
    "txt": lambda path, rows: path.write_text("\n\n".join(rows)),
    "json": lambda path, rows: path.write_text(json.dumps(rows)),
    "csv": lambda path, rows: path.write_text("\n".join(["text", *rows])),
    "parquet": lambda path, rows: pyarrow.parquet.write_table(table(rows), path, 7),
    "arrow": lambda path, rows: pyarrow.feather.write_feather(table(rows), path, chunksize=9),
    "list": None,
}


@pytest.fixture(params=WRITERS)
def inputs(request, tmp_path, monkeypatch):
    use_small_bundles(monkeypatch, 300)
    if request.param == "list":
        return [{"text": text} for text in TEXTS]
    paths = [tmp_path / f"{i}.{request.param}" for i in range(3)]
    for i, path in enumerate(paths):
        WRITERS[request.param](path, TEXTS[100 * i : 100 * i + 100])
    return paths


def model(most):
    """The texts up to and with the one that reaches `most` tokens."""
    totals = itertools.accumulate((len(text.encode()) + 1 for text in TEXTS), initial=0)
    return [f"{text}$" for text, before in zip(TEXTS, totals, strict=False) if before < most]


def test_a_job_that_stops_after_each_shard_gives_the_same_bytes(inputs, tmp_path, monkeypatch):
    options = dict(tokenizer="bytes", shard_tokens=2000, max_tokens="11k", quiet=True)
    assert texts(prepare(inputs, tmp_path / "whole", workers=3, **options)) == model(11_000)
    save, saved = Journal.save, [0]

    def save_and_stop(journal, progress, shards):
        save(journal, progress, shards)
        if len(shards) > saved[-1] and not progress.done:
            saved.append(len(shards))
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "save", save_and_stop)
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            prepare(inputs, tmp_path / "out", workers=1, **options)
    prepare(inputs, tmp_path / "out", workers=2, **options)
    assert contents_of(tmp_path / "out") == contents_of(tmp_path / "whole")


@pytest.mark.parametrize("inputs", ["jsonl", "list"], indirect=True)
def test_max_tokens_stops_after_the_document_that_reaches_it(inputs, made, capsys):
    first = len("".join(model(1)).encode())
    for most in (1, first, first + 1, sum(len(t.encode()) + 1 for t in TEXTS[:100]), 10**6):
        assert texts(made(inputs, "bytes", max_tokens=most)) == model(most)
    assert capsys.readouterr().err.count("tokens before --max-tokens") == 1
    assert texts(made(inputs, "bytes", max_tokens="0.002M")) == model(2000)
    assert texts(made(inputs, "bytes", max_tokens=2e3, limit=5)) == model(2000)[:5]


def test_what_lies_beyond_the_end_is_no_error(made, tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(lines(["a"] * 1001) + b"{\n")
    assert made(path, "bytes", max_tokens=2002).num_documents == 1001
    (path := tmp_path / "a.json").write_text('["a", "b", "c" oops')
    assert texts(made(path, "bytes", limit=2)) == ["a$", "b$"]
    path.write_bytes(gzip.compress(lines(TEXTS * 9))[:-99])
    assert made(path, "bytes", limit=3).num_documents == 3
    path.write_bytes(lines(["a"] * 5) + json.dumps({"messages": [user("a")]}).encode())
    assert made(path, "bytes", limit=5).num_documents == 5
    with pytest.raises(ConfigError, match="no chat template"):
        made(path, "bytes", limit=6)
    cells = pyarrow.array([b"a"] * 1500 + [b"\xff"]).view("string")
    pyarrow.parquet.write_table(table(cells), path)
    assert made(path, "bytes", limit=1100).num_documents == 1100
    with pytest.raises(ShardError, match="row 1281 or soon after"):
        made(path, "bytes")


def test_max_tokens_is_part_of_the_recipe_and_needs_one_task(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("a\nb")
    command = ["prepare", path, "--out", tmp_path / "out", "--tokenizer", "bytes", "--max-tokens"]
    cli(*command, "1B")
    assert "from an earlier run" in cli(*command, "1000m")
    with pytest.raises(ShardError, match="What differs: --max-tokens"):
        cli(*command, "2B")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="--max-tokens needs one task, but there are 2"):
        cli(*command, "1B")


def test_items_that_are_too_large_for_their_slots(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "_SLOT_BYTES", 999)
    assert texts(prepare(inputs, tmp_path / "out", tokenizer="bytes", workers=2)) == model(10**6)


@pytest.mark.parametrize("format", ["megatron", "llmc"])
def test_a_checksum_that_follows_the_writing_is_that_of_the_file(made, monkeypatch, format):
    use_small_bundles(monkeypatch, 300)
    monkeypatch.setattr(shard, "_FOLLOWED", 1)
    corpus = made([{"text": text * 99} for text in TEXTS], "bytes", format=format)
    [path] = (each.path for each in corpus.shards)
    [entry] = json.loads((path.parent / "tokenfeed.json").read_text())["shards"]
    assert entry["files"][".bin"]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()


ODD_VALUES = ['"a"', '"é b"', '""', '" "', "null", "NaN", "1.5", "7", "[]", '{"0": 1}', "true",
              '"a</s>b"', '"<s>a"', r'"\ud83d"', '"train"', "1" * 30]  # fmt: skip


@pytest.mark.parametrize("options", [{}, {"text_key": "prompt"}, {"ignore": "completion"}])
def test_texts_that_are_encoded_together_give_what_they_give_alone(tmp_path, monkeypatch, options):
    draw, keys = random.Random(0), ["text", "text", "prompt", "completion", "split", "n"]

    def record():
        members = (f'"{key}": {draw.choice(ODD_VALUES)}' for key in draw.sample(keys, 3))
        return draw.choice(["{" + ", ".join(members) + "}"] * 9 + [draw.choice(ODD_VALUES)])

    (path := tmp_path / "a.jsonl").write_text("\n".join(record() for _ in range(4000)))
    options = dict(options, skip_bad=True, split_special=True, quiet=True)
    tokenizer = byte_tokenizer(template("qwen2_5"), adds_bos=True)
    assert len(documents(prepare(path, tmp_path / "a", tokenizer=tokenizer, **options))) > 400
    monkeypatch.setattr(Picker, "plain_among", lambda *_: Plain([], [], []))
    prepare(path, tmp_path / "b", tokenizer=tokenizer, **options)
    assert contents_of(tmp_path / "a") == contents_of(tmp_path / "b")


def test_streams_that_are_read_ahead_keep_their_order_their_bounds_and_their_errors():
    made = []

    def stream(number):
        for i in range(9):
            made.append((number, i))
            yield number, i
        if number == 5:
            raise KeyError

    chained = chain_ahead(map(stream, itertools.count()), lambda _: 3, 1, lambda n: n < 2)
    for taken, expected in enumerate(itertools.product(range(6), range(9)), 1):
        assert next(chained) == expected
        assert len(made) <= taken + 3 * 2
    with pytest.raises(KeyError):
        next(chained)
