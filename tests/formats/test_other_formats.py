"""Other tools' formats that are read in place."""

import gzip
import json
import os

import numpy as np
import pytest

from support import shards
from support.helpers import documents, rows, weights
from tokenfeed import ConfigError, Corpus, ShardError

DOCUMENTS = [[5, 6, 2], [7], [8, 2, 9, 2]]
MASK = [0, 1, 1, 1, 1, 0, 0, 1]
WEIGHTS = [[1, 1], [], [0, 0, 1]]


def described(corpus):
    return corpus.shards[0].format, corpus.dtype.name, documents(corpus)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
@pytest.mark.parametrize("format", [None, "fairseq"])
def test_fairseq(tmp_path, dtype, format, io):
    corpus = Corpus(shards.fairseq(tmp_path / "a", DOCUMENTS, dtype), format=format, io=io)
    assert described(corpus) == ("fairseq", dtype, DOCUMENTS)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("name", ["gpt2|{}", "Unknown Tokenizer|{0}|{0}", None])
def test_datatrove(tmp_path, dtype, name, io):
    shards.datatrove(tmp_path / "000_a.ds", DOCUMENTS, dtype, MASK, name)
    (tmp_path / "a.ds.metadata").write_text("gpt2|2\n999\n999 T")
    corpus = Corpus(tmp_path, io=io)
    assert described(corpus) == ("datatrove", dtype, DOCUMENTS)
    assert weights(corpus) == WEIGHTS


def test_datatrove_without_a_width_or_an_index(tmp_path):
    path = shards.datatrove(tmp_path / "a.ds", DOCUMENTS, name="gpt2")
    os.remove(f"{path}.index")
    assert documents(Corpus(path, eos_id=2)) == [[5, 6, 2], [7, 8, 2], [9, 2]]


@pytest.mark.parametrize("name", ["gpt2|{}", None])
@pytest.mark.parametrize("suffix", ["", ".index", ".loss"])
@pytest.mark.parametrize("change", [-8, -1, 8])
def test_datatrove_files_that_disagree_are_refused(tmp_path, name, suffix, change):
    path = shards.datatrove(tmp_path / "a.ds", DOCUMENTS, mask=MASK, name=name)
    os.truncate(f"{path}{suffix}", os.path.getsize(f"{path}{suffix}") + change)
    with pytest.raises(ShardError, match=r"a\.ds.*again"):
        Corpus(path)


@pytest.mark.parametrize("ends", [[4, 3, 8], [3, 2**40, 8], [9, 4, 8]])
def test_ends_out_of_order_are_found_when_used(tmp_path, ends, io):
    path = shards.datatrove(tmp_path / "a.ds", DOCUMENTS)
    shards.raw(tmp_path / "a.ds.index", ends, "uint64")
    with pytest.raises(ShardError, match=r"a\.ds\.index: entry"):
        documents(Corpus(path, io=io))


@pytest.mark.parametrize(("lost", "cause"), [("1.ds.loss", "no loss mask"), ("1.ds", "cannot be")])
def test_a_lost_file_is_never_a_silent_gap(tmp_path, lost, cause):
    for name in ("0.ds", "1.ds"):
        shards.datatrove(tmp_path / name, DOCUMENTS, mask=MASK)
    (tmp_path / lost).unlink()
    with pytest.raises(ShardError, match=rf"1\.ds: .*{cause}"):
        Corpus(tmp_path)


def test_a_mask_holds_only_zeros_and_ones(tmp_path):
    corpus = Corpus(shards.datatrove(tmp_path / "a.ds", DOCUMENTS, mask=[1, 1, 7, *MASK[3:]]))
    with pytest.raises(ShardError, match=r"a\.ds\.loss: token 2 has the weight 7"):
        weights(corpus)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_dolma(tmp_path, dtype, io):
    shards.dolma(tmp_path / "part-0-00000.npy", DOCUMENTS, dtype)
    assert described(Corpus(tmp_path, eos_id=2, io=io)) == ("dolma", dtype, DOCUMENTS)


def test_an_unshrunk_dolma_file_is_refused(tmp_path):
    os.truncate(path := shards.dolma(tmp_path / "a.npy", DOCUMENTS), 4096)
    for dtype in (None, "uint16"):
        with pytest.raises(ShardError, match=r"promises 8 .* left unfinished"):
            Corpus(path, dtype=dtype)


@pytest.mark.parametrize(
    "table", [gzip.compress(b"0,3\n4,8\n"), gzip.compress(b"0,3\n3,8\n")[:-9], b"0,8\n"]
)
def test_a_damaged_dolma_table_is_refused(tmp_path, table):
    path = shards.dolma(tmp_path / "a.npy", DOCUMENTS)
    (tmp_path / "a.csv.gz").write_bytes(table)
    with pytest.raises(ShardError, match=r"a\.csv\.gz"):
        Corpus(path)
    assert Corpus(path, format="raw", dtype="uint16").num_tokens == 8


@pytest.mark.parametrize(
    ("tokens", "mask"),
    [
        ("input_ids.npy", "label_mask.npy"),
        ("token_ids_part_0000.npy", "labels_mask_part_0000.npy"),
        ("part-0.npy", "part-0_mask.npy"),
    ],
)
@pytest.mark.parametrize("has_header", [False, True])
def test_label_masks_are_found_by_name(tmp_path, tokens, mask, has_header):
    shards.dolma(tmp_path / tokens, DOCUMENTS)
    if has_header:
        np.save(tmp_path / mask, np.array(MASK, bool))
    else:
        shards.raw(tmp_path / mask, MASK, bool)
    assert weights(Corpus(tmp_path)) == weights(Corpus(tmp_path / tokens)) == WEIGHTS


def test_label_masks_may_be_named_and_give_the_width(tmp_path):
    path = shards.raw(tmp_path / "a.npy", np.concatenate(DOCUMENTS), "uint32")
    mask = shards.raw(tmp_path / "other", MASK, bool)
    labels = rows(Corpus(path, label_masks=mask), "labels", seq_len=8)
    assert labels == [[-100, 6, 2, 7, 8, -100, -100, 2]]
    with pytest.raises(ConfigError, match="one mask for each shard"):
        Corpus(path, label_masks=[mask, mask])


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_litpkds_documents_run_across_files_and_the_fill_is_left_out(tmp_path, dtype, io):
    shards.litpkds(tmp_path / "a_0000000009.bin", [5, 6, 7, 2, 2], dtype)
    shards.litpkds(tmp_path / "a_0000000010.bin", [8, 2, 2, 2, 2], dtype)
    expected = [[5, 6, 7, 2], [2], [8, 2]]
    assert described(Corpus(tmp_path, eos_id=2, io=io)) == ("litpkds", dtype, expected)
    assert documents(Corpus(tmp_path, bos_id=2, io=io)) == [[5, 6, 7], [2], [2, 8]]
    assert Corpus(tmp_path).num_tokens == 10


def test_litpkds_fill_that_is_not_the_delimiter_is_refused(tmp_path):
    path = shards.litpkds(tmp_path / "a.bin", [5] + [1] * 2000)
    with pytest.raises(ShardError, match="2,000 copies of id 1"):
        Corpus(path, eos_id=2)
    with pytest.warns(UserWarning, match="2,000 copies of id 1"):
        assert Corpus(path, eos_id=2, format="litpkds").num_tokens == 2001


def test_litpkds_cut_anywhere_is_refused(tmp_path):
    path = shards.litpkds(tmp_path / "a.bin", [5, 6, 7])
    for size in range(29, 6, -1):
        os.truncate(path, size)
        with pytest.raises(ShardError, match="again"):
            Corpus(path, dtype="uint16")


def test_litdata_chunks_come_in_the_order_of_their_index(tmp_path, io):
    shards.litdata(
        tmp_path, {"chunk-1-0.bin": [[], *DOCUMENTS[:2]], "chunk-0-0.bin": DOCUMENTS[2:]}
    )
    assert described(Corpus(tmp_path, io=io)) == ("litdata", "int32", DOCUMENTS)
    assert documents(Corpus(tmp_path / "chunk-0-0.bin")) == DOCUMENTS[2:]


def test_damaged_litdata_chunks_are_refused(tmp_path):
    chunk = shards.litdata(tmp_path, {"chunk-0-0.bin": DOCUMENTS}) / "chunk-0-0.bin"
    whole = chunk.read_bytes()
    for damaged in (whole[:-4], b"\7" + whole[1:], whole[:8] + b"\1" + whole[9:]):
        chunk.write_bytes(damaged)
        with pytest.raises(ShardError, match=r"chunk-0-0\.bin"):
            documents(Corpus(tmp_path))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("index.json", {"version": 2, "shards": []}),
        ("state.json", {"_data_files": [], "_fingerprint": ""}),
        ("dataset_dict.json", {"splits": []}),
        (None, None),
    ],
)
def test_what_cannot_be_mapped_names_convert(tmp_path, name, content):
    if name is None:
        shards.litdata(tmp_path, {"chunk-0-0.bin": DOCUMENTS}, "PyTreeLoader")
    else:
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(ShardError, match="tokenfeed convert"):
        Corpus(tmp_path, dtype="int32")
