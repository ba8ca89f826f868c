import os
import pickle

import numpy as np
import pytest

from support import shards
from tokenfeed import ConfigError, Corpus, ShardError


def names(paths, **options):
    return [shard.path.name for shard in Corpus(paths, **options).shards]


@pytest.fixture
def folder(tmp_path):
    for number in (10, 2, 1):
        shards.llmc(tmp_path / f"s{number}.bin", [number])
    for companion in ("README", "meta.pkl", "prepare.py", "s1.csv.gz", ".hidden"):
        (tmp_path / companion).write_text("not tokens")
    np.save(tmp_path / "s_train_indexmap_9ns_8sl_1s_doc_idx.npy", np.arange(5))
    return tmp_path


def test_folders_and_globs_are_in_natural_order_without_companions(folder):
    for paths in (folder, folder / "*", f"{folder}/s*.bin", f"{folder}/**/*.bin"):
        assert names(paths) == ["s1.bin", "s2.bin", "s10.bin"]


def test_a_shells_expansion_has_no_companions_either(folder):
    assert names(sorted(folder.glob("[!.]*"))) == ["s1.bin", "s10.bin", "s2.bin"]


def test_masks_are_not_shards_and_one_that_is_not_applied_is_an_error(folder):
    shards.raw(folder / "s1_mask.bin", [1, 0, 1], "uint8")
    np.save(folder / "s-mask-0.npy", np.array([True, False]))
    for paths in (folder, sorted(folder.glob("s*"))):
        with pytest.raises(ShardError, match=r"s-mask-0\.npy: .* pass it as label_masks"):
            Corpus(paths)
        assert len(Corpus(paths, label_masks=()).shards) == 3


def test_no_shard_is_lost_to_its_name(tmp_path):
    expected = ["label_mask.bin", "license.bin", "manifest.bin", "no_mask.bin", "readme.bin"]
    paths = [shards.llmc(tmp_path / name, [5]) for name in expected]
    assert names(tmp_path) == names(paths) == expected


def test_a_list_keeps_its_order_and_its_repeats(folder):
    paths = [folder / "s10.bin", f"{folder}/s?.bin", folder / "s1.bin"]
    assert names(paths) == ["s10.bin", "s1.bin", "s2.bin", "s1.bin"]


@pytest.mark.parametrize("given", ["glob", "list", "pickle"])
def test_the_companions_of_many_shards_are_found_by_one_listing(tmp_path, monkeypatch, given):
    paths = [shards.datatrove(tmp_path / f"{i:03}.ds", [[i, 2], [2]]) for i in range(300)]
    pickled, asked = pickle.dumps(Corpus(paths)), []
    monkeypatch.setattr(os.path, "lexists", asked.append)
    corpus = (
        pickle.loads(pickled)
        if given == "pickle"
        else Corpus(paths if given == "list" else tmp_path / "*.ds")
    )
    assert (corpus.num_documents, corpus.document(598).tolist()) == (600, [299, 2])
    assert len(asked) < 15


def test_home_and_relative_paths_outlast_a_change_of_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    corpus = Corpus(["~/s2.bin", "s1.bin"], io="pread")
    monkeypatch.chdir("/")
    assert corpus.tokens(0, 2).tolist() == [2, 1]


@pytest.mark.parametrize("name", ["s[1].bin", "é 数.bin", os.fsdecode(b"\xff.bin")])
def test_an_existing_path_is_never_a_glob(folder, name):
    assert names(shards.llmc(folder / name, [7])) == [name]


def test_a_megatron_pair_is_one_shard_however_it_is_named(tmp_path):
    prefix = shards.megatron(tmp_path / "v1.2", [[1]])
    (prefix / "cache").mkdir(parents=True)
    shards.llmc(prefix / "other.bin", [1])
    expanded = sorted(tmp_path.iterdir())
    for paths in (prefix, f"{prefix}.bin", f"{prefix}.idx", f"{prefix}*", tmp_path, expanded):
        assert names(paths) == ["v1.2.bin"]


def test_a_glob_may_match_megatron_prefixes(tmp_path):
    for name in ("b_document", "a_document"):
        shards.megatron(tmp_path / name, [[1]])
    assert names(tmp_path / "*_document") == ["a_document.bin", "b_document.bin"]


def test_an_index_without_its_data_is_an_error(folder):
    shards.megatron(folder / "lost", [[1]])
    (folder / "lost.bin").unlink()
    with pytest.raises(ShardError, match=r"lost\.bin: cannot be opened"):
        Corpus(folder)


def test_a_file_of_unknown_purpose_is_an_error(folder):
    (folder / "s3.bin.part").write_bytes(b"1234")
    with pytest.raises(ShardError, match=r"s3\.bin\.part"):
        names(folder)
    assert len(names(folder / "*.bin")) == 3


def test_shards_need_no_suffix(tmp_path):
    shards.llmc(tmp_path / "shard-0", [1])
    assert names(tmp_path) == ["shard-0"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nothing_*.bin", "no file, folder"),
        ("missing.bin", "no file, folder"),
        ("empty", "folder is empty"),
        ("e*", "folders here"),
        ("README", "companion"),
        ("link.bin", "points to nothing"),
        ("pipe.bin", "not a regular file"),
    ],
)
def test_a_path_without_shards_is_an_error(folder, name, cause):
    (folder / "empty").mkdir()
    (folder / "link.bin").symlink_to(folder / "gone.bin")
    os.mkfifo(folder / "pipe.bin")
    with pytest.raises(ShardError, match=cause) as raised:
        Corpus(folder / name)
    assert str(folder / name) in str(raised.value)


@pytest.mark.parametrize("paths", [[], "", None, 3, [None], {"a.bin"}, "a\0b"])
def test_paths_must_be_paths(paths):
    with pytest.raises(ConfigError, match="paths"):
        Corpus(paths)
