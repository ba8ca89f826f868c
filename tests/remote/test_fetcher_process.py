"""Ctrl-C, close(), fork and death, with the child process that reads URLs."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from support import shards
from support.helpers import for_a_child, geometry, in_child, plain, take
from support.login_server import own_certificate
from tokenfeed import Corpus, Loader


@pytest.fixture
def make(server, tmp_path):
    """Makes a loader of a URL; or if `scheme` is None, of its file."""
    path = shards.llmc(tmp_path / "a.bin", np.arange(9000))

    def make(scheme="s3", shuffle="blocks"):
        with geometry(blocks=(128, 4, 2)):
            corpus = server.corpus(path, scheme) if scheme else Corpus(path)
            return Loader(corpus, seq_len=32, batch_size=8, shuffle=shuffle)

    return make


def fetchers_of(parent):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            is_child = int((process / "stat").read_text().rpartition(")")[2].split()[1]) == parent
            found += [int(process.name)] * (
                is_child and b"_fetcher" in (process / "cmdline").read_bytes()
            )
        except OSError:
            continue
    return found


def is_running(id):
    try:
        return bool(Path(f"/proc/{id}/cmdline").read_bytes())  # A zombie's is empty.
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("fault", ["hang", 503])
@pytest.mark.parametrize("call", ["blocks", "rows", "tokens", "open"])
def test_ctrl_c_ends_a_wait_and_the_loader_goes_on(server, make, tmp_path, fault, call):
    shuffle = True if call == "rows" else "blocks"
    loader, corpus = make(shuffle=shuffle), server.corpus(tmp_path)
    server.fault = lambda request: fault
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    calls = {"tokens": lambda: corpus.tokens(0, 9), "open": make}
    with pytest.raises(KeyboardInterrupt):
        calls.get(call, lambda: next(loader))()
    assert loader.state_dict() == make(None, shuffle).state_dict()
    server.fault = lambda request: None
    assert list(map(plain, loader)) == list(map(plain, make(None, shuffle)))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_close_withdraws_the_requests(server, make, shuffle):
    loader = make(shuffle=shuffle)
    server.fault = lambda request: 503
    server.requests.clear()
    (waiting := threading.Thread(target=pytest.raises, args=(Exception, next, loader))).start()
    wait_until(lambda: len(server.requests) > 8)
    loader.close()
    waiting.join()

    def is_quiet():
        names = (thread.read_text() for thread in Path("/proc/self/task").glob("*/comm"))
        server.requests.clear()
        time.sleep(0.5)
        return not server.requests and "tokenfeed-fetch\n" not in names

    wait_until(is_quiet)


def test_a_forked_child_has_a_fetcher_of_its_own(make):
    loader, expected = make(), list(map(plain, make(None)))
    take(loader, 2)

    @in_child
    def go_on():
        assert list(map(plain, take(loader, 20))) == expected[2:22]
        assert len(fetchers_of(os.getpid())) == 1

    go_on()
    assert list(map(plain, take(loader, 20))) == expected[2:22]


@pytest.mark.parametrize("scheme", ["s3", "http", "hf"])
def test_a_pickle_goes_on(make, scheme):
    take(loader := make(scheme), 2)
    with geometry(blocks=(128, 4, 2)):
        assert (copy := for_a_child(loader)).step == 2
    assert list(map(plain, take(copy, 20))) == list(map(plain, make(None)))[2:22]


def test_a_killed_fetcher_is_replaced(server, make):
    loader, victims = make(), fetchers_of(os.getpid())

    def kill(request):
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)

    assert victims
    server.fault = kill
    assert list(map(plain, loader)) == list(map(plain, make(None)))


def test_a_killed_trainer_leaves_no_fetcher_even_if_its_child_lives(server, make, tmp_path):
    code = f"""
        import os, sys, tokenfeed
        corpus = tokenfeed.Corpus({server.url(tmp_path / "a.bin", "http")!r})
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        print(flush=True)
        while True:
            corpus.tokens(0, 9)
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        server.fault = lambda request: "hang"
        [fetcher] = fetchers_of(trainer.pid)
        assert os.getsid(fetcher) == fetcher  # So a Ctrl-C in the terminal doesn't reach it.
        trainer.kill()
        wait_until(lambda: not is_running(fetcher))


def test_many_signed_urls_under_a_low_limit_on_open_files(server, tmp_path, monkeypatch):
    own_certificate(tmp_path / "ca.pem")  # Each URL's store loads all that are trusted, slowly.
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    for i in range(150):
        shards.llmc(tmp_path / f"{i:03}.bin", [i] * 65)
    code = f"""
        import os, resource, tokenfeed
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        urls = [f"{server.endpoint}/bucket/{{i:03}}.bin?signature=signed-1" for i in range(150)]
        corpus = tokenfeed.Corpus(urls, storage_options={{"retry_config": {{"max_retries": 0}}}})
        loader = tokenfeed.Loader(corpus, seq_len=65, batch_size=75, shuffle=True)
        print(len({{int(row[0]) for batch in loader for row in batch["input_ids"]}}))
    """
    server.fault = lambda request: time.sleep(0.005)  # So that many requests overlap.
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)]) == b"150\n"


def test_the_fetcher_keeps_none_of_the_trainers_files(make, monkeypatch):
    monkeypatch.setenv("AWS_UNUSED", "for a new fetcher")
    reader, writer = os.pipe2(os.O_NONBLOCK)  # Unlike those of os.pipe, these are inherited.
    loader = make()
    os.close(writer)
    with open(reader, "rb") as pipe, loader:
        assert pipe.read() == b""  # It would be None while the fetcher held the other end.
