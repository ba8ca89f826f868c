"""A folder or a pattern gives one whole split, to `Corpus`, `convert` and `prepare` alike."""

import ast
import gzip
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from support import shards
from support.helpers import cli, documents, written
from tokenfeed import Corpus, ShardError, prepare


class Shards:
    suffix = ".bin"

    def __init__(self, folder, out):
        self.folder, self.outs = folder, (out / str(i) for i in range(99))

    def add(self, *names):
        """Each file has one document, which is the first letter of its name."""
        for name in names:
            (path := self.folder / (name + self.suffix)).parent.mkdir(exist_ok=True, parents=True)
            self.write(path, ord(path.name[0]))

    def write(self, path, id):
        shards.llmc(path, [id, 2])

    def read(self, paths):
        return "".join(chr(ids[0]) for ids in documents(self.open(paths)))

    def open(self, paths):
        return Corpus(paths, eos_id=2)


class Tables(Shards):
    suffix = ".parquet"

    def write(self, path, id):
        pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[id, 2]]}), path)

    def open(self, paths):
        cli(
            "convert",
            *(paths if isinstance(paths, list) else [paths]),
            "--out",
            out := next(self.outs),
        )
        return Corpus(out)


class Texts(Shards):
    suffix = ".jsonl"

    def write(self, path, id):
        path.write_text(json.dumps({"text": chr(id)}))

    def open(self, paths):
        return prepare(paths, next(self.outs), tokenizer="bytes", workers=1)


@pytest.fixture(params=[Shards, Tables, Texts])
def data(request, tmp_path):
    return request.param(tmp_path / "data [1]", tmp_path / "out")


@pytest.fixture
def texts(tmp_path):
    return Texts(tmp_path / "data", tmp_path / "out")


def advised(data):
    """What each pattern in the folder's error gives."""
    with pytest.raises(ShardError, match="several splits") as error:
        data.read(data.folder)
    found = re.findall(r"('[^;]*?') for (\w+)", str(error.value))
    return {
        split: data.read([ast.literal_eval(p) for p in re.findall("'.*?'", each)])
        for each, split in found
    }


def everything(data, pattern="*"):
    return str(data.folder).replace("[", "[[]") + "/" + pattern


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a_train_01", "b_train_02", "c_val_00"], {"train": "ab", "validation": "c"}),
        (["train-00000-of-00001", "validation-00000-of-00001"], {"train": "t", "validation": "v"}),
        (["a.Train", "b.TEST", "c.dev"], {"train": "a", "test": "b", "validation": "c"}),
        (["retrieval_train", "some_val"], {"train": "r", "validation": "s"}),
        (["data", "gsm8k_test"], {"the": "d", "test": "g"}),
        (["a_traindata", "b_devtest", "c_held_out"], {"train": "a", "test": "bc"}),
        (["a_dev_run_train", "b_dev_run_test"], {"train": "a", "test": "b"}),
    ],
)
def test_a_folder_of_several_splits_gives_the_pattern_of_each(data, names, expected):
    data.add(*names)
    assert advised(data) == expected
    assert len(data.read(everything(data))) == len(names)
    assert len(data.read(sorted(data.folder.iterdir()))) == len(names)


@pytest.mark.parametrize(
    "names", [["a_test_0", "b_test_1"], ["a_latest", "b_strain"], ["a_top10of2020", "b"]]
)
def test_names_that_only_look_like_splits(data, names):
    data.add(*names)
    assert data.read(data.folder) == "ab"


def test_an_essay_is_no_split(texts):
    texts.suffix = ".txt"
    texts.add("a_blood_test", "b_essay")
    assert texts.read(texts.folder) == "ab"
    texts.add("test")
    with pytest.raises(ShardError, match="several splits"):
        texts.read(texts.folder)


def test_data_is_no_stray_for_its_name_alone(texts):
    texts.add("abstract", "citation", "license_plates")
    assert texts.read(texts.folder) == "acl"


@pytest.mark.parametrize(
    "names",
    [("en/train/a", "en/test/b"), ("en/train_test_split/a_train", "en/train_test_split/b_test")],
)
def test_splits_in_folders(texts, names):
    texts.add(*names)
    assert advised(texts) == {"train": "a", "test": "b"}
    with pytest.raises(ShardError, match=r"To take them all, use '.*/\*\*'"):
        texts.read(texts.folder)
    assert sorted(texts.read(texts.folder / "**")) == ["a", "b"]


def test_the_commands_that_only_look_take_everything(tmp_path):
    Shards(tmp_path, tmp_path).add("train", "val")
    assert "4 in 2 shard(s)" in cli("verify", tmp_path)
    assert json.loads(cli("inspect", tmp_path, "--json"))["tokens"] == 4
    assert "2 indexed" in cli("index", tmp_path, "--eos-id", 2)


STRAYS = ["README.md", "make.py", "run.sh", "dataset_infos.json", "a.jsonl.idx.npy", "a.fasta.fai"]


def test_strays_are_left_out(data, capsys):
    data.add("a", "b")
    for name in STRAYS + ["a.jsonl.idx", "vectors.index"] * (type(data) is not Tables):
        (data.folder / name).write_text("no data\n")
    assert data.read(data.folder) == data.read(everything(data)) == "ab"
    if type(data) is Texts:
        assert re.search(r"left out +8 file.* make\.py", capsys.readouterr().err)
    else:
        assert re.search(
            r"left out +6 file.* make\.py", cli("convert", data.folder, "--out", next(data.outs))
        )


def test_scripts_can_be_the_data(texts):
    texts.add("a")
    for i in range(9):
        (texts.folder / f"{i}.py").write_text("x = 1\n")
    with pytest.raises(ShardError, match="most files here are scripts"):
        texts.read(texts.folder)
    assert texts.read(texts.folder / "*.py") == "x" * 9


def test_any_other_mix_is_an_error(data):
    data.add("a")
    (data.folder / "b.dat").write_text("What is this?\n")
    with pytest.raises(ShardError, match=rf"b\.dat.*\*\{data.suffix}"):
        data.read(data.folder)
    assert data.read(everything(data, "*" + data.suffix)) == "a"


def test_a_file_beside_its_own_archive(texts):
    texts.add("a")
    (texts.folder / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}'))
    with pytest.raises(ShardError, match=r"both compressed and not.*\*\.jsonl\.gz'"):
        texts.read(texts.folder)


@pytest.mark.parametrize(
    ("parts", "missing"),
    [("01", "2"), ("12", "0"), ("02", "1"), ("13", "2"), ("012", ""), ("123", "")],
)
def test_a_gap_that_the_names_prove(data, parts, missing):
    data.add(*(f"a-0{part}-of-03" for part in parts))
    for paths in (data.folder, everything(data, "a-*")):
        if not missing:
            assert data.read(paths) == "aaa"
            continue
        with pytest.raises(ShardError, match=f"a-0{missing}-of-03.*is missing; only 2 of 3"):
            data.read(paths)
    assert data.read(everything(data, f"a-0[{parts}]*")) == "a" * len(parts)
    assert data.read(sorted(data.folder.iterdir())) == "a" * len(parts)


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_pattern_that_lacks_a_shard(tmp_path, server, place):
    options = {} if place == "disk" else {"storage_options": server.options("s3")}
    root = str(tmp_path) if place == "disk" else server.url(tmp_path)
    written(tmp_path / "ours", [5, 2], [6, 2], [7, 2], shard_tokens=2)
    for path in (tmp_path / "ours").glob("*-00001.*"):
        path.unlink()
    (tmp_path / "theirs").mkdir()
    for name in ("train_0", "train_1", "val_0", "val_1"):
        shards.megatron(tmp_path / "theirs" / name, [[5, 2]])
    with pytest.raises(ShardError, match="several splits"):
        Corpus(f"{root}/theirs", **options)
    (tmp_path / "theirs" / "val_1.bin").unlink()

    for pattern, cause in [
        ("ours/*.bin", r"00001\.bin: this shard is missing, though .*tokenfeed\.json"),
        ("o*/*.bin", r"00001\.bin: this shard is missing"),
        ("theirs/val*.bin", r"val_1\.bin: this shard is missing, though .*val_1\.idx"),
    ]:
        with pytest.raises(ShardError, match=cause):
            Corpus(f"{root}/{pattern}", **options)
    for pattern in ("ours/*[02].bin", "theirs/train*.bin"):
        assert Corpus(f"{root}/{pattern}", **options).num_documents == 2


def test_raw_data_is_sent_to_prepare(texts):
    texts.add("a")
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["a"]}), table := texts.folder.parent / "a.parquet"
    )
    for path in (texts.folder, table):
        with pytest.raises(ShardError, match="`tokenfeed prepare`"):
            Corpus(path)


def test_a_huge_manifest_is_refused_unread(tmp_path):
    with (tmp_path / "tokenfeed.json").open("w") as file:
        file.truncate(32 << 30)
    with pytest.raises(ShardError, match=r"tokenfeed\.json: .*34,359,738,368 bytes, and the limit"):
        Corpus(tmp_path)


@pytest.mark.parametrize("name", ["shard.00000.mds", "shard.00000.mds.zstd"])
@pytest.mark.parametrize("pattern", ["", "/shard.*"])
def test_mds_shards_are_refused_though_their_folder_has_no_index(tmp_path, name, pattern):
    shards.raw(tmp_path / name, range(1000, 3000))
    with pytest.raises(ShardError, match="an MDS shard"):
        Corpus(f"{tmp_path}{pattern}", dtype="uint16")
