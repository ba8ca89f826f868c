"""Plain texts that are too long to hold, or to encode, in one go."""

import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from support.helpers import documents
from support.preparing import byte_tokenizer, texts
from support.shards import GPT2
from tokenfeed import ShardError
from tokenfeed._tools.prepare import (
    encoder,
    inputs,
    iterable,
    json_values,
    lines,
    long_texts,
    plain,
    records,
    rows,
    syntax,
)

LONG = "".join(random.Random(0).choices([*'ab "\\u\t', "é", "語", "🎉", "\\ud83d"], k=9000)) + "."
AROUND = ["first", LONG, "last"]


@pytest.fixture
def small_limits(monkeypatch):
    """2,000 characters for a record, and 50,000 for a plain text."""
    for module in (iterable, json_values, lines, long_texts, records, rows, syntax):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 2000)
    for module in (json_values, long_texts, syntax):
        monkeypatch.setattr(module, "STEP", 101)
    for module in (encoder, plain):
        monkeypatch.setattr(module, "MOST_AT_ONCE", 500)
    monkeypatch.setattr(inputs, "PIECE_BYTES", 97)
    monkeypatch.setattr(long_texts, "MAX_PLAIN_CHARACTERS", 50_000)


def as_records(given):
    return [{"a": [1, {"]": '"}'}], "text": text, "z": 1} for text in given]


def json_lines(given, **options):
    return "\n".join(json.dumps(record, **options) for record in as_records(given))


def saved(content, **options):
    def save(path, given):
        path.write_text(content(given))
        return path, options

    return save


def parquet(path, given):
    pyarrow.parquet.write_table(pyarrow.table({"text": given, "other": given}), path)
    return path, {}


SOURCES = {
    "lines": saved("\r\n".join),
    "paragraphs": saved("\n \n".join, text_unit="paragraph"),
    "escaped JSON Lines": saved(json_lines),
    "JSON Lines": saved(lambda given: json_lines(given, ensure_ascii=False)),
    "array": saved(lambda given: json.dumps(as_records(given), indent=1)),
    "strings": saved(json.dumps),
    "Parquet": parquet,
    "dicts": lambda _, given: (as_records(given), {}),
    "generator": lambda _, given: (iter(given), {}),
}


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_of_plain_text(made, tmp_path, source):
    given, options = SOURCES[source](tmp_path / "input", AROUND)
    assert texts(made(given, "bytes", **options)) == [f"{text}$" for text in AROUND]
    too_long = ["first", LONG * 4, "last"]
    given, options = SOURCES[source](tmp_path / "input", too_long)
    with pytest.raises(ShardError, match=r"(line|row|record) \d+: .*268,435,456 for one plain"):
        made(given, "bytes", **options)
    if source not in ("array", "strings"):
        given, options = SOURCES[source](tmp_path / "input", too_long)
        assert texts(made(given, "bytes", skip_bad=True, **options)) == ["first$", "last$"]


@pytest.mark.usefixtures("small_limits")
def test_a_whole_file_loses_only_its_outer_line_breaks(made, tmp_path):
    text = f"{LONG}\n\n\n".join(["a", "\n" * 333, "b"])
    (path := tmp_path / "a.txt").write_text("\n" * 222 + text + "\n" * 222)
    assert texts(made(path, "bytes", text_unit="file")) == [f"{text}$"]


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    ("line", "options", "cause"),
    [
        ('{"text": "~"', {}, "cut short"),
        ('{"text": "~"} 1', {}, "more follows"),
        (r'{"text": "~\u12 and so on, and so on"}', {}, "not valid JSON"),
        ('{"text": "~\udcff"}', {}, "not valid Unicode"),
        ('{"text": "~", "html": "~"}', {}, "longer than the limit"),
        ('{"prompt": "~", "completion": "a"}', {}, "longer than the limit"),
        ('{"text": "a", "n": "~"}', {"keep": "n"}, "longer than the limit"),
        ('{"text": "a", "n": "~"}', {"id_key": "n"}, "longer than the limit"),
    ],
)
def test_no_long_text_is_cut_or_replaced_without_a_word(made, tmp_path, line, options, cause):
    content = '{"text": "a", "n": "b"}\n' + line.replace("~", "x" * 5000)
    (path := tmp_path / "a.jsonl").write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(ShardError, match=f"line 2: .*{cause}"):
        made(path, "bytes", **options)


@pytest.mark.usefixtures("small_limits")
def test_a_long_column_that_is_not_used_and_half_of_a_character(made, tmp_path, capsys):
    given = [{"text": "a", "html": LONG}, {"text": LONG + "\ud83d"}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, given)))
    assert texts(made(path, "bytes")) == ["a$", f"{LONG}\ufffd$"]
    assert "1 record(s) had half of a character" in capsys.readouterr().err


@pytest.mark.parametrize("split", [None, True, False])
def test_special_tokens_count_as_in_a_short_text(made, request, split):
    body = "Rain falls. " * 700
    frames = ["~", "~</s>\n", "<s>~</s>~</s>", "~</s>~", "x" * 99 + "</s>~</s>"]
    given = [{"text": "a"}] * 50 + [{"text": frame.replace("~", body)} for frame in frames]
    tokenizer = byte_tokenizer(adds_bos=True)
    expected = documents(made(given, tokenizer, split_special=split))
    request.getfixturevalue("small_limits")
    assert documents(made(given, tokenizer, split_special=split)) == expected


@pytest.mark.parametrize("fast", [False, True])
def test_a_real_tokenizer_gives_the_ids_of_the_whole(made, tokenizers, small_limits, fast):
    gpt2, folder = tokenizers(GPT2)
    given = [LONG, LONG[:1500]]
    expected = [[*ids, gpt2.eos_token_id] for ids in gpt2(given)["input_ids"]]
    assert documents(made(iter(given), folder, fast=fast)) == expected


def test_past_the_real_limit_of_other_records(made, tmp_path):
    text = "word 🎉 " * (2**24 // 7 + 9)
    (path := tmp_path / "a.jsonl").write_text(json_lines(["a", text], ensure_ascii=False))
    found = np.asarray(made(path, "bytes").document(1), np.uint8)
    assert found.tobytes() == text.encode() + b"\xff"
