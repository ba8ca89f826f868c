"""Each fault ends in the right batches, or in an error that names the file and the cause."""

import bz2
import gzip
import json
import os
import shutil
import struct
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from support import shards
from support.helpers import contents_of, in_child, rows
from tokenfeed import Corpus, ShardError
from tokenfeed._formats.trees import find_data
from tokenfeed._storage.storage import LOCAL
from tokenfeed.compat import esm

TOKENS = [5, 6, 7, 2] * 300
SEQUENCES = [[5, 6, 7, 2]] * 300


def read(paths, io, **options):
    corpus = Corpus(paths, io=io, eos_id=2, **options)
    return rows(corpus, seq_len=4, batch_size=100, packing="single")


def resized(path, change):
    os.truncate(path, path.stat().st_size + change)


def with_index_header(path, *counts):
    shards.megatron(path.with_suffix(""), SEQUENCES)
    with path.with_suffix(".idx").open("r+b") as file:
        file.seek(18)
        file.write(struct.pack("<2q", *counts))


def with_entry(name, good, value):
    return lambda path: shards.megatron(
        path.with_suffix(""), SEQUENCES, **{name: [*good[:150], value, *good[151:]]}
    )


def as_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.add(path.with_name("a.bin"))


def as_safetensors(path):
    header = json.dumps({"__metadata__": {"notes": "x" * 5001}, "w": {"data_offsets": [0, 8]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(8))


OFFSETS = range(0, 2400, 8)
FAULTS = {
    "magic": (lambda p: shards.llmc(p, TOKENS, magic=1), "magic number is 1"),
    "version": (lambda p: shards.llmc(p, TOKENS, version=9), "version 9"),
    "cut short": (lambda p: resized(shards.llmc(p, TOKENS), -7), "cut short"),
    "extra bytes": (lambda p: resized(shards.llmc(p, TOKENS), 8), "extra bytes|added"),
    "web page": (lambda p: p.write_text("<!DOCTYPE html><h1>404</h1>\n"), "web page"),
    "untidy web page": (lambda p: p.write_text("\ufeff\r\n <HTML>é"), "web page"),
    "web page with a comment": (lambda p: p.write_text("<!-- é -->\n<html>"), "web page"),
    "error message": (lambda p: p.write_text("Entry not found\n"), "error message|no known magic"),
    "tar": (as_tar, "tar archive"),
    "bzip2": (lambda p: p.write_bytes(bz2.compress(bytes(2400))), "compressed"),
    "safetensors": (as_safetensors, "safetensors"),
    "LFS pointer": (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
    "gzip": (lambda p: p.write_bytes(gzip.compress(bytes(2400))), "compressed"),
    "weights": (lambda p: torch.save({"weight": torch.ones(99)}, p), "torch.save"),
    "old weights": (
        lambda p: torch.save(torch.ones(99), p, _use_new_zipfile_serialization=False),
        "torch.save",
    ),
    "mixed width": (lambda p: shards.llmc(p, TOKENS, "uint32"), "uint32"),
    "dangling link": (lambda p: p.symlink_to("gone"), "points to nothing"),
    "id": (lambda p: shards.llmc(p, [*TOKENS, 99, 2]), "id 99, outside vocab_size"),
    "negative count": (lambda p: with_index_header(p, -1, 301), "does not match"),
    "overflowing count": (lambda p: with_index_header(p, 300 + 2**62, 301), "does not match"),
    "negative length": (with_entry("lengths", [4] * 300, -4), "damaged"),
    "negative offset": (with_entry("offsets", OFFSETS, -8), "damaged"),
    "offset past the data": (with_entry("offsets", OFFSETS, 2**63 - 2), "damaged"),
    "document past the data": (with_entry("documents", range(301), 999), "damaged"),
}


@pytest.mark.parametrize("dtype", [None, "uint16"])
@pytest.mark.parametrize("fault", FAULTS)
@in_child
def test_a_bad_shard_among_good_ones(tmp_path, fault, dtype, io):
    spoil, cause = FAULTS[fault]
    shards.llmc(tmp_path / "a.bin", TOKENS)
    spoil(tmp_path / "bad.bin")
    with pytest.raises(ShardError, match=rf"bad\.(bin|idx): .*({cause})"):
        read(tmp_path, io, dtype=dtype, vocab_size=10)


@in_child
def test_no_match_and_a_wrong_width(tmp_path, io):
    with pytest.raises(ShardError, match=r"\*\.bin: no file"):
        read(tmp_path / "*.bin", io)
    with pytest.raises(ShardError, match=r"a\.bin: dtype is uint32"):
        read(shards.llmc(tmp_path / "a.bin", TOKENS), io, dtype="uint32")


@in_child
def test_empty_shards_and_odd_names(tmp_path, io):
    (folder := tmp_path / "my data [é]").mkdir()
    shards.llmc(folder / "a (1) [x].bin", TOKENS)
    shards.llmc(folder / "b empty.bin", [])
    shards.megatron(folder / "ç [0-9]*", SEQUENCES)
    assert read(folder, io) == read(sorted(folder.glob("*.bin")), io) == SEQUENCES * 2


@pytest.fixture
def public_folder():
    os.chmod(folder := tempfile.mkdtemp(), 0o755)
    yield Path(folder)
    os.chmod(folder, 0o755)
    for path in filter(Path.is_dir, Path(folder).iterdir()):
        path.chmod(0o755)
    shutil.rmtree(folder)


@pytest.mark.parametrize("closed", [None, "a.bin", "a.idx", "."])
@in_child
def test_a_read_only_folder_and_no_permission(public_folder, closed, io):
    shards.megatron(public_folder / "a", SEQUENCES)
    read(public_folder, io)  # So that all is imported while it still can be.
    before = contents_of(public_folder)
    public_folder.chmod(0o555)
    if closed:
        (public_folder / closed).chmod(0)
    if os.geteuid() == 0:
        os.setuid(65534)
    if closed:
        with pytest.raises(ShardError, match=f"{public_folder / closed}: .*Permission denied"):
            read(public_folder, io)
    else:
        assert (read(public_folder, io), contents_of(public_folder)) == (SEQUENCES, before)


@pytest.mark.parametrize("pattern", ["*/*.bin", "**/*.bin", "**", "*/0.bin", "b/0.bin"])
@pytest.mark.parametrize("cause", ["Permission denied", "points to nothing"])
@in_child
def test_a_glob_never_passes_over_a_folder(public_folder, pattern, cause):
    for name in ("a", "b", "lost+found"):
        (public_folder / name).mkdir(0 if "+" in name else 0o755)
    for name in "ab":
        shards.llmc(public_folder / name / "0.bin", TOKENS)
    if cause == "Permission denied":
        (public_folder / "b").chmod(0)
    else:
        shutil.rmtree(public_folder / "b")
        (public_folder / "b").symlink_to("unmounted")
    if os.geteuid() == 0:
        os.setuid(65534)
    for opening in (
        Corpus,
        lambda path: find_data(LOCAL, "INPUTS", path),
        lambda path: esm.DistributedDataLoader(path, 4, 0, 1),
    ):
        with pytest.raises(ShardError, match=f"/b: .*{cause}"):
            opening(public_folder / pattern)
    assert Corpus(public_folder / "[al]*" / "*.bin").num_tokens == len(TOKENS)


@in_child
def test_a_recursive_glob_must_list_each_folder_but_needs_no_log(public_folder):
    for name in "ab":
        (public_folder / name).mkdir()
        shards.llmc(public_folder / name / "0.bin", TOKENS)
    (public_folder / "a" / "debug.log").symlink_to("gone")
    assert Corpus(public_folder / "**" / "0.bin").num_tokens == 2 * len(TOKENS)
    (public_folder / "b").chmod(0o111)
    if os.geteuid() == 0:
        os.setuid(65534)
    assert Corpus(public_folder / "*" / "0.bin").num_tokens == 2 * len(TOKENS)
    with pytest.raises(ShardError, match=r"/b: .*Permission denied"):
        Corpus(public_folder / "**" / "0.bin")


@pytest.mark.parametrize("text", ["Not Found\n", '{\n\t"error": "Access denied"\n}\n\n'])
def test_short_messages_are_not_tokens_but_runs_of_a_printable_id_are(tmp_path, text):
    (path := tmp_path / "a.bin").write_text(text)
    with pytest.raises(ShardError, match="error message"):
        Corpus(path, dtype="uint16")
    np.full(5000, 32100, "u2").tofile(path)
    assert Corpus(path, dtype="uint16").num_tokens == 5000


@in_child
def test_absurd_headers_allocate_nothing(tmp_path, io):
    np.save(npy := tmp_path / "a.npy", np.zeros(3, "u2"))
    npy.write_bytes(npy.read_bytes().replace(b"(3,), }" + b" " * 18, b"(3000000000000000000,), }"))
    litpkds = tmp_path / "b.bin"
    litpkds.write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, 8, 2**63 + 1) + b"ab")
    for path in (npy, litpkds, shards.llmc(tmp_path / "c.bin", [1], count=2**31 - 1)):
        with pytest.raises(ShardError, match="cut short"):
            Corpus(path, io=io)
