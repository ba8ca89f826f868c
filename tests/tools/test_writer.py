import gc
import hashlib
import json
import pickle
import shutil
import struct

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from support import shards
from support.helpers import contents_of, documents, rows, run_python, weights, written
from tokenfeed import ConfigError, Corpus, ShardError, Writer

FORMATS = ["megatron", "llmc", "raw"]
DOCUMENTS = [[5, 6, 2], [7], [2, 2, 9, 255, 8], [4, 2]]
FIRST = "tokenfeed-00000-00000"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_documents_come_back_as_given_with_no_options(tmp_path, format, dtype):
    corpus = written(tmp_path, *DOCUMENTS, [], dtype=dtype, format=format, shard_tokens=4, eos_id=2)
    assert [(s.format, s.num_tokens) for s in corpus.shards] == [(format, n) for n in (4, 5, 2)]
    for twin in (corpus, Corpus(tmp_path / "*"), pickle.loads(pickle.dumps(corpus))):
        assert (twin.dtype, documents(twin)) == (dtype, DOCUMENTS)


def test_the_files_are_those_that_other_tools_write(tmp_path):
    tokens = np.concatenate(DOCUMENTS)
    shards.megatron(tmp_path / "megatron", DOCUMENTS, "int32")
    shards.llmc(tmp_path / "llmc.bin", tokens, "uint32")
    shards.raw(tmp_path / "raw.bin", tokens, "uint32")
    for name in ("megatron.bin", "megatron.idx", "llmc.bin", "raw.bin"):
        format, suffix = name.split(".")
        written(
            folder := tmp_path / f"{format}_{suffix}", *DOCUMENTS, dtype="uint32", format=format
        )
        assert (folder / f"{FIRST}.{suffix}").read_bytes() == (tmp_path / name).read_bytes()


def test_the_manifest_has_counts_and_checksums(tmp_path):
    written(tmp_path, *DOCUMENTS, eos_id=2, vocab_size=300)
    files = contents_of(tmp_path)
    manifest = json.loads(files.pop("tokenfeed.json"))
    expected = dict(version=3, num_tokens=11, num_documents=4, eos_id=2, vocab_size=300)
    assert manifest.items() >= expected.items()
    assert manifest["shards"][0]["files"] == {
        name[-4:]: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
    }


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 0, 3, 2), (0, 3), (0, 1, 0)])
def test_weights_survive_in_any_mix(tmp_path, format, order, monkeypatch):
    monkeypatch.setattr("tokenfeed._write.writer._BUFFERED_DOCUMENTS", 1)
    given = [[None, [True, False, True], [0, 0.5, 3], [1, 1, 1]][i] for i in order]
    corpus = written(tmp_path, *(([5, 6, 7], each) for each in given), format=format)
    assert weights(corpus) == [(each or [1, 1, 1])[1:] for each in given]
    kept = [path.suffix for path in tmp_path.glob("*.[lw]*")]
    assert kept == ([".weights"] if 2 in order else [".loss"] if 1 in order else [])


def test_tokens_may_be_any_integer_sequence_and_are_copied(tmp_path):
    array = np.array([1, 2], "uint16")
    with Writer(tmp_path, dtype=torch.uint16) as writer:
        for tokens in (array, torch.tensor([1, 2]), range(1, 3), b"\1\2", np.arange(3)[:0:-1] % 3):
            writer.add(tokens, torch.ones(2, dtype=torch.bfloat16))
        array[:] = 9
    assert documents(Corpus(tmp_path)) == [[1, 2]] * 4 + [[2, 1]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1, 256],), "token 1 has id 256, but with dtype uint8"),
        (([-1],), "id -1"),
        ((np.array([2**63], "uint64"),), "id 9223372036854775808"),
        (([2**70],), "integer ids"),
        (([1.0],), "integer ids"),
        (([[1], [2]],), "flat"),
        (("text",), "integer ids"),
        (([1, 2], [1]), "one weight for each token"),
        (([1], [-100]), "negative"),
        (([1], [float("nan")]), "finite"),
        (([1], [1e60]), "finite"),
    ],
)
def test_a_bad_document_raises_and_leaves_the_writer_usable(tmp_path, arguments, cause):
    with Writer(tmp_path, dtype="uint8") as writer:
        writer.add([3])
        with pytest.raises(ConfigError, match=cause):
            writer.add(*arguments)
        writer.add([4])
    assert documents(Corpus(tmp_path)) == [[3], [4]]


@pytest.mark.parametrize(
    "options",
    [{"dtype": None}, {"dtype": "float32"}, {"format": "npy"}, {"shard_tokens": 0},
     {"eos_id": 2**16}, {"vocab_size": 0}, {"format": "llmc", "dtype": "int64"}],
)  # fmt: skip
def test_bad_options_make_no_folder(tmp_path, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Writer(tmp_path / "new", **{"dtype": "uint16", **options})
    assert not (tmp_path / "new").exists()


def test_vocab_size_holds_when_writing_and_reading(tmp_path):
    with pytest.raises(ConfigError, match="vocab_size=9"):
        written(tmp_path, [9], vocab_size=9)
    written(tmp_path, [8], vocab_size=9)
    shards.raw(tmp_path / f"{FIRST}.bin", [9])
    with pytest.raises(ShardError, match="outside vocab_size=9"):
        rows(Corpus(tmp_path), seq_len=1)


def test_a_shard_ends_before_its_count_would_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenfeed._write.series.MAX_INT32", 5)
    corpus = written(tmp_path / "a", *DOCUMENTS, format="llmc", shard_tokens=2**40)
    assert [shard.num_tokens for shard in corpus.shards] == [4, 5, 2]
    with pytest.raises(ConfigError, match="at most 5"):
        written(tmp_path / "b", [1] * 6)


def test_the_widest_ids_are_kept(tmp_path):
    assert documents(written(tmp_path, [2**32 - 1], dtype="uint32")) == [[2**32 - 1]]
    assert struct.unpack_from("B", (tmp_path / f"{FIRST}.idx").read_bytes(), 17) == (9,)


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_dataset_opens(tmp_path, format):
    assert written(tmp_path, format=format).num_tokens == 0


def test_nothing_is_ever_overwritten(tmp_path):
    written(tmp_path / "ours", [1])
    (tmp_path / "theirs").mkdir()
    shards.llmc(tmp_path / "theirs" / "a.bin", [1])
    with Writer(tmp_path / "busy", dtype="uint8"):
        for folder in tmp_path.iterdir():
            before = contents_of(folder)
            with pytest.raises(ShardError, match="never overwrites"):
                Writer(folder, dtype="uint8")
            assert contents_of(folder) == before


@pytest.mark.parametrize("format", FORMATS)
def test_an_unfinished_folder_is_never_a_dataset(tmp_path, format):
    with pytest.raises(ConfigError, match="id -1"):
        written(tmp_path, *[[1] * 2**17] * 5, [-1], format=format, shard_tokens=1)
    assert (tmp_path / f"{FIRST}.bin").exists()
    assert not list(tmp_path.glob(".*"))
    for paths in (tmp_path, tmp_path / "*.bin", tmp_path / f"{FIRST}.bin"):
        with pytest.raises(ShardError, match="the dataset is unfinished"):
            Corpus(paths, dtype="uint16", format=format)


def test_a_writer_that_is_never_closed_says_so(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        Writer(tmp_path, dtype="uint8").add([1])


@pytest.mark.usefixtures("no_bytecode")
def test_after_a_failed_write_the_dataset_cannot_be_finished(tmp_path):
    code = """
        import resource, signal, sys, pytest, tokenfeed
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        writer = tokenfeed.Writer(sys.argv[1], dtype="uint8")
        with pytest.raises(tokenfeed.ShardError, match="Make room"):
            writer.add([1] * 2**20)
        with pytest.raises(tokenfeed.ShardError, match="failed earlier"):
            writer.close()
    """
    run_python(code, tmp_path)
    assert contents_of(tmp_path) == {}


@pytest.mark.parametrize("format", FORMATS)
def test_any_missing_or_cut_file_is_refused(tmp_path, format):
    written(tmp_path, ([1, 2], [0, 1]), ([3, 4], [0, 0.5]), format=format, shard_tokens=2)
    for name, content in contents_of(tmp_path).items():
        (tmp_path / name).unlink()
        with pytest.raises(ShardError, match=name):
            Corpus(tmp_path)
        (tmp_path / name).write_bytes(content[:-2])
        with pytest.raises(ShardError, match=name):
            Corpus(tmp_path)
        (tmp_path / name).write_bytes(content)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 9}, "Upgrade"), ({"shards": []}, "damaged"), ({"dtype": "x"}, "damaged"),
     ({"dtype": "uint8"}, "say uint8"), ({"num_tokens": 1}, "damaged"), ({"shards": 3}, "damaged")],
)  # fmt: skip
def test_a_wrong_manifest_is_refused(tmp_path, change, cause):
    written(tmp_path, [1, 2])
    path = tmp_path / "tokenfeed.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ShardError, match=cause):
        Corpus(tmp_path)


def test_a_megatron_prefix_of_a_moved_dataset_keeps_its_weights(tmp_path):
    written(tmp_path / "a", ([1, 2, 3], [1, 0, 1]))
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert weights(Corpus(tmp_path / "b" / FIRST)) == [[0, 1]]


def test_an_unknown_argument_gives_one_error(tmp_path):
    with pytest.raises(TypeError, match="dtyp"):
        Writer(tmp_path, dtyp="uint16")
    gc.collect()  # An error in __del__ would fail this test.


def columns_in(folder):
    return [pq.read_table(path).to_pydict() for path in sorted(folder.glob("*.parquet"))]


def test_ids_and_columns_are_stored_for_each_document(tmp_path):
    with Writer(tmp_path, dtype="uint16") as writer:
        writer.add([1])
        writer.add([2], id="b", columns={"n": np.int8(3), "flag": torch.tensor(True)})
        writer.add([], id="left out", columns={"n": 0, "late": 1})
        writer.add([3], id=np.int64(7), columns={"n": torch.tensor(0.5), "late": np.str_("x")})
    assert [Corpus(tmp_path).document_id(i) for i in range(3)] == [None, "b", "7"]
    assert columns_in(tmp_path) == [
        {"n": [None, 3.0, 0.5], "flag": [None, True, None], "late": [None, None, "x"]}
    ]


def test_a_column_may_start_and_widen_late_in_a_shard(tmp_path):
    with Writer(tmp_path, dtype="uint16") as writer:
        for value in (values := [None] * 4096 + [3] * 4096 + [3.5]):
            writer.add([1], columns=value and {"n": value})
    assert columns_in(tmp_path) == [{"n": values}]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"columns": {"new": 1, "n": "1"}}, "'n' is text here, but was a whole number before"),
        ({"columns": {"n": np.zeros(2)}}, r"'n' is \[0.0, 0.0\], but a column holds only"),
        ({"columns": {"n": np.uint64(2**63)}}, "doesn't fit int64"),
        ({"columns": {"new": "\udc80"}}, "not valid Unicode"),
        ({"columns": {1: 1}}, "columns must be a dict of names"),
        ({"columns": ["n"]}, "columns must be a dict of names"),
        ({"id": 1.5}, "id must be a string or a whole number"),
    ],
)
def test_a_bad_id_or_column_stores_nothing_of_its_pair(tmp_path, keywords, message):
    with Writer(tmp_path, dtype="uint16") as writer:
        writer.add_pair([1, 2], [1, 3], 1, id="a", columns={"n": 1})
        with pytest.raises(ConfigError, match=message):
            writer.add_pair([4, 5], [4, 6], 1, **keywords)
    assert (Corpus(tmp_path).num_documents, Corpus(tmp_path).document_id(0)) == (1, "a")
    assert columns_in(tmp_path) == [{"n": [1]}]
