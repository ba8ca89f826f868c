import multiprocessing
import os
import pickle
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from support import shards
from support.helpers import firsts, in_child, take
from tokenfeed import Blend, Corpus, Loader, MaskedLM
from tokenfeed.compat.megatron import build_loaders

SCRIPT = """
import os, signal, sys, threading, tokenfeed
corpus = tokenfeed.Corpus(sys.argv[1], io=sys.argv[2])
loader = tokenfeed.Loader(corpus, seq_len=9, batch_size=2, repeat=True)
for batch in loader:
    {}
"""
CTRL_C_SOON = "threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()"


@pytest.fixture
def path(tmp_path):
    return shards.llmc(tmp_path / "a.bin", range(3, 4003))


@pytest.mark.parametrize(
    ("body", "status", "last_line"),
    [
        ("break", 0, None),
        ("sys.exit(3)", 3, None),
        ("1 / 0", 1, "ZeroDivisionError"),
        (f"if loader.step == 1: {CTRL_C_SOON}", -signal.SIGINT, "KeyboardInterrupt"),
    ],
)
def test_leaving_a_loop_ends_the_process_quietly(python, path, io, body, status, last_line):
    done = python.run(SCRIPT.format(body), path, io)
    lines = done.stderr.splitlines()
    assert done.returncode == status
    assert lines[-1].startswith(last_line) if last_line else lines == []


@in_child
def test_an_idle_loader_never_wakes_and_leaves_nothing_in_shared_memory(path, io):
    def wakings():
        tasks = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        with_counts = [Path(f"/proc/self/task/{task}/status").read_text() for task in sorted(tasks)]
        return [
            (text.split("State:")[1].split()[0], text.split("voluntary_ctxt")[1:])
            for text in with_counts
        ]

    shared = Path("/proc/self/maps").read_text().count("/dev/shm")
    loader = Loader(Corpus(path, io=io), seq_len=9, batch_size=2, repeat=True, num_threads=3)
    next(loader)
    before = None
    while before != (before := wakings()) or any(state != "S" for state, _ in before):
        time.sleep(0.1)
    time.sleep(0.5)
    assert (wakings(), len(before)) == (before, 4)
    assert Path("/proc/self/maps").read_text().count("/dev/shm") == shared


@in_child
def test_forking_while_another_thread_reads_never_deadlocks(path, io):
    loader = Loader(Corpus(path, io=io), seq_len=10, batch_size=1, repeat=True)
    (reader := threading.Thread(target=lambda: all(loader), daemon=True)).start()
    while loader.step == 0:
        time.sleep(0.001)
    for _ in range(30):
        if (child := os.fork()) == 0:
            step = loader.step
            os._exit(firsts(take(loader, 2)) != [3 + 10 * (n % 400) for n in (step, step + 1)])
        assert os.waitpid(child, 0)[1] == 0
    assert reader.is_alive()


def in_two_threads(function, *arguments):
    threads = [threading.Thread(target=function, args=arguments) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@in_child
def test_threads_share_batches_that_outlive_everything(path, io):
    loader = Loader(Corpus(path, io=io), seq_len=2, batch_size=1, num_threads=2)
    loop, batches = iter(loader), []
    in_two_threads(batches.extend, loop)
    del loader, loop
    assert sorted(firsts(batches)) == list(range(3, 4003, 2))


@in_child
def test_threads_share_megatrons_samples(tmp_path):
    shards.megatron(tmp_path / "a", [range(6001)])
    options = dict(seq_len=2, batch_size=1, num_samples=(None, 0, 0), split="1", seed=0)
    loop, batches = iter(build_loaders(tmp_path / "a", **options)[0]), []
    in_two_threads(batches.extend, loop)
    assert sorted(batch["tokens"][0, 0] for batch in batches) == list(range(0, 6000, 2))


def test_loaders_go_to_a_spawned_process_with_their_position(path, io):
    corpus = Corpus(path, io=io).split(1, 1)[1]
    masked = dict(transform=MaskedLM(1, (3, 9), [2]), fields=iter(["input_ids"]), dtype=torch.int32)
    loaders = [
        Loader(corpus, seq_len=9, batch_size=2, shuffle=True),
        Loader(Blend({"a": (corpus, 1), "b": (corpus, 2)}), seq_len=9, batch_size=2, **masked),
    ]
    for loader in loaders:
        take(loader, 3)
        loader.set_batch_size(3)
    assert len(pickle.dumps(loaders)) < 3000
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found = pool.starmap(take, [(loader, 4) for loader in loaders])
        assert list(map(firsts, found)) == [firsts(take(loader, 4)) for loader in loaders]
