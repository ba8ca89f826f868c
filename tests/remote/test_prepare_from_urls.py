"""`prepare` reads URLs as it reads the same files on disk."""

import gzip
import json
import os
import random
import signal
import subprocess
import threading
import time

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from support.helpers import TOKENFEED, cli, contents_of, documents
from support.object_server import SECRET, TOKEN
from tokenfeed import Corpus, ShardError, prepare

DRAW = random.Random(0)


def rows(count, length=30):
    return [
        {"text": DRAW.randbytes(length).hex(), "html": DRAW.randbytes(3 * length).hex()}
        for _ in range(count)
    ]


def write(path, records, group=50):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, group)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), path, chunksize=group)
    else:
        content = "".join(json.dumps(record) + "\n" for record in records).encode()
        path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    return path


def from_url(server, pattern, out, scheme="s3", **options):
    paths = pattern if isinstance(pattern, list) else [pattern]
    options = dict(tokenizer="bytes", workers=2, storage_options=server.options(scheme)) | options
    return prepare([server.url(path, scheme) for path in paths], out, **options)


def shards_in(folder):
    return {
        name: data for name, data in contents_of(folder).items() if name.startswith("tokenfeed-")
    }


def fetched(server):
    return sum(request.size for request in server.requests if request.kind == "get")


@pytest.mark.parametrize("scheme", ["s3", "gs", "http", "hf"])
def test_every_scheme_and_format(server, tmp_path, scheme):
    names = ["a.parquet", "b.arrow", "c.jsonl", "d.jsonl.gz"]
    paths = [write(server.root / "raw" / name, rows(300, 500)) for name in names]
    (csv := server.root / "raw" / "e é.csv").write_text("text\nHello.\n")
    prepare([*paths, csv], tmp_path / "disk", tokenizer="bytes")
    assert from_url(server, [*paths, csv], tmp_path / "url", scheme).num_documents == 1201
    assert shards_in(tmp_path / "url") == shards_in(tmp_path / "disk")


def test_a_folder_is_read_without_its_strays_and_a_repeat_fetches_little(server, tmp_path, capsys):
    for i in (10, 2, 1):
        write(server.root / "raw" / f"{i}.jsonl", [{"text": str(i)}] * 1000)
    (server.root / "raw" / "README.md").write_text("No data.")
    found = documents(from_url(server, server.root / "raw", tmp_path / "out"))
    assert found[::1000] == [[*name, 255] for name in (b"1", b"2", b"10")]
    assert "README.md" in capsys.readouterr().err
    server.requests.clear()
    from_url(server, server.root / "raw", tmp_path / "out")
    assert {each.name for each in server.requests if each.kind == "get"} == {"raw/1.jsonl"}


def test_only_the_used_columns_of_parquet_are_fetched(server, tmp_path):
    path = write(server.root / "a.parquet", rows(20_000, 100), 500)
    footer = pyarrow.parquet.read_metadata(path)
    used = sum(footer.row_group(i).column(0).total_compressed_size for i in range(40))
    from_url(server, path, tmp_path / "out")
    assert used < fetched(server) < 1.2 * used < path.stat().st_size / 3


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_max_tokens_fetches_little_beyond(server, tmp_path, suffix):
    first = write(server.root / "raw" / f"0.{suffix}", rows(1000, 100) * 150, 1000)
    os.link(first, first.with_stem("1"))
    corpus = from_url(server, first.parent, tmp_path / "out", max_tokens="100k", workers=1)
    assert corpus.num_tokens == 498 * 201
    assert {each.name for each in server.requests if each.kind == "get"} == {f"raw/0.{suffix}"}
    assert fetched(server) < 12e6 < first.stat().st_size / 8


@pytest.fixture
def three(server):
    return [write(server.root / "raw" / f"{i}.parquet", rows(1500)) for i in range(3)]


def on_the_third(outcome):
    """A fault for the last of the three files."""
    return lambda request: outcome(request) if request.name == "raw/2.parquet" else None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda _: 404, "it does not exist.*restore it"),
        (lambda _: 403, "permission is denied"),
        (lambda _: 412, "has changed"),
    ],
)
def test_a_failure_keeps_the_finished_shards_and_the_job_continues(
    server, three, tmp_path, fault, cause
):
    prepare(three, tmp_path / "disk", tokenizer="bytes", shard_tokens=50_000)
    server.fault, out = on_the_third(fault), tmp_path / "out"
    with pytest.raises(ShardError, match=f"^s3://bucket/raw/2.parquet: .*{cause}") as raised:
        from_url(server, server.root / "raw", out, shard_tokens=50_000)
    assert len(shards_in(out)) == 6
    assert SECRET.encode() not in b"".join([str(raised.value).encode(), *contents_of(out).values()])
    server.fault = lambda _: None
    from_url(server, server.root / "raw", out, shard_tokens=50_000)
    assert shards_in(out) == shards_in(tmp_path / "disk")


@pytest.mark.parametrize("scheme", ["s3", "http", "hf"])
def test_an_input_that_changed_between_two_runs_is_named(server, three, tmp_path, scheme):
    server.fault, out = (
        on_the_third(lambda request: 404 if request.size > 1 else None),
        tmp_path / "out",
    )
    with pytest.raises(ShardError, match="does not exist"):
        from_url(server, three, out, scheme, shard_tokens=50_000)
    server.fault, server.commit, before = lambda _: None, "b" * 40, contents_of(out)
    write(three[1], rows(1500))
    with pytest.raises(ShardError, match=r"can't be continued.*raw/1\.parquet is new, or has"):
        from_url(server, three, out, scheme, shard_tokens=50_000)
    assert contents_of(out) == before


def test_a_new_commit_that_leaves_the_inputs_alone_changes_nothing(server, three, tmp_path, capsys):
    from_url(server, three, tmp_path / "out", "hf")
    server.commit = "b" * 40
    from_url(server, three, tmp_path / "out", "hf")
    assert "from an earlier run" in capsys.readouterr().err


def test_missing_refused_and_damaged_inputs(server, three, tmp_path):
    def fails(pattern, cause, scheme="s3"):
        with pytest.raises(ShardError, match=f"^{scheme}://.*{cause}"):
            from_url(server, pattern, tmp_path / "out", scheme)

    for scheme in ("s3", "hf", "http"):
        fails(server.root / "raw" / "9.parquet", "9.parquet: .*(no such file|not exist)", scheme)
    packed = write(server.root / "a.jsonl.gz", rows(2000))
    for path, cause in ((packed, "can't be decompressed"), (three[0], "table can't be read")):
        path.write_bytes(path.read_bytes()[:-99])
        fails(path, f"{path.name}: .*{cause}.*cut short or damaged")
    server.fault = lambda _: 403
    fails(three[1], "permission is denied")
    fails(server.root / "raw" / "*.parquet", "permission is denied")


def test_a_signed_urls_key_is_in_no_file_and_may_be_renewed(server, tmp_path, capsys):
    (path := server.root / "a.jsonl").write_text('{"text": "a"}\n{\n')
    for signature in ("first-secret", "second-secret"):
        url = f"{server.url(path, 'http')}?sig={signature}"
        prepare(url, tmp_path / "out", tokenizer="bytes", skip_bad=True)
    everything = b"".join(contents_of(tmp_path / "out").values()).decode(errors="replace")
    everything += capsys.readouterr().err
    assert ("a.jsonl" in everything, "-secret" in everything) == (True, False)


def test_the_command_is_killed_while_the_hub_stalls_and_continues(server, three, tmp_path):
    out, is_stalled = tmp_path / "out", threading.Event()
    options = ["--tokenizer", "bytes", "--shard-tokens", "50000"]
    cli("prepare", server.root / "raw", "--out", tmp_path / "disk", *options)
    command = [TOKENFEED, "prepare", server.url(server.root / "raw/*.parquet", "hf"), "--out", out]
    environment = dict(os.environ, HF_ENDPOINT=server.endpoint, HF_TOKEN=TOKEN, HF_HUB_OFFLINE="0")
    server.fault = on_the_third(lambda _: is_stalled.set() or "hang")
    for sent in (signal.SIGINT, signal.SIGKILL):
        is_stalled.clear()
        with subprocess.Popen(command + options, env=environment, stderr=subprocess.PIPE) as job:
            assert is_stalled.wait(60)
            deadline = time.monotonic() + 60
            while len(list(out.glob("[!.]*.bin"))) < 3 and time.monotonic() < deadline:
                time.sleep(0.01)
            job.send_signal(sent)
            job.communicate(timeout=60)  # It ends only once all its processes have.
        assert len(shards_in(out)) >= 4
    server.fault = lambda _: None
    subprocess.run(command + options, env=environment, check=True)
    assert shards_in(out) == shards_in(tmp_path / "disk")


def test_tasks_share_the_urls(server, three, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT", server.endpoint)
    monkeypatch.setenv("WORLD_SIZE", "3")
    for task in (2, 1, 0):
        server.requests.clear()
        monkeypatch.setenv("RANK", str(task))
        url = server.url(server.root / "raw")
        cli("prepare", url, "--out", tmp_path / "out", "--tokenizer", "bytes")
        # Each also looks at the start of the first file, so that all read the records alike.
        read = {each.name for each in server.requests if each.kind == "get"}
        assert read == {"raw/0.parquet", f"raw/{task}.parquet"}
    expected = prepare(three, tmp_path / "disk", tokenizer="bytes")
    assert documents(Corpus(tmp_path / "out")) == documents(expected)
