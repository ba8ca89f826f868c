import os
import shutil

import numpy as np
import pytest

from support import shards
from support.helpers import cli, contents_of, documents, geometry, plain, take
from tokenfeed import ConfigError, Corpus, Loader
from tokenfeed._tools import synthetic


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    tokens = synthetic.documents(30_000, mean_length=40, vocab_size=30)
    for i, part in enumerate(np.split(tokens, [7, 9000, 9000, 20_001])):
        shards.llmc(folder / f"{i}.bin", part)
    return folder


def overwrite(path, at, data):
    """In a way that the file's size and time don't show."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize("rule", [{"eos_id": 2}, {"bos_id": 2}, {"bos_id": 0}])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_an_index_changes_neither_the_stream_nor_the_state(folder, packing, rule, elsewhere, io):
    def loader(**options):
        with geometry(64, 4000):
            corpus = Corpus(folder, io=io, **rule, **options).split(1, 4)[1]
            rows = dict(packing=packing, isolate=True, shuffle=True, predict_bos=False)
            return Loader(corpus, seq_len=64, batch_size=16, **rows)

    before, scanned = contents_of(folder), loader()
    take(scanned, 3)
    where = {"index_dir": folder.parent / "indexes"} if elsewhere else {}
    assert "5 indexed" in cli(
        "index", folder, "--eos-id", 2, *(["--index-dir", *where.values()] if where else [])
    )
    assert (contents_of(folder) == before) == elsewhere
    indexed = loader(**where)
    indexed.load_state_dict(scanned.state_dict())
    rest = list(map(plain, iter(scanned.__next__, None)))
    assert (len(rest) > 15, list(map(plain, indexed))) == (True, rest)


def test_the_index_is_what_is_read_and_verify_checks_it(folder):
    cli("index", folder, "--eos-id", 2)
    assert "5 up to date" in cli("index", folder, "--eos-id", 2)
    count = Corpus(folder, eos_id=2).num_documents
    overwrite(folder / "1.bin", 4000, b"\2\0" * 20)
    assert Corpus(folder, eos_id=2).num_documents == count
    assert "1.bin.tfidx: the index is damaged, or" in cli("verify", folder, status=1)


def test_an_index_in_another_folder_is_read(folder):
    cli("index", folder, "--eos-id", 2, "--index-dir", elsewhere := folder.parent / "indexes")
    count = Corpus(folder, eos_id=2).num_documents
    overwrite(folder / "1.bin", 4000, b"\2\0" * 20)
    assert Corpus(folder, eos_id=2, index_dir=elsewhere).num_documents == count
    assert Corpus(folder, eos_id=2).num_documents > count


@pytest.mark.parametrize(
    "spoil",
    [
        lambda at: shards.llmc(at / "1.bin", [2, 5] * 10),
        lambda at: (overwrite(at / "1.bin", 4000, b"\2\0" * 20), os.utime(at / "1.bin")),
        lambda at: overwrite(at / "1.bin", 19_000, b"\2\0" * 5),
        lambda at: os.truncate(at / "1.bin.tfidx", 72),
        lambda at: os.truncate(at / "1.bin.tfidx", 0),
        lambda at: overwrite(at / "1.bin.tfidx", 8, b"\2"),
        lambda at: shutil.copy(at / "3.bin.tfidx", at / "1.bin.tfidx"),
    ],
)
def test_an_unfit_index_is_left_out_with_a_warning(folder, spoil):
    cli("index", folder, "--eos-id", 2)
    spoil(folder)
    with pytest.warns(UserWarning, match=r"1\.bin: the index of 1 shard"):
        found = documents(Corpus(folder, eos_id=2))
    tokens = np.concatenate([np.fromfile(folder / f"{i}.bin", "u2", offset=1024) for i in range(5)])
    assert found == [
        part.tolist() for part in np.split(tokens, np.flatnonzero(tokens == 2)[:-1] + 1)
    ]
    assert "1 indexed, 4 up to date" in cli("index", folder, "--eos-id", 2)
    assert documents(Corpus(folder, eos_id=2)) == found


def test_an_index_of_another_width_is_not_used(tmp_path):
    path = shards.raw(tmp_path / "a.bin", [5, 2, 6, 2])
    cli("index", path, "--eos-id", 2, "--dtype", "uint8")
    assert documents(Corpus(path, dtype="uint16", eos_id=2)) == [[5, 2], [6, 2]]


def test_dolmas_table_is_not_read_once_indexed(tmp_path, monkeypatch):
    shards.dolma(tmp_path / "a.npy", [[1, 2], [3]])
    cli("index", tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr("gzip.open")
        assert documents(Corpus(tmp_path)) == [[1, 2], [3]]
    assert "no damage" in cli("verify", tmp_path)


def test_there_must_be_something_to_scan_for(folder, tmp_path):
    assert "1 store their own" in cli("index", shards.megatron(tmp_path / "a", [[1]]))
    with pytest.raises(ConfigError, match="--eos-id"):
        cli("index", folder)
