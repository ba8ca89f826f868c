import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from support import shards
from support.helpers import documents, rows
from tokenfeed import Corpus, ShardError
from tokenfeed._formats import registry
from tokenfeed._formats.format import Format

TOKENS = [5, 100, 2, 7, 2, 9]
INTEGER_TYPES = list(shards.MEGATRON_CODES)


def contents(corpus):
    return corpus.shards[0].format, corpus.dtype.name, corpus.tokens(0, corpus.num_tokens).tolist()


def refused(path, cause, **options):
    with pytest.raises(ShardError, match=cause) as raised:
        Corpus(path, **options)
    assert str(path).removesuffix(".bin") in str(raised.value)


def resize(path, change):
    os.truncate(path, os.path.getsize(path) + change)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_llmc_width_comes_from_the_magic_and_size(tmp_path, dtype, io):
    path = shards.llmc(tmp_path / "a.bin", TOKENS, dtype)
    assert contents(Corpus(path, io=io)) == ("llmc", dtype, TOKENS)


@pytest.mark.parametrize("dtype", INTEGER_TYPES)
def test_every_integer_type_is_read_in_every_format(tmp_path, dtype, io):
    np.save(tmp_path / "a.npy", np.array(TOKENS, dtype).reshape(2, 3))
    assert contents(Corpus(tmp_path / "a.npy", io=io)) == ("npy", dtype, TOKENS)
    prefix = shards.megatron(tmp_path / "b", [TOKENS], dtype)
    assert contents(Corpus(prefix, io=io)) == ("megatron", dtype, TOKENS)
    path = shards.raw(tmp_path / "c.npy", TOKENS, dtype)
    assert contents(Corpus(path, dtype=dtype, io=io)) == ("raw", dtype, TOKENS)


@pytest.mark.parametrize("dtype", ["uint16", "<u2", np.uint16, np.dtype("uint16"), torch.uint16])
def test_dtype_may_be_spelt_many_ways(tmp_path, dtype):
    assert Corpus(shards.raw(tmp_path / "a.bin", TOKENS), dtype=dtype).dtype == np.uint16


@pytest.mark.parametrize("dtype", [None, "uint16"])
@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"magic": 20240521}, "magic number is 20240521"),
        ({"magic": 20240326}, "magic number is 20240326"),
        ({"version": 2}, "version 2"),
        ({"magic": 20240801}, "goes with version 7"),
        ({"count": -1}, "negative"),
        ({"count": 2**31 - 1}, "cut short"),
        ({"count": 0}, "promises 0"),
    ],
)
def test_a_wrong_llmc_header_never_passes_for_tokens(tmp_path, header, cause, dtype):
    refused(shards.llmc(tmp_path / "a.bin", TOKENS, **header), cause, dtype=dtype)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
@pytest.mark.parametrize("change", [-1000, -2, -1, 1, 2])
def test_an_llmc_file_of_the_wrong_size_is_refused(tmp_path, dtype, change, io):
    resize(path := shards.llmc(tmp_path / "a.bin", TOKENS, dtype), change)
    refused(path, f"has {os.path.getsize(path):,}", io=io)
    refused(path, "cut short" if change < 0 else "added", dtype=dtype, io=io)


def test_a_wrong_width_is_refused(tmp_path):
    wide = shards.llmc(tmp_path / "wide.bin", TOKENS)
    refused(wide, "dtype is uint8, but this llmc shard holds uint16", dtype="uint8")
    refused(shards.raw(tmp_path / "odd.bin", TOKENS[:3]), "not a whole number", dtype="uint32")
    with pytest.raises(ShardError, match=r"narrow\.bin: it holds uint8 .*wide\.bin holds uint16"):
        Corpus([wide, shards.llmc(tmp_path / "narrow.bin", TOKENS, "uint8")])


@pytest.mark.parametrize(
    ("dtype", "vocabulary"),
    [("uint8", 33), ("uint16", 65), ("uint16", 50257), ("uint32", 128256), ("int64", 50257)],
)
def test_a_headerless_file_needs_dtype_and_the_error_suggests_it(tmp_path, dtype, vocabulary):
    tokens = np.random.default_rng(0).integers(0, vocabulary, 4096)
    refused(shards.raw(tmp_path / "a.bin", tokens, dtype), f'dtype="{dtype}"')


def test_wide_tokens_read_as_narrow_ones_are_refused(tmp_path):
    path = shards.raw(tmp_path / "a.bin", range(70000, 71000), "uint32")
    with pytest.raises(ShardError, match=r'look like uint32.*format="raw"'):
        Corpus(path, dtype="uint16")
    with pytest.warns(UserWarning, match="look like uint32"):
        assert Corpus(path, dtype="uint16", format="raw").num_tokens == 2000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"tokens"), "compressed"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04", "ZIP"),
        (struct.pack("<ii", 20240326, 3), "weights"),
        (struct.pack("<Q", 28) + b'{"w":{"data_offsets":[0,0]}}', "safetensors"),
        (struct.pack("<4I", 2, 16, 100, 2048), "litdata"),
        (b"PAR1", "tokenfeed convert"),
        (b"\xff\xff\xff\xff\x78\0\0\0\x10\0\0\0", "tokenfeed convert"),
    ],
)
def test_other_kinds_of_file_are_refused_unless_declared_raw(tmp_path, content, cause):
    (path := tmp_path / "a.bin").write_bytes(content.ljust(2048, b"x"))
    refused(path, cause, dtype="uint16")
    assert Corpus(path, format="raw", dtype="uint16").num_tokens == 1024


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("shape", [(), (0,), (6,), (1, 6), (1, 2, 3)])
def test_npy_versions_and_shapes(tmp_path, version, shape):
    array = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version)
    assert contents(Corpus(tmp_path / "a.npy")) == ("npy", "int32", array.ravel().tolist())


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros(4, "float32"), "'<f4'"),
        (np.zeros(4, ">u2"), "little-endian"),
        (np.zeros(4, bool), "b1"),
        (np.zeros(4, object), "integers"),
        (np.zeros(4, [("a", "u2")]), "structured"),
        (np.zeros((2, 3), "u2", order="F"), "Fortran"),
    ],
)
def test_npy_arrays_that_are_not_tokens_are_refused(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    refused(tmp_path / "a.npy", cause)


def test_npy_and_index_files_cut_anywhere_are_refused(tmp_path, io):
    np.save(npy := tmp_path / "a.npy", np.array(TOKENS, "uint16"))
    prefix = shards.megatron(tmp_path / "b", [[1, 2, 3], [4, 5]])
    for cut, path, shortest in [(npy, npy, 6), (tmp_path / "b.idx", prefix, 0)]:
        while os.path.getsize(cut) > shortest:
            resize(cut, -1)
            refused(path, "again", dtype="uint16", io=io)


def test_the_literal_bytes_of_a_megatron_index(tmp_path):
    (tmp_path / "a.idx").write_bytes(
        b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2)
    )
    shards.raw(tmp_path / "a.bin", [1, 2, 3, 4, 5])
    assert documents(Corpus(tmp_path / "a")) == [[1, 2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([0, 1, 2, 3, 4], [[1, 2], [3], [4]]),
        ([0, 3, 4], [[1, 2, 3], [4]]),
        ([0, 0, 1, 1, 4, 4], [[1, 2], [3, 4]]),
        ([0], [[1, 2], [3], [4]]),
    ],
    ids=["an empty sequence", "sentences", "empty documents", "none closed"],
)
def test_megatron_documents(tmp_path, entries, expected, io):
    prefix = shards.megatron(tmp_path / "a", [[1, 2], [], [3], [4]], documents=entries)
    assert documents(Corpus(prefix, io=io)) == expected


def test_a_large_megatron_index_of_sentences(tmp_path, io):
    random = np.random.default_rng(0)
    sequences = [[i] * length for i, length in enumerate(random.integers(1, 90, 5000))]
    entries = sorted({0, 5000, *random.integers(0, 5000, 700).tolist()})
    corpus = Corpus(shards.megatron(tmp_path / "a", sequences, documents=entries), io=io)
    assert [document[0] for document in documents(corpus)] == entries[:-1]


def test_megatron_modes_are_ignored(tmp_path):
    prefix = shards.megatron(tmp_path / "a", [[1, 2, 3], [4, 5]])
    resize(tmp_path / "a.idx", 2)
    assert documents(Corpus(prefix)) == [[1, 2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [(0, 0, "magic"), (9, 2, "version 2"), (17, 7, "code is 7"), (25, 255, "does not match")],
)
def test_a_wrong_megatron_header_is_refused(tmp_path, offset, value, cause):
    prefix = shards.megatron(tmp_path / "a", [[1, 2, 3], [4, 5]])
    index = bytearray((tmp_path / "a.idx").read_bytes())
    index[offset] = value
    (tmp_path / "a.idx").write_bytes(index)
    refused(prefix, cause)


@pytest.mark.parametrize("change", [-10, -2, 1, 2])
def test_megatron_data_of_the_wrong_size_is_refused(tmp_path, change):
    prefix = shards.megatron(tmp_path / "a", [[1, 2, 3], [4, 5]])
    resize(tmp_path / "a.bin", change)
    refused(prefix, "promises 10 bytes")


@pytest.mark.parametrize(
    "damage",
    [
        {"offsets": [0, 4, 10, 12]},
        {"offsets": [0, -6, 10, 12]},
        {"offsets": [0, 2**62, 10, 12]},
        {"lengths": [3, -2, 1, 1]},
        {"documents": [0, 3, 2, 4]},
        {"documents": [0, 9, 4]},
        {"documents": [0, -1, 4]},
        {"documents": [0, 5]},
        {"documents": [1, 4]},
    ],
)
def test_damage_inside_a_megatron_index_is_found_when_it_is_used(tmp_path, damage, io):
    prefix = shards.megatron(tmp_path / "a", [[1, 2, 3], [4, 5], [6], [7]], **damage)
    with pytest.raises(ShardError, match=r"a\.idx"):
        rows(Corpus(prefix, io=io), seq_len=4, packing="single")


def test_empty_shards_are_skipped(tmp_path):
    shards.llmc(tmp_path / "1.bin", [1, 2], "uint8")
    shards.llmc(tmp_path / "2.bin", [])
    shards.megatron(tmp_path / "4", [])
    shards.llmc(tmp_path / "5.bin", [3], "uint8")
    assert contents(Corpus(tmp_path)) == ("llmc", "uint8", [1, 2, 3])


@pytest.mark.parametrize(
    ("format", "cause"), [("llmc", "header takes 1,024 bytes"), ("npy", "NumPy's magic")]
)
def test_an_empty_file_lacks_the_header_of_a_stated_format(tmp_path, format, cause):
    (path := tmp_path / "a.bin").touch()
    refused(path, cause, format=format)


def test_a_shard_that_lost_its_header_does_not_pass_for_bare_tokens(tmp_path):
    shards.llmc(tmp_path / "t_0.bin", TOKENS)
    whole = shards.llmc(damaged := tmp_path / "t_1.bin", TOKENS * 99).read_bytes()
    for content in (bytes(3000), bytes(16) + whole[16:]):
        damaged.write_bytes(content)
        with pytest.raises(ShardError, match=r"t_1\.bin: it starts with zeros"):
            Corpus(tmp_path, dtype="uint16")
    damaged.write_bytes(whole[1024:])
    with pytest.warns(UserWarning, match=r"t_1\.bin: it is read as bare tokens"):
        Corpus(tmp_path, dtype="uint16")
    damaged.rename(tmp_path / "unrelated.bin")
    assert Corpus(tmp_path, dtype="uint16").num_tokens == 600


def test_an_empty_file_is_taken_for_a_failed_copy(tmp_path):
    shards.raw(tmp_path / "s1.bin", [5, 6, 7])
    (tmp_path / "s2.bin").touch()
    with pytest.raises(ShardError, match=r"s2\.bin: the file is empty"):
        Corpus(tmp_path, dtype="uint16")
    with pytest.warns(UserWarning, match=r"s2\.bin: the file is empty") as caught:
        assert Corpus(tmp_path, format="raw", dtype="uint16").num_tokens == 3
    assert len(caught) == 1


def test_a_new_format_is_one_class_in_the_registry(tmp_path, monkeypatch):
    class Counted(Format):
        """Bare tokens in X.cnt, and their number in X.cnt.txt."""

        name, parser, suffix = "counted", "raw", ".cnt"

        def describe(self, files):
            count = Path(source := files.path + ".txt").read_text()
            self.read_as_bare(files, int(count), source, self.dtype)

    monkeypatch.setattr(registry, "FORMATS", (*registry.FORMATS, Counted))
    (tmp_path / "a.cnt.txt").write_text("3")
    corpus = Corpus(shards.raw(tmp_path / "a.cnt", [5, 70000, 7], "uint32"))
    assert (corpus.shards[0].format, corpus.tokens(0, 3).tolist()) == ("counted", [5, 70000, 7])
