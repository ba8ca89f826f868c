"""The commands that read, against moto's S3 server, with the keys in the environment."""

import json

import boto3
import pytest
from moto.server import ThreadedMotoServer

from support import shards
from support.helpers import cli, contents_of, documents, rows, written
from tokenfeed import ConfigError, Corpus, ShardError, prepare
from tokenfeed._formats import columns

DOCUMENTS = shards.counting_documents([3, 9, 1, 5, 4, 7] * 10)


@pytest.fixture(scope="module")
def moto():
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
    client.create_bucket(Bucket="bucket")
    yield endpoint, client
    client.close()
    server.stop()


@pytest.fixture
def upload(moto, tmp_path, monkeypatch):
    """Uploads a folder under `tmp_path`, and returns its URL."""
    endpoint, client = moto
    monkeypatch.setenv("AWS_ENDPOINT", endpoint)

    def upload(folder):
        prefix = folder.relative_to(tmp_path.parent)
        for name, content in contents_of(folder).items():
            client.put_object(Bucket="bucket", Key=f"{prefix}/{name}", Body=content)
        return f"s3://bucket/{prefix}"

    return upload


def test_columns_are_read_and_never_taken_for_shards(upload, tmp_path):
    prepare([{"text": "a", "x": 3}], tmp_path / "a", tokenizer="bytes", keep="x", workers=1)
    url = upload(tmp_path / "a")
    for corpus in (Corpus(url), Corpus(url + "/*")):
        [files] = corpus._files
        assert columns.table_of(corpus._options.storage, files).to_pydict() == {"x": [3]}
    assert cli("verify", url) == cli("verify", tmp_path / "a")


def test_a_dataset_is_loaded_inspected_verified_and_converted(upload, tmp_path):
    local = written(folder := tmp_path / "a", *DOCUMENTS, shard_tokens=100)
    url = upload(folder)
    options = dict(seq_len=16, packing="dense", shuffle="blocks")
    assert rows(Corpus(url), **options) == rows(local, **options)
    for command in (["inspect", "--seq-len", 16, "--show", 1], ["verify"]):
        assert cli(*command, url) == cli(*command, folder)
    cli("convert", url, "--out", tmp_path / "b", "--format", "llmc")
    assert documents(Corpus(tmp_path / "b")) == DOCUMENTS
    report = json.loads(cli("bench", url, "--blocks", "--seq-len", 16, "--seconds", 0.05, "--json"))
    assert (report["data"], report["corpus_tokens"]) == (url, local.num_tokens)


def test_damage_and_an_overwritten_object(upload, tmp_path):
    written(folder := tmp_path / "a", *DOCUMENTS)
    corpus = Corpus(url := upload(folder))
    shard = folder / "tokenfeed-00000-00000.bin"
    shard.write_bytes(b"\7" + shard.read_bytes()[1:])
    upload(folder)
    assert "its checksum is not the manifest's" in cli("verify", url, status=1)
    with pytest.raises(ShardError, match="has changed"):
        corpus.tokens(0, 1)


def test_documents_keep_their_ids(upload, tmp_path):
    (fasta := tmp_path / "a.fasta").write_text(">P1\nMKV\n>P2\nGA\n")
    prepare(fasta, tmp_path / "a", tokenizer="esm2")
    url = upload(tmp_path / "a")
    assert Corpus(url).document_id(1) == "P2"
    cli("convert", url, "--out", tmp_path / "b")
    assert Corpus(tmp_path / "b").document_id(1) == "P2"


@pytest.mark.parametrize("count", [2, 18])
def test_an_index_goes_to_a_local_folder_which_may_be_uploaded(upload, tmp_path, count):
    (folder := tmp_path / "a").mkdir()
    for i in range(count):
        shards.llmc(folder / f"part_{i}.bin", [10 + i, 2, 5, 6, 2])
    url, indexes = upload(folder), tmp_path / "indexes"
    for wrong in ([], ["--index-dir", "s3://bucket/indexes"]):
        with pytest.raises(ConfigError, match="--index-dir with a folder on this machine"):
            cli("index", url, "--eos-id", 2, *wrong)
    assert f"{count} indexed" in cli("index", url, "--eos-id", 2, "--index-dir", indexes)
    assert f"{count} up to date" in cli("index", url, "--eos-id", 2, "--index-dir", indexes)
    for index_dir in (indexes, upload(indexes)):
        corpus = Corpus(url, eos_id=2, index_dir=index_dir)
        assert all(files.delimiters for files in corpus._files)
        assert documents(corpus) == documents(Corpus(folder, eos_id=2))


def test_a_missing_bucket(upload):
    with pytest.raises(ShardError, match=r"^s3://none: it does not exist \(HTTP 404 NoSuchBucket"):
        Corpus("s3://none/a.bin")


def test_a_report_shows_no_query(server, tmp_path):
    url = server.url(shards.llmc(tmp_path / "a.bin", range(99)), "http")
    assert "signed" not in cli("bench", f"{url}?signature=signed-1", "--seconds", 0, "--seq-len", 9)
