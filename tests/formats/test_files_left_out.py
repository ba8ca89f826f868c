"""No file is left out, read twice or taken for tokens without a word."""

import struct

import numpy as np
import pytest

from support import shards
from support.helpers import cli, documents, weights
from tokenfeed import Corpus, ShardError


def names(corpus):
    return [shard.path.name for shard in corpus.shards]


def text_like(count=20_000, highest=50_000):
    """Ids at about the frequencies of real text. The id 0 is rare."""
    return (highest ** np.random.default_rng(count).random(count)).astype(np.int64)


def test_text_is_read_if_each_byte_is_declared_a_token(tmp_path):
    paths = [tmp_path / name for name in ("a.bin", "b.txt", "c.md")]
    for path in [*paths, script := tmp_path / "d.py"]:
        path.write_bytes(b"text")
    options = dict(format="raw", dtype="uint8")
    assert names(Corpus(paths, **options)) == ["a.bin", "b.txt", "c.md"]
    assert names(Corpus(tmp_path / "[b-d].*", **options)) == ["b.txt", "c.md"]
    with pytest.raises(ShardError, match=r"2 file.*b\.txt.*ends in \*\.bin"):
        Corpus(tmp_path, **options)
    with pytest.raises(ShardError, match=r"d\.py: by its name this is no shard"):
        Corpus([paths[0], script], **options)
    with pytest.raises(ShardError, match=r"b\.txt: by its name this is no shard"):
        Corpus(paths, dtype="uint8")
    assert names(Corpus(tmp_path, dtype="uint8")) == ["a.bin"]


def test_a_named_file_that_is_left_out_belongs_to_a_shard_or_is_an_error(tmp_path):
    shards.llmc(tmp_path / "a.bin", [5, 2])
    for name in ("README.md", "a.bin.sha256", "meta.pkl"):
        (tmp_path / name).write_text("about")
    assert names(Corpus(sorted(tmp_path.iterdir()))) == ["a.bin"]
    (tmp_path / "b.txt").write_text("text")
    with pytest.raises(ShardError, match=r"b\.txt: by its name this is no shard"):
        Corpus(sorted(tmp_path.iterdir()))


def test_a_companion_whose_shard_is_missing(tmp_path):
    for name in "ab":
        shards.dolma(tmp_path / f"{name}.npy", [[5, 2]])
    (tmp_path / "b.npy").unlink()
    with pytest.raises(ShardError, match=r"b\.csv\.gz: .*belongs to none"):
        Corpus(tmp_path)
    with pytest.raises(ShardError, match=r"b\.npy: this shard is missing, though .*b\.csv\.gz"):
        Corpus(tmp_path / "*.npy")


@pytest.mark.parametrize("format", ["raw", None])
def test_a_shard_is_not_taken_for_a_mask(tmp_path, format):
    shards.raw(tmp_path / "a.bin", [5, 6])
    shards.raw(tmp_path / "unmasked_1.bin", [0] * 9)
    shards.raw(tmp_path / "mask_task.bin", [0] * 5000 + [7, 0] * 5000)
    assert len(Corpus(tmp_path, format=format, dtype="uint16").shards) == 3
    shards.raw(tmp_path / "is_masked.bin", [0, 1], "uint8")
    with pytest.raises(ShardError, match=r"is_masked\.bin: this looks like a loss mask"):
        Corpus(tmp_path, format=format, dtype="uint16")
    assert len(Corpus(tmp_path, format=format, dtype="uint16", label_masks=()).shards) == 3


def test_a_link_that_leads_to_the_same_files_again(tmp_path):
    (folder := tmp_path / "data" / "v2").mkdir(parents=True)
    path = shards.llmc(folder / "a.bin", [5, 2])
    (folder / "a.txt").write_text("text")
    (tmp_path / "data" / "latest").symlink_to("v2")
    twice = r"latest/a\.\w+ and .*v2/a\.\w+ are the same file"
    with pytest.raises(ShardError, match=twice):
        Corpus(tmp_path / "data" / "**" / "*.bin")
    assert Corpus([path, path]).num_tokens == 4
    path.unlink()
    with pytest.raises(ShardError, match=twice):
        cli("prepare", tmp_path / "data", "--out", tmp_path / "out", "--tokenizer", "bytes")


def test_gpt_neoxs_labels(tmp_path):
    shards.megatron(tokens := tmp_path / "chat_document", [[5, 6, 7, 2], [8, 2]])
    shards.megatron(tmp_path / "chat_label_document", [[-100, -100, 7, 2], [-100, 2]], "int32")
    labels = tmp_path / "chat_label_document.bin"
    with pytest.raises(ShardError, match=r"chat_label_document\.bin: .*labels.*label_masks"):
        Corpus(tmp_path)
    with pytest.raises(ShardError, match=r"labels of GPT-NeoX's .* label_masks=\(\)"):
        Corpus(tokens)
    assert weights(Corpus(tokens, label_masks=())) == [[1, 1, 1], [1]]
    for paths in (tokens, tmp_path):
        corpus = Corpus(paths, label_masks=labels)
        assert (documents(corpus), weights(corpus)) == ([[5, 6, 7, 2], [8, 2]], [[0, 1, 1], [1]])


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize(
    ("header", "trailer", "seen"),
    [
        (b"TOKS" + struct.pack("<I", 20_000), b"", "a header"),
        (struct.pack("<IIQ", 0x9E3779B9, 1, 20_000), b"", "a header"),
        (b"", b'{"count": 20000}', "a trailer"),
        (b"PACK", struct.pack("<Q", 20_000) + b"DONE", "a header and a trailer"),
    ],
)
def test_another_tools_container(tmp_path, dtype, header, trailer, seen):
    (path := tmp_path / "a.bin").write_bytes(header + text_like().astype(dtype).tobytes() + trailer)
    with pytest.raises(ShardError, match=f"seems to have {seen} of another format") as error:
        Corpus(path)
    assert "dtype" not in str(error.value).replace(str(path), "")
    with pytest.raises(ShardError, match=f"seems to have {seen}, unlike the {dtype} tokens"):
        Corpus(path, dtype=dtype)
    assert Corpus(path, dtype=dtype, format="raw").num_tokens > 20_000


@pytest.mark.parametrize(
    ("dtype", "highest"), [("uint8", 33), ("uint16", 50_000), ("uint32", 200_000)]
)
def test_bare_tokens_are_not_taken_for_a_container(tmp_path, dtype, highest):
    for count in range(2000, 2100):
        padding = [0] * 40 * (count % 2)
        path = shards.raw(tmp_path / f"{count}.bin", [*text_like(count, highest), *padding], dtype)
        assert Corpus(path, dtype=dtype).num_tokens == count + len(padding)


@shards.needs_samples
def test_real_text_is_not_taken_for_a_container(tmp_path):
    tokens = np.fromfile(shards.SHARED / "data/shards/tiny_shakespeare_train.bin", "uint16")
    for start in range(0, 250_000, 163):
        tokens[start : start + 50_000].tofile(path := tmp_path / "a.bin")
        assert Corpus(path, dtype="uint16").num_tokens == 50_000
