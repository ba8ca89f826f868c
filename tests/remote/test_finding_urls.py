"""Which files a URL names, and how few requests opening them takes."""

import itertools
import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from support import shards
from support.helpers import cli, documents, for_a_child, geometry, rows, written
from tokenfeed import Blend, ConfigError, Corpus, Loader, ShardError, Writer


def names(corpus, folder):
    return [str(shard.path).split(folder)[-1] for shard in corpus.shards]


@pytest.mark.parametrize("scheme", ["s3", "hf"])
@pytest.mark.parametrize(
    "pattern",
    ["a", "a/", "a/s_2.bin", "a/s_?.bin", "a/s_[12]*", "*/s_2.bin", "**/*.bin", "a/**", "b//c/m"],
)
def test_a_url_matches_as_a_path_does(server, tmp_path, scheme, pattern):
    (top := tmp_path / "top").joinpath("b/c").mkdir(parents=True)
    (top / "a").mkdir()
    for name in ("a/s_10.bin", "a/s_2.bin", "a/.s_3.bin", "b/s_2.bin", "s_1.bin"):
        shards.llmc(top / name, [1, 2])
    shards.megatron(top / "b/c/m", [[3]])
    (top / "a/README.md").write_text("Tokens.")
    expected = names(Corpus(f"{top}/{pattern}"), "/top/")
    assert names(server.corpus(f"{top}/{pattern}", scheme), "/top/") == expected


def many(format, folder, count):
    own = shards.counting_documents([200, 200])
    tokens = np.concatenate(own)
    if format == "litdata":
        shards.litdata(folder, {f"chunk-0-{i}.bin": own for i in range(count)})
    elif format == "written":
        written(folder, *[tokens] * count, shard_tokens=400)
    for name in (folder / f"part_{i}" for i in range(count)):
        if format in ("llmc", "indexed"):
            shards.llmc(name.with_suffix(".bin"), tokens)
        elif format == "megatron":
            shards.megatron(name, own)
        elif format == "datatrove":
            shards.datatrove(name.with_suffix(".ds"), own, mask=tokens > 20)
        elif format == "dolma":
            shards.dolma(name.with_suffix(".npy"), own)
            np.save(f"{name}_mask", tokens > 20)
    if format in ("indexed", "dolma"):
        cli("index", folder, "--eos-id", 2)


@pytest.mark.parametrize(
    "format", ["llmc", "indexed", "megatron", "datatrove", "dolma", "litdata", "written"]
)
def test_opening_many_shards_reads_only_the_first(server, tmp_path, format):
    many(format, tmp_path, 60)
    assert server.corpus(tmp_path, eos_id=2).num_tokens == 60 * 400
    assert Counter(request.kind for request in server.requests)["list"] == 1
    assert len(server.requests) < 22


@pytest.mark.parametrize("format", ["litdata", "written"])
def test_plain_http_takes_the_sizes_from_a_manifest(server, tmp_path, format):
    many(format, tmp_path, 60)
    corpus = server.corpus(tmp_path, "http")
    assert corpus.num_tokens == 60 * 400
    assert len(server.requests) < 15
    last = Path(Corpus(tmp_path).shards[-1].path)
    assert corpus.tokens(60 * 400 - 1, 60 * 400) == [2]
    os.utime(last, (0, 0))
    with pytest.raises(ShardError, match=f"{last.name}: the object has changed"):
        corpus.tokens(60 * 400 - 1, 60 * 400)


def test_a_listing_of_several_pages_and_the_fingerprint(server, tmp_path):
    many("llmc", tmp_path, 1200)
    Loader(server.corpus(tmp_path / "*.bin"), seq_len=8, batch_size=1).state_dict()
    kinds = Counter(request.kind for request in server.requests)
    # The first header; and for each of 16 samples, up to two shards' headers and tokens.
    assert kinds["list"] == 2
    assert kinds["get"] <= 1 + 16 * 4


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: shards.llmc(path, range(400), count=500), "the header promises 500"),
        (lambda path: shards.llmc(path, range(400), "uint32"), "was taken to be like .*part_0.bin"),
        (lambda path: path.write_bytes(b"<html>" + b" " * 2000), "a web page"),
    ],
)
def test_another_header_is_checked_at_its_first_use(server, tmp_path, damage, cause):
    many("llmc", tmp_path, 20)
    damage(tmp_path / "part_7.bin")
    corpus = server.corpus(tmp_path)
    assert corpus.tokens(0, 7 * 400)[-1] == 2
    with pytest.raises(ShardError, match=f"^s3://bucket/part_7.bin: .*{cause}"):
        corpus.tokens(7 * 400, 7 * 400 + 1)


def test_verify_compares_every_shard_with_the_first(server, tmp_path):
    many("llmc", tmp_path, 20)
    shards.llmc(tmp_path / "part_7.bin", range(400), "uint32")
    with pytest.raises(ShardError, match=r"part_7\.bin: .* was taken to be like"):
        cli("verify", *(server.url(path, "http") for path in sorted(tmp_path.iterdir())))


def test_a_stale_index_of_a_later_shard_is_not_used(server, tmp_path):
    many("indexed", tmp_path, 20)
    shards.llmc(tmp_path / "part_7.bin", [5, 2] * 200)
    assert server.corpus(tmp_path, eos_id=2).num_documents == 19 * 2 + 200


def test_a_stale_index_of_a_later_dolma_shard_is_an_error(server, tmp_path):
    many("dolma", tmp_path, 20)
    shards.dolma(tmp_path / "part_7.npy", shards.counting_documents([100, 300]))
    with pytest.raises(ShardError, match=r"part_7\.npy\.tfidx: .* Run `tokenfeed index` again"):
        documents(server.corpus(tmp_path))


def test_an_edit_that_an_index_sample_misses_is_found_at_the_boundary(server, tmp_path):
    tokens = np.concatenate(shards.counting_documents([100] * 100))
    cli("index", shards.llmc(tmp_path / "a.bin", tokens), "--eos-id", 2)
    tokens[1999] = 7
    shards.llmc(tmp_path / "a.bin", tokens)
    with pytest.raises(ShardError, match="a document ends after token 1,999, but none does"):
        rows(server.corpus(tmp_path, eos_id=2), seq_len=128, packing="single")


def test_one_rank_of_eight_fetches_little_more_than_it_uses(server, tmp_path):
    shards.llmc(tmp_path / "a.bin", np.arange(2**21) % 999)
    with geometry(blocks=(2**13, 4, 16)):
        options = dict(seq_len=256, batch_size=4, shuffle="blocks", lanes=32, rank=3, world_size=8)
        loader = Loader(server.corpus(tmp_path, eos_id=2), packing="dense", **options)
    server.requests.clear()
    used = sum(2 * batch["input_ids"].numel() for batch in loader)
    assert used <= sum(request.size for request in server.requests) < 1.01 * used


def test_rows_that_follow_one_another_share_a_request(server, tmp_path):
    shards.llmc(tmp_path / "a.bin", np.arange(32_000))
    loader = Loader(server.corpus(tmp_path), seq_len=100, batch_size=32)
    server.requests.clear()
    assert len(list(loader)) == 10
    assert len(server.requests) <= 5  # For 1 batch, 1, 2, 4 and the rest.


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(packing="best_fit"), "packing='best_fit'"),
        (dict(packing="dense"), "packing='dense' and no shuffle"),
        (dict(isolate=True, fields="num_targets"), "num_targets or num_labels"),
    ],
)
def test_a_warning_if_every_rank_downloads_everything(server, tmp_path, options, cause):
    many("llmc", tmp_path, 2)
    options = dict(seq_len=200, batch_size=1, rank=0, **options)
    list(Loader(server.corpus(tmp_path, eos_id=2), world_size=1, **options))
    list(Loader(Corpus(tmp_path, eos_id=2), world_size=2, **options))
    loader = Loader(server.corpus(tmp_path, eos_id=2), world_size=2, **options)
    with pytest.warns(UserWarning, match=f"with {cause}, every rank .* shuffle='blocks'"):
        list(loader)
    list(loader)


def test_blocks_that_would_not_fit_in_memory(server, tmp_path, monkeypatch):
    many("llmc", tmp_path, 2)
    monkeypatch.setattr("tokenfeed._base.check.MEMORY", 3000)
    with pytest.raises(ConfigError, match="lower lanes"):
        rows(server.corpus(tmp_path), seq_len=8, shuffle="blocks", prefetch=1)


def test_keys_that_may_read_but_not_list(server, tmp_path):
    shards.megatron(tmp_path / "a", [[5, 6], [7]])
    server.fault = lambda r: 403 * (r.kind == "list" or not (tmp_path / r.name).is_file())
    assert documents(server.corpus(tmp_path / "a")) == [[5, 6], [7]]
    with pytest.raises(ShardError, match="permission is denied"):
        server.corpus(tmp_path / "*.bin")


def test_each_signed_url_keeps_its_own_query_and_a_companion_gets_the_same(server, tmp_path):
    shards.megatron(tmp_path / "a", [[5, 6], [7]])
    shards.megatron(tmp_path / "b", [[8]])
    shards.llmc(tmp_path / "c.bin", [])
    base = f"{server.endpoint}/bucket".replace("http://", "HTTP://me:p%40ss@")
    urls = [f"{base}/{name}?key={name}" for name in ("a.bin", "b.bin", "b.idx", "c.bin")]
    corpus = for_a_child(Corpus(urls))
    assert documents(corpus) == [[5, 6], [7], [8]]
    found = {r.name: r.query["key"] for r in server.requests if (tmp_path / r.name).is_file()}
    assert found == {"a.idx": "a.bin"} | {
        name: name for name in ("a.bin", "b.bin", "b.idx", "c.bin")
    }
    assert {request.headers["authorization"] for request in server.requests} == {
        "Basic bWU6cEBzcw=="
    }


def test_urls_that_differ_only_in_their_query_are_refused(server):
    with pytest.raises(ConfigError, match=r"/get twice, with different queries"):
        Corpus([f"{server.endpoint}/get?file={name}" for name in "ab"])


def test_an_empty_mask_does_not_make_the_others_shards(server, tmp_path):
    for i, tokens in enumerate([[], [5, 6, 7], [8, 9]]):
        np.save(tmp_path / f"part_{i}", np.array(tokens, "uint8"))
        shards.raw(tmp_path / f"part_{i}_mask.npy", [1] * len(tokens), "u1")
    found = [open(tmp_path, dtype="uint8").num_tokens for open in (server.corpus, Corpus)]
    assert found == [5, 5]


def test_a_companion_that_is_served_without_ranges_is_not_taken_for_absent(server, tmp_path):
    shards.megatron(tmp_path / "a", [[5, 6], [7]])
    server.fault = lambda request: "whole" * request.name.endswith(".idx")
    with pytest.raises(ShardError, match=r"a\.idx: the server sends the whole file"):
        server.corpus(tmp_path / "a.bin", "http", dtype="uint16")


def test_a_folder_whose_manifest_is_refused(server, tmp_path):
    many("written", tmp_path, 2)
    server.fault = lambda request: 403 * request.name.endswith("tokenfeed.json")
    with pytest.raises(ShardError, match=r"tokenfeed\.json: permission is denied"):
        server.corpus(tmp_path, "http")


@pytest.mark.parametrize("name", ["a_mask.npy", "a.ds.loss"])
def test_a_mask_that_the_server_refuses(server, tmp_path, name):
    np.save(tmp_path / "a", np.array([5, 6, 7], "uint16"))
    np.save(tmp_path / "a_mask", np.array([True, False, True]))
    shards.datatrove(tmp_path / "a.ds", [[5, 6, 7]], mask=np.array([True, False, True]))
    shard = tmp_path / ("a.npy" if name.endswith("npy") else "a.ds")
    assert rows(server.corpus(shard, "http"), "targets", seq_len=3) == [[-100, 7, -100]]
    server.fault = lambda request: 403 * (request.name == name)
    with pytest.raises(ShardError, match=rf"{name}: permission is denied.*label_masks=\(\)"):
        server.corpus(shard, "http")
    unmasked = Corpus(server.url(shard, "http"), label_masks=())
    assert rows(unmasked, "targets", seq_len=3) == [[6, 7, -100]]


def test_a_mask_of_the_manifest_that_the_server_refuses(server, tmp_path):
    written(tmp_path, ([5, 6, 7], [0, 0, 1]))
    server.fault = lambda request: 403 * request.name.endswith(".loss")
    with pytest.raises(ShardError, match=r"\.loss"):
        rows(server.corpus(tmp_path, "http"), "targets", seq_len=3)


@pytest.mark.parametrize(("scheme", "kind"), [("s3", "list"), ("hf", "tree")])
def test_a_listing_goes_on_from_the_page_that_failed(server, tmp_path, monkeypatch, scheme, kind):
    monkeypatch.setattr("support.object_server.PAGE", 2)
    many("llmc", tmp_path, 8)
    faults = itertools.cycle([None, 503])
    server.fault = lambda request: request.kind == kind and next(faults)
    assert len(server.corpus(tmp_path, scheme).shards) == 8
    assert [request.kind for request in server.requests].count(kind) == 7


def test_after_a_lasting_fault_the_other_urls_are_not_tried(server):
    server.fault = lambda request: 400
    with pytest.raises(ShardError, match="HTTP 400"):
        server.corpus([f"/{i}.bin" for i in range(500)], "http")
    assert len(server.requests) <= 64


def test_shards_that_index_dir_lacks_are_not_read_at_open(server, tmp_path):
    many("llmc", tmp_path, 60)
    cli("index", tmp_path / "part_0.bin", "--eos-id", 2, "--index-dir", tmp_path / ".indexes")
    with pytest.warns(UserWarning, match="index"):
        server.corpus(tmp_path, eos_id=2, index_dir=tmp_path / ".indexes")
    assert len(server.requests) < 10


def test_a_child_gets_the_query_of_a_mask(server, tmp_path):
    files = shards.llmc(tmp_path / "a.bin", [5, 6, 7]), shards.raw(tmp_path / "m", [1, 0, 1], "u1")
    tokens, mask = (f"{server.url(path, 'http')}?key={path.name}" for path in files)
    corpus = for_a_child(Corpus(tokens, label_masks=[mask]))
    assert rows(corpus, "targets", seq_len=3) == [[-100, 7, -100]]
    assert {request.query["key"] for request in server.requests if request.name == "m"} == {"m"}


def test_the_hub_is_asked_once_for_each_file_of_one_commit(server, tmp_path):
    many("written", tmp_path, 2)
    corpus = server.corpus(tmp_path, "hf")
    server.commit = "c" * 40
    documents(corpus)
    asked = Counter(r.name for r in server.requests if r.kind == "resolve" and "json" not in r.name)
    assert len(asked) == 4
    assert set(asked.values()) == {1}
    assert not any("authorization" in r.headers for r in server.requests if r.kind == "get")
    documents(for_a_child(corpus))
    assert [request.kind for request in server.requests].count("commit") == 1


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_names_that_are_no_paths_are_passed_over(server, tmp_path, scheme, monkeypatch):
    monkeypatch.setattr("support.object_server.PAGE", 2)
    (tmp_path / "d/more").mkdir(parents=True)
    for i, name in enumerate(["-a", "b", "c", "more/d"]):
        shards.llmc(tmp_path / f"d/{name}.bin", [i])
    server.odd_names = ["/", "../", "./", "Icon\t.bin"]  # The first is of a key like d//log.txt.
    corpus = server.corpus(tmp_path / "d/**/*.bin", scheme)
    assert corpus.tokens(0, corpus.num_tokens).tolist() == [0, 1, 2, 3]
    assert len({"authorization" in request.headers for request in server.requests}) == 1


@pytest.mark.parametrize(
    ("url", "error", "cause"),
    [
        ("s3://bucket/none/*.bin", ShardError, "no file, folder, Megatron prefix or glob match"),
        ("s3://bucket/none.bin", ShardError, "no file, folder, Megatron prefix or glob match"),
        ("{}/bucket/none.bin?key=hidden", ShardError, r"none.bin: it does not exist \(HTTP 404"),
        ("{}/bucket/*.bin", ShardError, "plain HTTP can't list"),
        ("s3://", ConfigError, "names no bucket"),
        ("hf://gpt2", ConfigError, "hf://datasets/owner/name"),
        ("s3://me:hidden@bucket/a.bin", ConfigError, "Pass them as storage_options"),
        ("az://box/a.bin?sv=1&sig=hidden", ConfigError, "Pass them as storage_options"),
        ("s3a://me:hidden@bucket/a.bin", ShardError, "start with s3://, gs://"),
        (" https://host/a.bin?key=hidden", ShardError, "^' https://host/a.bin'"),
        (Path("http://host/a.bin?key=hidden"), ShardError, "must be a str, not a Path"),
        (Path("s3://bucket/a.bin"), ShardError, "must be a str, not a Path"),
    ],
)
def test_urls_that_name_nothing(server, url, error, cause):
    options = server.options() if str(url).startswith("s3") else {}
    with pytest.raises(error, match=cause) as raised:
        Corpus(
            url.format(server.endpoint) if isinstance(url, str) else url, storage_options=options
        )
    assert "hidden" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regoin": "hidden"}, "'regoin' is not valid"),
        ({"skip_signature": "hidden"}, "as boolean"),
        ({"retry_config": {"retry_timeout": 60}}, "timedelta"),
        ({"retry_config": None}, "timedelta"),
        ({"retry_config": {"retries": 3}}, "max_retries"),
        ({"retry_config": {"backoff": {"init_backoff": 1}}}, "init_backoff"),
        ({"endpoint": "127.0.0.1:9"}, "starts with http://"),
        ({"access_key_id": "hidden\n"}, "line break"),
        ({"credential_provider": lambda: None}, "can't be pickled"),
    ],
)
def test_wrong_storage_options(server, options, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        server.corpus("/a.bin", storage_options=options)
    assert "hidden" not in str(raised.value)
    with pytest.raises(ConfigError, match="storage_options must be a dict, not a str"):
        Corpus("s3://bucket/a.bin", storage_options="hidden")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://me:hidden@127.0.0.1:9/a.bin?sig=hidden&b=hidden", "http://…@127.0.0.1:9/a.bin?…"),
        ("HTTPS://hidden@127.0.0.1/a.bin?hidden", "HTTPS://…@127.0.0.1/a.bin?…"),
        ("s3://hidden:hidden/hidden@bucket/a.bin", "s3://…@bucket/a.bin"),
        ("az://container@account/a.bin?sig=hidden", "az://container@account/a.bin?…"),
        ("hf://datasets/a/b@main/part_?.bin", "hf://datasets/a/b@main/part_?.bin"),
    ],
)
def test_a_url_in_the_wrong_place_is_shown_without_its_keys(tmp_path, url, shown):
    corpus = written(tmp_path, [5, 6])
    for mistake in (
        lambda: Corpus([[url]]),
        lambda: Blend({"web": (url, 0.7)}),
        lambda: Blend({url: 0.7}),
        lambda: corpus.find((url, 0, 1)),
    ):
        with pytest.raises(ConfigError) as raised:
            mistake()
        assert shown in str(raised.value)
        assert "hidden" not in f"{raised.value} {raised.value!r}"


def test_nothing_is_written_to_a_url():
    with pytest.raises(ConfigError, match="folder must be on this machine"):
        Writer("s3://bucket/out", dtype="uint16")


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ConfigError, match=r"needs obstore.*tokenfeed\[remote\]"):
        Corpus("s3://bucket/a.bin")
