"""`convert` from URLs, beside the same files on disk."""

import bz2
import json
import traceback

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from support import shards
from support.helpers import cli, contents_of, documents, written
from support.object_server import KEY, SECRET, TOKEN
from support.token_tables import mds, table
from tokenfeed import ConfigError, ShardError, convert

DOCUMENTS = [[5, 6, 2], [7, 2], [8, 9, 300, 2]]
SCHEMES = ["s3", "gs", "http", "hf"]
SIGNED = "?signature=signed-1"


@pytest.fixture
def folder(tmp_path):
    (made := tmp_path / "data").mkdir()
    return made


@pytest.fixture
def fetched(server, tmp_path):
    """Converts the URLs of paths. Those of plain HTTP are signed."""

    def run(paths, scheme="s3", **options):
        paths = paths if isinstance(paths, list) else [paths]
        urls = [server.url(path, scheme) + SIGNED * (scheme == "http") for path in paths]
        return convert(urls, tmp_path / "out", storage_options=server.options(scheme), **options)

    return run


def parts(folder, suffix=".parquet"):
    names = (f"part_{number}{suffix}" for number in (9, 10, 11))
    return [
        table(folder / name, input_ids=[ids]) for name, ids in zip(names, DOCUMENTS, strict=True)
    ]


def saved(folder):
    files = [{"filename": path.name} for path in parts(folder, ".arrow")]
    table(folder / "cache-1.arrow", input_ids=[[1]])
    (folder / "state.json").write_text(json.dumps({"_data_files": files, "_fingerprint": ""}))
    return folder


def feather(folder):
    content = pyarrow.table({"tokens": DOCUMENTS})
    pyarrow.feather.write_feather(content, path := folder / "a.feather", compression="zstd")
    return path


def mds_of(folder, compress=None):
    values = [b"\4" + bytes([len(ids)]) + np.array(ids, "<i4").tobytes() for ids in DOCUMENTS]
    plain = (mds(folder, "ndarray:int32", values) / "shard.00000.mds").read_bytes()
    if compress:
        (folder / "shard.00000.mds").unlink()
        mds(folder, "ndarray:int32", values, compressed=True)
        (folder / "shard.00000.mds.gz").write_bytes(compress(plain))
    return folder


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def gzip(data):
    return pyarrow.compress(data, "gzip", asbytes=True)


def litdata_in_zstd(folder):
    shards.litdata(folder, {"chunk-0-0.zstd.bin": DOCUMENTS})
    (chunk := folder / "chunk-0-0.zstd.bin").write_bytes(zstd(chunk.read_bytes()))
    index = json.loads((folder / "index.json").read_text())
    index["config"]["compression"] = "zstd"
    (folder / "index.json").write_text(json.dumps(index))
    return folder


SOURCES = {
    "parquet": parts,
    "arrow": lambda at: parts(at, ".arrow"),
    "feather": feather,
    "saved": saved,
    "mds": mds_of,
    "mds.gz": lambda at: mds_of(at, gzip),
    "mds.bz2": lambda at: mds_of(at, bz2.compress),
    "mds.zstd": lambda at: mds_of(at, zstd),
    "litdata": lambda at: shards.litdata(at, {"chunk-0-0.bin": DOCUMENTS}),
    "litdata of trees": lambda at: shards.litdata(at, {"chunk-0-0.bin": DOCUMENTS}, "PyTreeLoader"),
    "litdata.zstd": litdata_in_zstd,
    "ours": lambda at: written(at, *DOCUMENTS) and at,
    "megatron": lambda at: shards.megatron(at / "a", DOCUMENTS),
    "llmc": lambda at: shards.llmc(at / "a.bin", np.concatenate(DOCUMENTS)),
    "dolma": lambda at: shards.dolma(at / "a.npy", DOCUMENTS, "uint32"),
    "datatrove": lambda at: shards.datatrove(at / "a.ds", DOCUMENTS),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", SOURCES)
def test_a_url_gives_the_bytes_that_the_disk_gives(fetched, folder, tmp_path, kind, scheme):
    source = SOURCES[kind](folder)
    assert documents(fetched(source, scheme, eos_id=2)) == DOCUMENTS
    convert(source, tmp_path / "local", eos_id=2)
    assert contents_of(tmp_path / "out") == contents_of(tmp_path / "local")


@pytest.mark.parametrize("scheme", ["s3", "hf"])
@pytest.mark.parametrize("pattern", ["", "*", "part_*.parquet", "**"])
def test_folders_and_globs(fetched, folder, capsys, scheme, pattern):
    parts(folder)
    (folder / "make.py").write_text("pass")
    assert documents(fetched(folder / pattern, scheme)) == DOCUMENTS
    assert ("make.py" in capsys.readouterr().err) == ("part" not in pattern)


def test_two_stars_take_each_table_once(fetched, folder, tmp_path):
    (folder / "inner").mkdir()
    parts(folder / "inner")
    assert documents(fetched(folder / "**")) == DOCUMENTS
    assert documents(convert(folder / "**", tmp_path / "local")) == DOCUMENTS


def test_the_command_takes_urls_among_paths(server, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT", server.endpoint)
    first, second, third = parts(folder)
    urls = server.url(first), server.url(third, "http") + SIGNED
    assert "signed" not in cli("convert", urls[0], second, urls[1], "--out", tmp_path / "a")
    convert(folder, tmp_path / "b")
    assert contents_of(tmp_path / "a") == contents_of(tmp_path / "b")


def test_only_the_tokens_are_fetched_and_only_once(server, fetched, folder):
    random, path = np.random.default_rng(0), folder / "a.parquet"
    ids = random.integers(50_000, size=(3000, 500), dtype="i4")
    content = pyarrow.table({"text": [random.bytes(4000) for _ in ids], "input_ids": list(ids)})
    pyarrow.parquet.write_table(content, path, row_group_size=1000)
    assert np.array_equal(fetched(path).tokens(0, ids.size), ids.ravel())
    groups = map(pyarrow.parquet.read_metadata(path).row_group, range(3))
    used = sum(group.column(1).total_compressed_size for group in groups)
    assert used <= sum(request.size for request in server.requests) <= 1.2 * used


def test_shards_are_not_each_asked_whether_they_are_tables(server, fetched, folder):
    for number in range(40):
        shards.llmc(folder / f"part_{number}.bin", [number, 99])
    assert fetched(folder / "*.bin").num_tokens == 80
    kinds = [request.kind for request in server.requests]
    assert kinds.count("list") <= 4
    assert kinds.count("get") < 2 * 40 + 20  # A header and tokens for each, and a few to open them.


def failure_of(call, out):
    """The message of the error, which must show no key and leave nothing behind."""
    with pytest.raises(ShardError) as caught:
        call()
    shown = "".join(traceback.format_exception(caught.value))
    assert not [key for key in (KEY, SECRET, TOKEN, "signed-1") if key in shown]
    assert not out.exists() or not contents_of(out)
    return str(caught.value)


# For some sources, the last file that is read.
LAST_FILES = {
    "parquet": "part_11.parquet",
    "saved": "part_11.arrow",
    "mds.gz": "shard.00000.mds.gz",
    "litdata.zstd": "chunk-0-0.zstd.bin",
}


@pytest.mark.parametrize("scheme", ["s3", "http", "hf"])
@pytest.mark.parametrize("kind", LAST_FILES)
@pytest.mark.parametrize(
    ("fault", "words"),
    [("missing", "does not exist"), ("refused", "HTTP 403"), ("cut", "cut short or damaged")],
)
def test_a_fault_names_the_url_and_the_cause(
    server, fetched, folder, tmp_path, kind, scheme, fault, words
):
    source, path = SOURCES[kind](folder), folder / LAST_FILES[kind]
    if fault == "missing":
        path.unlink()
    elif fault == "cut":
        path.write_bytes(path.read_bytes()[:-9])
    else:
        server.fault = lambda request: request.name.endswith(path.name) and 403
    message = failure_of(lambda: fetched(source, scheme, shard_tokens=1), tmp_path / "out")
    assert message.startswith(f"{server.url(path, scheme)}: ")
    assert words in message


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("kind", LAST_FILES)
def test_a_file_that_changes_meanwhile_stops_it(server, fetched, folder, tmp_path, kind, scheme):
    source, path = SOURCES[kind](folder), folder / LAST_FILES[kind]

    def overwrite(request):
        if request.name.endswith(path.name) and request.size > 1:
            path.write_bytes(path.read_bytes() + b"\0")

    server.fault = overwrite
    message = failure_of(lambda: fetched(source, scheme), tmp_path / "out")
    assert message.startswith(f"{server.url(path, scheme)}: ")
    assert "has changed" in message


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["part_9.parquet", ""])
def test_a_key_that_is_always_refused(server, fetched, folder, tmp_path, scheme, name):
    parts(folder)
    server.fault = lambda request: 403
    message = failure_of(lambda: fetched(folder / name, scheme), tmp_path / "out")
    assert message.startswith(server.url(tmp_path, scheme))
    assert "HTTP 403" in message


def test_a_missing_table_is_found_before_any_is_fetched(server, fetched, folder):
    with pytest.raises(ShardError, match=r"other\.parquet: it does not exist"):
        fetched([*parts(folder), folder / "other.parquet"])
    assert not [request for request in server.requests if request.kind == "get"]


def test_storage_options_are_checked(folder, tmp_path):
    with pytest.raises(ConfigError, match="storage_options must be a dict"):
        convert(parts(folder), tmp_path / "out", storage_options="key")
    with pytest.raises(ConfigError, match="storage_options says how to read paths"):
        convert(written(tmp_path / "a", [1]), tmp_path / "out", storage_options={})
