import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from support import shards
from support.helpers import cli, contents_of, documents, plain, weights, written
from support.token_tables import mds, table
from tokenfeed import Corpus, Loader, ShardError

DOCUMENTS = [[5, 6, 2], [7, 2], [8, 9, 300, 2]]


@pytest.fixture
def converted(tmp_path_factory):
    def convert(path, *options):
        cli("convert", path, "--out", out := tmp_path_factory.mktemp("out"), *options)
        return Corpus(out)

    return convert


@pytest.mark.parametrize("format", ["megatron", "llmc", "raw"])
@pytest.mark.parametrize(
    "write",
    [
        lambda at: shards.dolma(at / "a.npy", DOCUMENTS, "uint32"),
        lambda at: shards.datatrove(at / "a.ds", DOCUMENTS),
        lambda at: shards.fairseq(at / "a", DOCUMENTS, "int64"),
        lambda at: shards.litpkds(at / "a.bin", [*np.concatenate(DOCUMENTS), 2, 2]),
        lambda at: shards.litdata(at, {"chunk-0-0.bin": DOCUMENTS}),
        lambda at: shards.litdata(at, {"chunk-0-0.bin": DOCUMENTS}, "PyTreeLoader"),
        lambda at: table(at / "a.parquet", input_ids=DOCUMENTS, text=["a", "b", "c"]).parent,
        lambda at: table(at / "a.arrow", input_ids=[[], *DOCUMENTS]),
    ],
)
def test_any_format_to_any(tmp_path, converted, write, format):
    corpus = converted(write(tmp_path), "--format", format, "--eos-id", 2, "--shard-tokens", 5)
    assert [shard.format for shard in corpus.shards] == [format] * 2
    assert (corpus.dtype, documents(corpus)) == ("uint16", DOCUMENTS)


def test_weights_and_pairs_are_carried_over(tmp_path, converted):
    written(tmp_path / "a", ([1, 2, 70000], [1, 0.5, 0]), dtype="int64")
    corpus = converted(tmp_path / "a", "--format", "llmc")
    assert (documents(corpus), weights(corpus)) == ([[1, 2, 70000]], [[0.5, 0]])
    pairs = written(
        tmp_path / "b", *[([i, 2], [i, 3, 4], 1, (-i, 0)) for i in range(3)], shard_tokens=5
    )
    before, after = (
        plain(next(Loader(data, seq_len=3, batch_size=3, packing="single")))
        for data in (pairs, converted(tmp_path / "b", "--format", "raw"))
    )
    assert before == after


@pytest.mark.parametrize("format", ["megatron", "raw"])
def test_no_boundaries_are_made_up(tmp_path, converted, format):
    path = shards.raw(tmp_path / "a.bin", np.concatenate(DOCUMENTS))
    folder = converted(path, "--dtype", "uint16", "--format", format).shards[0].path.parent
    assert documents(Corpus(folder, eos_id=2)) == DOCUMENTS


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
def test_labels_become_a_mask_and_padding_is_removed(tmp_path, converted, name):
    path = table(
        tmp_path / name,
        input_ids=[[5, 6, 2, 0], [0, 0, 0, 0], [0, 7, 8, 2]],
        labels=[[-100, -100, 2, 0], [-100] * 4, [-100, 7, 8, 2]],
        attention_mask=[[1, 1, 1, 0], [0, 0, 0, 0], [0, 1, 1, 1]],
        completion_mask=[[True] * 4, [True] * 4, [True, True, True, False]],
    )
    corpus = converted(path)
    assert (documents(corpus), weights(corpus)) == ([[5, 6, 2], [7, 8, 2]], [[0, 1], [1, 0]])


def test_a_saved_dataset_keeps_the_order_of_its_state(tmp_path, converted):
    for name, part in [
        ("b.arrow", DOCUMENTS[:1]),
        ("a.arrow", DOCUMENTS[1:]),
        ("cache-1.arrow", [[1]]),
    ]:
        table(tmp_path / name, input_ids=part)
    files = [{"filename": "b.arrow"}, {"filename": "a.arrow"}]
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": files, "_fingerprint": ""}))
    assert documents(converted(tmp_path)) == DOCUMENTS
    assert sorted(documents(converted(tmp_path / "*"))) == DOCUMENTS


def test_tables_below_a_folder_of_shards_are_not_taken_for_it(tmp_path, converted):
    shards.megatron(tmp_path / "a", DOCUMENTS)
    (tmp_path / "old").mkdir()
    table(tmp_path / "old" / "a.parquet", input_ids=[[1]])
    assert documents(converted(tmp_path)) == DOCUMENTS


@pytest.mark.parametrize(
    "packing", [{"seq_lengths": [[3, 2], [4]]}, {"attention_mask": [[1, 1, 1, 2, 2], [1] * 4]}]
)
def test_packed_rows_are_taken_apart(tmp_path, converted, packing):
    rows = [DOCUMENTS[0] + DOCUMENTS[1], DOCUMENTS[2]]
    assert documents(converted(table(tmp_path / "a.arrow", input_ids=rows, **packing))) == DOCUMENTS


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"ids": [[1]]}, "columns are 'ids'.*--tokens-key"),
        ({"input_ids": [[1]] * 4 + [None]}, "row 5: 'input_ids' has a null"),
        ({"input_ids": [[1]] * 4 + [[-1]]}, "token 4 has id -1"),
        ({"input_ids": [[2**32]]}, "id 4294967296"),
        ({"input_ids": [[1.5]]}, "not integers"),
        ({"input_ids": [[1], [1, 2]], "labels": [[1], [2, -100]]}, "row 2: .*unshifted"),
        ({"input_ids": [[1], [1, 2]], "labels": [[1, 1], [2]]}, "row 1: 'labels' is not as long"),
        ({"input_ids": [[1]], "labels": [1]}, "an integer for each token"),
    ],
)
def test_a_bad_table_leaves_nothing_behind(tmp_path, columns, cause):
    path = table(tmp_path / "a.arrow", **columns)
    (out := tmp_path / "out").mkdir()
    with pytest.raises(ShardError, match=rf"a\.arrow: .*{cause}"):
        cli("convert", path, "--out", out, "--shard-tokens", 1)
    assert contents_of(out) == {}


def test_an_arrow_stream_cut_between_batches_is_refused(tmp_path, converted):
    path = table(tmp_path / "a.arrow", input_ids=DOCUMENTS)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ShardError, match="cut short"):
        converted(path)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("encoding", "header", "size"),
    [
        ("ndarray:int32:3", b"", 12),
        ("ndarray:int32", b"\5\3\0", None),
        ("ndarray", b"\x21\4\3", None),
        ("bytes", b"", None),
    ],
)
def test_mds(tmp_path, converted, encoding, header, size, compressed):
    rows = np.concatenate(DOCUMENTS).astype("<i4").reshape(3, 3)
    mds(tmp_path, encoding, [header + row.tobytes() for row in rows], size, compressed)
    options = ["--dtype", "int32"] if encoding == "bytes" else []
    assert documents(converted(tmp_path, *options)) == rows.tolist()
    assert documents(converted(tmp_path, *options, "--recut", "--eos-id", 2)) == DOCUMENTS
    assert documents(converted(tmp_path, *options, "--recut", "--bos-id", 5)) == [
        rows.ravel().tolist()
    ]


@pytest.mark.parametrize(
    ("encoding", "value", "cause"),
    [("bytes", b"1234", "--dtype"), ("ndarray:int32", b"\4\3abcd", "shape")],
)
def test_bad_mds(tmp_path, converted, encoding, value, cause):
    with pytest.raises(ShardError, match=rf"shard\.00000\.mds: .*{cause}"):
        converted(mds(tmp_path, encoding, [value]))


def test_a_folder_of_tables_and_shards_is_refused_with_one_of_each(tmp_path):
    (folder := tmp_path / "mixed").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[5, 2]]}), folder / "a.parquet")
    shards.llmc(folder / "b.bin", [6, 2])
    with pytest.raises(ShardError, match=r"several kinds, such as .*a\.parquet and .*b\.bin"):
        cli("convert", folder, "--out", tmp_path / "out")


@pytest.mark.parametrize(
    "marks",
    [
        {"seq_lens": [[3, 2], [4]]},
        {"doc_lens": [[3, 2, 0], [4, 0, 0]]},
        {"seq_start_id": [[0, 3], [0]]},
        {"cu_seqlens": [[0, 3, 5], [0, 4, -1]]},
        {"position_ids": [[0, 1, 2, 0, 1], [0, 1, 2, 3]]},
        {"segment_ids": [[1, 1, 1, 2, 2], [1, 1, 1, 1]]},
        {
            "seq_idx": [[0, 0, 0, 1, 1], [0, 0, 0, 0]],
            "sequence_id": [7, 8],
            "doc_ids": [[1, 2], [3]],
        },
    ],
    ids=lambda marks: next(iter(marks)),
)
def test_any_column_that_marks_packed_rows_counts(tmp_path, converted, marks):
    path = table(tmp_path / "a.parquet", input_ids=[[5, 6, 2, 7, 2], [8, 9, 300, 2]], **marks)
    assert documents(converted(path)) == DOCUMENTS


def test_nemos_mask_goes_with_the_targets(tmp_path, converted):
    packed = {"input_ids": [[5, 6, 7, 2, 8, 9, 2]], "seq_start_id": [[0, 4]]}
    corpus = converted(table(tmp_path / "a.parquet", loss_mask=[[0, 1, 1, 1, 1, 1, 0]], **packed))
    assert (documents(corpus), weights(corpus)) == ([[5, 6, 7, 2], [8, 9, 2]], [[0, 1, 1], [1, 1]])
    with pytest.raises(ShardError, match="row 1: 'seq_start_id' points past the end"):
        converted(table(tmp_path / "b.parquet", input_ids=[[5, 2]], seq_start_id=[[0, 3]]))


def test_a_mask_may_be_of_floats_if_they_are_zeros_and_ones(tmp_path, converted):
    path = table(tmp_path / "a.parquet", input_ids=[[5, 6, 2]], loss_mask=[[0.0, 0.0, 1.0]])
    assert weights(converted(path)) == [[0, 1]]
    with pytest.raises(ShardError, match=r"row 1: 'loss_mask' holds 0\.5"):
        converted(table(tmp_path / "b.parquet", input_ids=[[5, 2]], loss_mask=[[0, 0.5]]))


@pytest.mark.parametrize(
    ("numbers", "expected"), [([0, 0, 1, 1], [[5, 6, 7, 2]]), ([1, 1, 2, 0], [[5, 6], [7]])]
)
def test_segment_ids_may_be_berts_sentences_or_mark_padding(tmp_path, converted, numbers, expected):
    path = table(tmp_path / "a.parquet", input_ids=[[5, 6, 7, 2]], segment_ids=[numbers])
    assert documents(converted(path)) == expected


def test_an_id_beyond_uint16_may_come_after_whole_shards(tmp_path, converted):
    rows = [*DOCUMENTS, [2**16, 2]]
    corpus = converted(table(tmp_path / "a.parquet", input_ids=rows), "--shard-tokens", 1)
    assert (corpus.dtype, len(corpus.shards), documents(corpus)) == ("uint32", 4, rows)
