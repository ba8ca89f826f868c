"""Faults that pass are tried again; the others are errors that leave the state valid."""

import itertools
import json
import os
import random
import threading
import time
import traceback
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest

from support import shards
from support.helpers import geometry, plain, take, written
from support.object_server import KEY, SECRET, TOKEN, ObjectServer
from tokenfeed import Corpus, Loader, ShardError
from tokenfeed._fetcher import retry
from tokenfeed._fetcher.messages import Failure

IMPATIENT = {"client_options": {"read_timeout": "200ms"}}
ORDERS = [dict(packing="dense", shuffle="blocks", lanes=4), dict(packing="best_fit", shuffle=True)]


@pytest.fixture
def prefixes(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 30, (2, 100))
    return [
        shards.megatron(tmp_path / f"part_{i}", shards.counting_documents(own, first=10 + 3000 * i))
        for i, own in enumerate(lengths)
    ]


def loader_of(corpus, **options):
    with geometry(512, 2048, (128, 4, 2)):
        return Loader(corpus, seq_len=32, batch_size=8, **options or ORDERS[0])


def epoch(corpus, **options):
    return list(map(plain, loader_of(corpus, **options)))


def assert_no_secret(text):
    assert not any(secret in text for secret in (KEY, SECRET, TOKEN, "signed-"))


@pytest.mark.parametrize("fault", [503, 429, 500, 408, "cut", "drop", "hang"])
def test_a_fault_that_passes_is_tried_again(server, prefixes, fault):
    seen = set()

    def first_of_its_kind(request):
        kind = request.kind, request.name[-3:], request.size > 200
        return None if kind in seen else seen.add(kind) or fault

    server.fault = first_of_its_kind
    assert epoch(server.corpus(prefixes, storage_options=IMPATIENT)) == epoch(Corpus(prefixes))
    assert len(seen) >= 4


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("scheme", ["s3", "http", "hf"])
def test_an_epoch_is_exact_if_one_request_in_five_fails(server, prefixes, scheme, order):
    chance = random.Random(0)
    faults = [503, 429, 500, "cut", "drop"]
    server.fault = lambda request: chance.random() < 0.2 and chance.choice(faults)
    assert epoch(server.corpus(prefixes, scheme), **order) == epoch(Corpus(prefixes), **order)


def test_a_long_body_goes_on_after_a_cut(server, tmp_path):
    shards.llmc(tmp_path / "a.bin", tokens := np.arange(2**21) % 50_000)
    corpus, cuts = server.corpus(tmp_path), iter(["cut", "cut"])
    server.fault = lambda request: next(cuts, None)
    assert np.array_equal(corpus.tokens(0, 2**21), tokens)
    first, second, third = (request.size for request in server.requests[-3:])
    assert first > second > third


def test_an_expired_signed_url_of_the_hub_is_renewed(server, prefixes):
    loader = loader_of(server.corpus(prefixes, "hf"))
    server.signature = "signed-2"
    assert list(map(plain, loader)) == epoch(Corpus(prefixes))


def test_the_hub_is_left_alone_for_as_long_as_it_asks(server, prefixes):
    times = []

    def throttle(request):
        if request.kind == "commit":
            times.append(time.monotonic())
            return len(times) == 1 and (429, {"Retry-After": "1"})

    server.fault = throttle
    server.corpus(prefixes, "hf")
    assert len(times) == 2
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize(
    ("kind", "name"), [("commit", ""), ("tree", ""), ("resolve", ".bin"), ("resolve", ".json")]
)
def test_the_hubs_rate_limit_is_waited_for(server, tmp_path, kind, name):
    written(tmp_path, [5, 6, 7])
    refused, until = [], []

    def throttle(request):
        is_read = name != ".json" or until or "range" in request.headers
        if request.kind == kind and request.name.endswith(name) and is_read:
            until.append(time.monotonic() + 1)
            if time.monotonic() < until[0]:
                return refused.append(request) or (429, {"RateLimit": '"api";r=0;t=1'})

    server.fault = throttle
    assert server.corpus(tmp_path, "hf").tokens(0, 3).tolist() == [5, 6, 7]
    assert 1 <= len(refused) <= 2


class Clock:
    now = 0

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(retry, "time", clock := Clock())
    clock.monotonic = lambda: clock.now
    return clock


def test_an_outage_of_two_minutes_costs_that_time_and_one_line(clock, capsys):
    times = []

    def attempt():
        times.append(clock.now)
        if clock.now < 120:
            raise Failure("the server is down. Wait.", "unreachable")
        return "tokens"

    assert retry.retried(attempt, "http://a/b?signed-1", {}, clock.sleep, True) == "tokens"
    assert times[1] <= 0.05
    assert 120 <= times[-1] <= 123
    assert len(times) < 90
    assert capsys.readouterr().err == "tokenfeed: http://a: the server is down; still trying.\n"


@pytest.mark.parametrize(("is_listed", "seconds"), [(True, 900), (False, 10)])
def test_tries_end_and_sooner_if_the_server_never_answered(clock, is_listed, seconds):
    def attempt():
        raise Failure("it is down.", "unreachable")

    with pytest.raises(Failure, match="s of tries, it is down"):
        retry.retried(attempt, "s3://never/a", {}, clock.sleep, is_listed)
    assert seconds <= clock.now <= seconds + 3


def test_a_long_wait_for_the_hub_is_explained(clock, capsys):
    def attempt():
        if clock.now < 200:
            error = Exception()
            error.response = SimpleNamespace(status_code=429, headers={"RateLimit": "a;r=0;t=200"})
            raise error

    retry.retried(attempt, "hf://datasets/a/b/c", {}, clock.sleep, False)
    assert 200 <= clock.now <= 200.05
    assert "requests is used up (HTTP 429), and it asks to wait 200 s" in capsys.readouterr().err


def test_the_users_retry_config_is_followed(clock):
    times = []

    def attempt():
        times.append(clock.now)
        raise Failure("it is down.", "busy")

    pauses = dict(init_backoff=timedelta(seconds=1), max_backoff=timedelta(seconds=40), base=10)
    config = {"retry_config": {"max_retries": 4, "backoff": pauses}}
    with pytest.raises(Failure, match="it is down"):
        retry.retried(attempt, "s3://a/b", config, clock.sleep, True)
    for pause, most in zip(np.diff(times), [1, 10, 40, 40], strict=True):
        assert most / 2 <= pause <= most


def test_max_retries_counts_for_a_listing_too(server, tmp_path):
    server.fault = lambda request: 503
    with pytest.raises(ShardError, match="HTTP 503"):
        server.corpus(tmp_path, storage_options={"retry_config": {"max_retries": 2}})
    assert len(server.requests) == 3


def test_a_server_that_goes_down_and_comes_back(prefixes, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("AWS_UNUSED", "1")  # So that a new fetcher starts, whose log is captured.
    loader = loader_of((server := ObjectServer(tmp_path)).corpus(prefixes))
    server.close()
    again = []
    threading.Timer(7, lambda: again.append(ObjectServer(tmp_path, server.server_port))).start()
    assert list(map(plain, loader)) == epoch(Corpus(prefixes))
    again[0].close()
    [line] = capfd.readouterr().err.splitlines()
    assert "s3://bucket: the server can't be reached (it refuses connections); still trying" in line


def overwrite(server, path):
    before = path.stat().st_mtime
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, (before + 1, before + 1))


def ignore_conditions(server, path):
    server.obeys_conditions = False
    overwrite(server, path)


LASTING = {
    "no permission": (lambda s, _: setattr(s, "fault", lambda r: 403), "denied .* Check the keys"),
    "missing": (lambda _, path: path.unlink(), "does not exist .* restore it"),
    "changed": (overwrite, "has changed .* Restore it"),
    "changed unconditionally": (ignore_conditions, "has changed .* Restore it"),
    "shrunk": (lambda _, path: os.truncate(path, 2), "has changed .* Restore it"),
    "region": (lambda s, _: setattr(s, "fault", lambda r: 301), 'another region.*"region"'),
    "no ranges": (
        lambda s, _: setattr(s, "fault", lambda r: "whole"),
        "whole file .* ranges",
    ),
    "down": (lambda s, _: setattr(s, "fault", lambda r: 503), "of tries, .*HTTP 503.* Try again"),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("fault", LASTING)
def test_a_lasting_fault_is_an_error_and_the_state_stays_valid(
    server, prefixes, tmp_path, fault, scheme, order, capfd
):
    cause_fault, words = LASTING[fault]
    options = server.options(scheme, retry_config={"retry_timeout": timedelta(seconds=0.1)})
    query = "?signature=signed-1" * (scheme == "http")
    urls = [server.url(prefix, scheme) + query for prefix in prefixes]
    loader = loader_of(corpus := Corpus(urls, storage_options=options), **order)
    expected, found = epoch(Corpus(prefixes), **order), list(map(plain, take(loader, 2)))
    (loader := loader_of(corpus, **order)).seek(2)  # This one has fetched nothing ahead.
    loader.state_dict()
    original = (path := tmp_path / "part_1.bin").read_bytes()
    cause_fault(server, path)
    with pytest.raises(ShardError, match=rf"^{scheme}://\S+/part_\d\.\w+: .*{words}") as raised:
        found.extend(map(plain, loader))
    state = loader.state_dict()
    assert_no_secret("".join(traceback.format_exception(raised.value)) + capfd.readouterr().err)
    assert_no_secret(f"{json.dumps(state)} {corpus!r} {corpus.shards} {corpus._options} {loader!r}")
    path.write_bytes(original)
    (resumed := loader_of(Corpus(prefixes), **order)).load_state_dict(state)
    assert found + list(map(plain, resumed)) == expected


def test_a_loader_goes_on_once_the_permission_is_back(server, prefixes):
    loader = loader_of(server.corpus(prefixes))
    server.fault = lambda request: 403
    with pytest.raises(ShardError):
        next(loader)
    server.fault = lambda request: None
    assert [plain(next(loader)) for _ in range(3)] == epoch(Corpus(prefixes))[:3]


@pytest.mark.parametrize(
    ("fault", "scheme"),
    [*itertools.product(["no permission", "region", "no ranges"], ["s3", "http"])],
)
def test_the_same_faults_at_open(server, prefixes, tmp_path, fault, scheme):
    cause_fault, words = LASTING[fault]
    cause_fault(server, None)
    with pytest.raises(ShardError, match=f"^{scheme}://.*{words}") as raised:
        server.corpus(tmp_path / "part_0.bin", scheme)
    assert_no_secret(str(raised.value))


def test_faults_of_the_hub(server, prefixes):
    with pytest.raises(ShardError, match=r"^hf://.*denied \(HTTP 401\).* HF_TOKEN"):
        server.corpus(prefixes, "hf", {"token": "hf_wrong"})
    server.fault = lambda request: 402
    with pytest.raises(ShardError, match="allowance for downloads is used up"):
        server.corpus(prefixes, "hf")
    server.fault = lambda request: 404
    with pytest.raises(ShardError, match=r"^hf://datasets/org/repo: it does not exist"):
        server.corpus(prefixes, "hf")


def test_an_expired_signed_url_of_the_users_own(server, prefixes):
    corpus = Corpus(server.url(prefixes[0], "http") + "?signature=signed-1")
    server.signature = "signed-2"
    with pytest.raises(ShardError, match="that a signed URL has not expired"):
        corpus.tokens(0, 1)


def test_no_keys(server, prefixes, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    server.fault = lambda request: 404
    options = dict(endpoint=server.endpoint, metadata_endpoint=server.endpoint)
    options["retry_config"] = {"retry_timeout": timedelta(0)}
    with pytest.raises(ShardError, match=r"no keys were given.*AWS_SKIP_SIGNATURE"):
        Corpus(server.url(prefixes[0]), storage_options=options)


@pytest.mark.parametrize("etag", ["", 'W/"{}"'])
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_without_a_strong_etag_the_time_is_compared(server, prefixes, tmp_path, scheme, etag):
    server.etag = etag
    with pytest.warns(UserWarning, match="no strong ETag") as warned:
        corpus = server.corpus(prefixes, scheme)
    assert len(warned) == 1
    assert epoch(corpus) == epoch(Corpus(prefixes))
    overwrite(server, tmp_path / "part_0.bin")
    with pytest.raises(ShardError, match="has changed"):
        corpus.tokens(0, 1)


def test_every_read_is_conditional(server, prefixes):
    epoch(server.corpus(prefixes))
    assert {"if-match" in r.headers for r in server.requests if r.kind == "get"} == {True}
