"""Reading files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import resource
import subprocess
import sys

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from support.helpers import TOKENFEED, cli, documents, weights
from support.preparing import assistant, call, user
from tokenfeed import ConfigError, Corpus, ShardError
from tokenfeed._storage import tables
from tokenfeed._tools.prepare import inputs, long_texts

TEXTS = ['Héllo, "world"; ok', "日本語 🎉\ttab", "a\u2028b\x85c"]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]


def as_csv(delimiter=",", rows=ROWS):
    writer = csv.DictWriter(
        text := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows=ROWS):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


FILES = {
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "array": json.dumps(ROWS) + "\n",
    "indented array": json.dumps(ROWS, indent=2) + "\n",
    "indented objects": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "strings": json.dumps(TEXTS) + "\n",
    "text": "\n".join(TEXTS) + "\n",
    **{f"csv {mark!r}": as_csv(mark) for mark in ",;\t|"},
    "excel": "sep=;\n" + as_csv(";") + ";\n",
    "spaced capitals": 'ID, Text\n0, "Héllo, ""world""; ok"\n1, {1}\n2, {2}\n'.format(*TEXTS),
    "titled": "Export\nMade by hand\n" + as_csv(),
    "one column": as_csv(rows=[{"text": text} for text in TEXTS]),
}
SAVINGS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE without BOM": lambda text: text.encode("utf-16-be"),
}
COMPRESSIONS = {
    "gzip in parts": lambda text: (
        gzip.compress(text.encode()[:9]) + gzip.compress(text.encode()[9:])
    ),
    "zstd in parts": lambda text: zstd(text.encode()[:9]) + zstd(text.encode()[9:]),
    "pzstd": lambda text: b"P*M\x18\4\0\0\0\0\0\0\0" + zstd(text.encode()),
    "gzip, padded": lambda text: gzip.compress(text.encode()) + bytes(512),
    "xz": lambda text: lzma.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
}


@pytest.fixture
def prepared(tmp_path):
    def prepare(content, *options, name="input", tokenizer="bytes"):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        prepare.printed = cli(
            "prepare", path, "--out", out, "--tokenizer", tokenizer, "--workers", 1, *options
        )
        return Corpus(out)

    return prepare


def texts(corpus):
    return [bytes(ids).removesuffix(b"\xff").decode() for ids in documents(corpus)]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("kind", FILES)
def test_every_way_of_saving_gives_the_same_tokens(prepared, kind, saving):
    assert texts(prepared(SAVINGS[saving](FILES[kind]))) == TEXTS


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("kind", ["jsonl", "indented array", "text", "titled"])
def test_every_compression_gives_the_same_tokens(prepared, kind, compression):
    assert texts(prepared(COMPRESSIONS[compression](FILES[kind]))) == TEXTS


@pytest.mark.parametrize("saving", ["CRLF", "CR", "BOM", "UTF-16", "no final newline"])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_file_may_be_cut_into_pieces_anywhere(prepared, monkeypatch, saving, size):
    monkeypatch.setattr(inputs, "PIECE_BYTES", size)
    assert texts(prepared(SAVINGS[saving](FILES["text"]))) == TEXTS
    with pytest.raises(ShardError, match="line 5: this is not valid JSON"):
        prepared(SAVINGS[saving](FILES["jsonl"] + "\n{\n"))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "“Héllo” €5"), ("Shift-JIS", "日本語の表"), ("utf-16-le", "é")],
)
@pytest.mark.parametrize("form", ["{}\r\n", "n;text\r\n1;{}", '{{"text": "{}"}}', '["{}"]'])
def test_a_named_encoding(prepared, encoding, text, form):
    content = form.format(text)
    for saved in (content.encode(encoding), content.encode("utf-8-sig"), content.encode("utf-16")):
        assert texts(prepared(saved, "--encoding", encoding)) == [text]


def test_an_encoding_is_never_guessed_and_a_wrong_one_is_refused(prepared):
    with pytest.raises(ShardError, match=r"line 2: .*not valid Unicode.*--encoding .*cp1252"):
        prepared("n,text\n1,A café nearby".encode("cp1252"))
    with pytest.raises(ShardError, match="input: this is UTF-8, which --encoding cp1252 would"):
        prepared("Plain ASCII.\n" * 9999 + "A café nearby", "--encoding", "windows-1252")
    with pytest.raises(ShardError, match=r"line 2: .*not valid Unicode at 'No \\udc81'"):
        prepared(b"A caf\xe9 nearby\nNo \x81 there", "--encoding", "cp1252")
    for name in ("excel", "base64", ""):
        with pytest.raises(ConfigError, match="Python doesn't know"):
            prepared("a", "--encoding", name)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
def test_content_and_not_the_name_says_how_a_file_is_compressed(prepared, compress):
    assert texts(prepared(compress(FILES["jsonl"].encode()), name="a.jsonl.zst")) == TEXTS


@pytest.mark.parametrize("compress", [gzip.compress, zstd, lzma.compress, bz2.compress])
def test_a_damaged_archive_is_an_error_that_names_the_file(prepared, compress):
    whole = compress("".join(f'{{"text": "{i}"}}\n' for i in range(9999)).encode())
    for damaged in (whole[:-9], whole[:20] + b"\xff" * 99 + whole[119:]):
        with pytest.raises(ShardError, match="input: it can't be decompressed"):
            prepared(damaged)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd])
def test_parquet(prepared, compress):
    assert texts(prepared(compress(as_parquet()))) == TEXTS


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(
    "fasta", [">a\nMYDSN\n>b\nLJ\n", ";note\n>a x\nmy\nds n*\n>empty\n>b\nlj\n*\n"]
)
def test_fasta(prepared, fasta, saving):
    corpus = prepared(SAVINGS[saving](fasta), tokenizer="esm2")
    assert (corpus.dtype, documents(corpus)) == ("uint8", [[0, 20, 19, 13, 8, 17, 2], [0, 4, 3, 2]])


def test_a_line_break_in_a_cell_is_the_same_from_windows(prepared):
    assert texts(prepared('text,n\r\n"a\r\n\r\nb",1\r\n')) == ["a\n\nb"]


@pytest.mark.parametrize(
    "lines",
    [["[1] A note", "[2] More"], ["{braces} here", "x"], ["> quoted text", "and a reply, too"],
     ["Well, yes", "Oh, no"], ["text", "more"], ["Home | Messages | Log out", "a | b | c"],
     ["Images, text, and audio are inputs.", "First, we load it, then we train."],
     ["> Be yourself", "Wilde", "> Know thyself", "Socrates"]],
)  # fmt: skip
def test_plain_text_is_not_mistaken_for_anything_else(prepared, lines):
    assert texts(prepared("\n".join(lines), name="a.txt")) == lines


@pytest.mark.parametrize(
    ("unit", "expected"), [("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\n\nc"])]
)
def test_text_units(prepared, unit, expected):
    assert texts(prepared("\r\na\r\n b\r\n\r\n\r\nc\r\n", "--text-unit", unit)) == expected


def test_cells_keep_their_space_and_tsv_may_have_no_quoting(prepared):
    assert texts(prepared('text,"a, b"\n x,1\n')) == [" x"]
    assert texts(prepared('n\ttext\n1\t"Hi\n2\tit is 5"\n', "--from", "tsv")) == ['"Hi', 'it is 5"']
    assert texts(prepared('text\ntext\n""\n')) == ["text"]
    assert all(words in prepared.printed for words in ("1 empty", "1 file(s) as csv"))


def test_a_large_array_is_read_across_blocks(prepared):
    expected = [f'{i} "é" ' * (i % 97 * 20) + "." for i in range(400)] + ["x" * 10**6]
    assert (
        texts(prepared(json.dumps([{"text": text, "n": 1.5e10} for text in expected]))) == expected
    )


@pytest.mark.parametrize("write", [json.dumps, lambda rows: as_csv(rows=rows), as_parquet])
def test_other_keys_are_listed_and_can_be_named(prepared, write):
    content = write([{"q": "ab", "a": "c"}, {"q": "d", "a": "ef"}])
    with pytest.raises(ShardError, match=r"keys found are 'q', 'a'.*--text-key"):
        prepared(content)
    assert texts(prepared(content, "--text-key", "a")) == ["c", "ef"]
    corpus = prepared(content, "--prompt-key", "q", "--completion-key", "a")
    assert (texts(corpus), weights(corpus)) == (["abc", "def"], [[0, 1, 1], [1, 1, 1]])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"text": "x"', "not valid JSON"),
        (b'{"text": 5}', "'text' is 5, not text"),
        (b'{"text": null}', "'text' is null"),
        (b'{"body": "x"}', "keys found are 'body'"),
        (b"[1]", "an object or a string"),
        (b'{"text": "caf\xe9"}', "not valid Unicode"),
        (b'{"prompt": "p", "chosen": "a", "rejected": "b"}', "preference pair"),
        (b'{"text": ' + b"[" * 10**5, "can't be read"),
        (b'{"prompt": "p", "completion": "' + b"x" * 2**24 + b'"}', "limit of 16,777,216"),
    ],
    ids=range(9),
)
def test_a_bad_record_stops_or_is_counted(prepared, bad, cause):
    content = b'{"text": "a"}\n\n' + bad + b'\n{"text": ""}\n{"text": "b"}'
    with pytest.raises(ShardError, match=f"input: line 3: .*{cause}.*--skip-bad"):
        prepared(content)
    assert texts(prepared(content, "--skip-bad")) == ["a", "b"]
    assert "1 bad records, 1 empty" in prepared.printed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"text": "a\n{"text": "b"}\n', "line 1: this is not valid JSON"),
        ('[{"text": "a"},\n{"text": b}]', "line 2: this is not valid JSON"),
        ('[{"text": "a"},\n{"text": "b"}', "line 2: .*the end of the file"),
        ('text,n\n"a\nb",1\nc,d,2\n', "line 4: the row has 3 cells"),
        ('text,n\na,1\n"b,2\nc,3\n', "line 3: the row's quotation marks"),
        ("text,text\na,b\n", "two columns"),
        (">a\nMK\n>b\nM1K\n>c\nMK\n", "line 3: .*'1'"),
        (as_parquet([{"text": "a"}, {"text": None}]), "row 2: 'text' is null"),
        (as_parquet()[:-9], "cut short"),
        (gzip.compress(FILES["jsonl"].encode())[:-9], "cut short"),
        (zstd(FILES["jsonl"].encode())[:-9], "cut short"),
        (bytes(range(1, 256)), "not UTF-8"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("\n", "no records"),
        (b"a" * 257 + b"ustar" + b"a" * 9999, "tar archive"),
        ("Review Text,Star Rating\nGood,5\n", "keys found are 'Review Text'"),
        ('{"text": ""}', "no documents"),
    ],
    ids=range(17),
)
def test_errors_name_the_file_the_place_and_the_cause(prepared, content, cause):
    with pytest.raises(ShardError, match=f"(input|out1): .*{cause}"):
        prepared(content)


@pytest.mark.parametrize(
    ("start", "options"),
    [('{"text": "', []), ('[{"text": "', []), ('text,n\n"', []), (">a\nMK\n", []),
     ("", ["--text-unit", "file"]), ("", ["--text-unit", "paragraph"])],
)  # fmt: skip
def test_a_huge_record_is_refused_before_its_end_is_read(prepared, monkeypatch, start, options):
    monkeypatch.setattr(long_texts, "MAX_PLAIN_CHARACTERS", 2**24 + 2**20)
    # Whatever reached the end of this file would fail there, for another cause.
    endless = gzip.compress(start.encode()) + gzip.compress(b"A" * 2**22) * 9 + b"\x1f\x8b"
    with pytest.raises(ShardError, match="limit of 16,777,216"):
        prepared(endless, *options)


@pytest.mark.parametrize(
    ("module", "extra", "options"),
    [("pyarrow", "text", {}), ("transformers", "prepare", {"tokenizer": "x"})],
)
def test_a_missing_extra_says_what_to_install(prepared, monkeypatch, module, extra, options):
    content = as_parquet()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"needs {module}.*tokenfeed\[{extra}\]"):
        prepared(content, **options)


def test_a_title_that_could_be_the_header_is_not_guessed_at(prepared):
    with pytest.raises(ShardError, match=r"'id', 'kind'.*If line 2 is the header, remove"):
        prepared("id,kind\n1,text\n2,image\n", name="a.csv")


def test_skipping_is_advised_only_if_it_would_leave_something(prepared):
    with pytest.raises(ShardError, match=r"line 1: .*--rejected-key\.$"):
        prepared('{"body": "a"}\n{"body": "b"}')
    with pytest.raises(ShardError, match=r"line 1: .*--skip-bad"):
        prepared('{"body": "a"}\n{"text": "b"}')


@pytest.mark.parametrize("depth", [600, 980, 5000])
@pytest.mark.parametrize("form", ["[{}]", "{}"])
def test_deep_nesting_is_a_bad_record(prepared, depth, form):
    deep = '{"messages": [{"role": "tool", "content": ' + "[" * depth + "]" * depth + "}, 1]}"
    with pytest.raises(ShardError, match="input: line 1: "):
        prepared(form.format(deep))


@pytest.mark.parametrize("kind", [pyarrow.dictionary("int32", "string"), pyarrow.string_view()])
def test_rows_that_share_their_texts_count_only_their_own(made, tmp_path, kind):
    """The survey has to see more than two labels, to know that they are not flags."""
    prompts = pyarrow.array([f"{i:01000}" for i in range(18_000)]).cast(kind)
    columns = dict(prompt=prompts, completion=["a"] * 18_000, label=[0, 1, 2] * 6000)
    with pyarrow.ipc.new_file(tmp_path / "a", (table := pyarrow.table(columns)).schema) as file:
        file.write(table)
    assert made(tmp_path / "a", "bytes", limit=300).num_documents == 300


def test_two_columns_of_one_name(prepared):
    table = pyarrow.table([["a"], ["b"]], names=["text", "text"])
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    with pytest.raises(ShardError, match="input: two columns are named 'text'"):
        prepared(file.getvalue())


def test_large_rows_of_a_table_are_read_a_few_at_a_time(tmp_path):
    (tmp_path / "a").write_bytes(as_parquet([{"text": f"{i:02}" * 2**19} for i in range(20)]))
    with open(tmp_path / "a", "rb") as file:
        sizes = [batch.num_rows for _, batch in tables.Table("a", file).batches(["text"])]
    assert (sum(sizes), max(sizes)) == (20, 3)


@pytest.mark.usefixtures("no_bytecode")
def test_lack_of_room_or_memory_is_not_blamed_on_the_input(tmp_path, monkeypatch):
    (path := tmp_path / "a.parquet.gz").write_bytes(gzip.compress(as_parquet()))
    done = subprocess.run(
        [TOKENFEED, "prepare", path, "--out", tmp_path / "out", "--tokenizer", "bytes"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)),
        capture_output=True,
        text=True,
    )
    assert "TMPDIR names): cannot be written (File too large). Make room" in done.stderr

    def exhausted(*_, **__):
        raise pyarrow.ArrowMemoryError

    monkeypatch.setattr(pyarrow.parquet, "ParquetFile", exhausted)
    with pytest.raises(MemoryError, match=r"a\.parquet\.gz: memory ran out"):
        cli("prepare", path, "--out", tmp_path / "out", "--tokenizer", "bytes")


HI = [user('It\'s "hi"} {.\n'), assistant("Yes?")]
CALLING = [HI[0], assistant("", tool_calls=[call("f", {"a": 1}), call("g", {"b": "x"})])]


def through_a_table(rows):
    return pandas.read_parquet(io.BytesIO(as_parquet(rows))).to_csv()


@pytest.mark.parametrize(
    "write",
    [
        lambda chats: "".join(json.dumps(chat) + "\n" for chat in chats),
        lambda chats: "".join(json.dumps(chat, indent=1) for chat in chats),
        json.dumps,
        lambda chats: json.dumps({"data": [{"messages": chat} for chat in chats]}),
        lambda chats: json.dumps({"version": [1], "data": chats, "n": 2}, indent=2),
        lambda chats: pandas.DataFrame({"messages": chats}).to_json(orient="table"),
        lambda chats: pandas.DataFrame({"messages": chats}).to_csv(),
        lambda chats: (
            pandas.DataFrame(chats, columns=["prompt", "completion"])
            .assign(prompt=[c[:1] for c in chats])
            .to_csv()
        ),
        lambda chats: json.dumps({"conversations": [{"messages": chat} for chat in chats]}),
        lambda chats: pandas.DataFrame(
            [(c[:1], c[1:]) for c in chats], columns=["prompt", "completion"]
        ).to_csv(),
        lambda chats: through_a_table([{"messages": chat} for chat in chats]).replace(
            ": 1.0", ": 1"
        ),
    ],
    ids=[
        "lines",
        "spread",
        "array",
        "data",
        "data and more",
        "to_json",
        "to_csv",
        "one message",
        "conversations",
        "two cells",
        "NumPy",
    ],
)
def test_every_way_of_saving_chats(made, tmp_path, write):
    chats = [HI, CALLING, [user("a"), assistant("b")]]
    (path := tmp_path / "input").write_text(write(chats))
    assert documents(made(path)) == documents(made([{"messages": chat} for chat in chats]))


def test_a_wrapper_may_be_longer_than_a_record(prepared):
    rows = ["x" * 2**20] * 17
    assert texts(prepared(json.dumps({"data": [{"text": row} for row in rows]}))) == rows
    assert texts(prepared('{"data": ["a", "b"]}')) == ["a", "b"]
    assert texts(prepared('{"data": [{"text": "a"}], "text": "b"}')) == ["b"]
    with pytest.raises(ShardError, match='"test" is a second list'):
        prepared('{"train": [{"text": "a"}], "test": [{"text": "b"}]}')
    with pytest.raises(ShardError, match=r"orient='records'\)\.$"):
        prepared(pandas.DataFrame({"messages": [HI]}).to_json())
    with pytest.raises(ShardError, match="line 2: more follows"):
        prepared('{"data": ["Hi.", "Yes?"]}\n' * 2)


def test_half_of_a_character_is_replaced_and_counted(prepared, made):
    lines = [r'"a\ud83d"', r'"\ude00\uD83D\uDE00"', r'"\\ud83d"']
    assert texts(prepared("\n".join(lines), name="a.jsonl")) == ["a\ufffd", "\ufffd😀", r"\ud83d"]
    assert "2 record(s) had half of a character" in prepared.printed
    assert texts(made({"text": "é\ud83d"}, "bytes")) == ["é\ufffd"]


def test_numbers_and_other_usual_names(prepared):
    lines = '{"prompt": "a", "completion": 4}\n{"prompt": 1, "response": 2.50}'
    assert texts(prepared(lines)) == ["a4", "12.50"]
    assert texts(prepared(as_parquet([{"prompt": "a", "completion": 4}]))) == ["a4"]


@pytest.mark.parametrize(
    "second", ["completion,prompt", "\ufeffCompletion,Prompt", "id,response,prompt"]
)
def test_two_files_that_were_joined(prepared, second):
    first = "prompt,completion\nq,a\n"
    assert texts(prepared(first + "Prompt,Completion\nr,b\n")) == ["qa", "rb"]
    with pytest.raises(ShardError, match="line 3: this is a second header"):
        prepared(f"{first}{second}\nb,r\n", "--skip-bad")
