"""A rank keeps its blocks from one run to the next, and holds only so many."""

import os
import signal
import time

import numpy as np
import pytest

from support import shards
from support.helpers import geometry, in_child, plain
from tokenfeed import Blend, Corpus, Loader, ShardError

ROW, BLOCK_ROWS = 8, 64


@pytest.fixture
def make(server, tmp_path):
    """Makes a blend's loader from the bucket, or with `Corpus` from the same files on disk."""

    def loader(open=server.corpus, sources=2, **options):
        blend = {str(i): (open(tmp_path / f"{i % 2}.bin", eos_id=2), 1 + i) for i in range(sources)}
        options = dict(seq_len=ROW, batch_size=4, shuffle="blocks", lanes=4) | options
        with geometry(blocks=(ROW * BLOCK_ROWS, 1, BLOCK_ROWS)):
            loader = Loader(Blend(blend), **options)
        loader.state_dict()  # This takes the fingerprint.
        server.requests.clear()
        return loader

    for i in range(2):
        tokens = np.random.default_rng(i).integers(2, 12, 2**20)
        shards.llmc(tmp_path / f"{i}.bin", tokens)
    return loader


def ranges(server):
    return [(request.name, request.headers["range"]) for request in server.requests]


def with_changes(loader, steps=60):
    batches = []
    for step in range(steps):
        loader.set_weights({"0": 1 + step % 3 / 10})
        batches.append(plain(next(loader)))
        time.sleep(0.003)  # So that batches are made ahead, also beyond the end of a round.
    return batches


@pytest.mark.parametrize(
    "options", [{}, dict(packing="dense"), dict(packing="dense", shuffle=False, lanes=None)]
)
def test_new_weights_fetch_no_block_again(server, make, options):
    expected = with_changes(make(Corpus, **options))
    assert with_changes(make(**options)) == expected
    assert 0 < len(ranges(server)) == len(set(ranges(server)))


def test_a_nearby_seek_fetches_no_block_again_and_a_far_one_gives_its_own_rows(server, make):
    local, loader = make(Corpus), make()
    for step in (5, 9, 2, 2, 30):
        loader.seek(step)
        assert plain(next(loader)) == plain(local.batch_at(step))
        assert plain(loader.batch_at(4000)) == plain(local.batch_at(4000))
    blocks = [(each.name, each.headers["range"]) for each in server.requests if each.size > 100]
    assert 0 < len(blocks) == len(set(blocks))
    for step in (3000, 7):
        loader.seek(step)
        assert plain(next(loader)) == plain(local.batch_at(step))


def test_after_ctrl_c_a_block_that_hangs_is_asked_for_again(server, make):
    def hang_once(request):
        if len(server.requests) == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
            return "hang"

    expected, loader = plain(next(make(Corpus, sources=1, lanes=1))), make(sources=1, lanes=1)
    server.fault = hang_once
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        next(loader)
    signal.signal(signal.SIGUSR1, before)
    assert plain(next(loader)) == expected
    assert loader.stats()["wait_seconds"] < 15  # The first request is given up only after 20 s.


def test_after_an_error_the_blocks_are_fetched_again(server, make):
    expected, loader = plain(next(make(Corpus))), make()
    server.fault = lambda request: 403
    with pytest.raises(ShardError, match="ermission"):
        next(loader)
    server.fault = lambda request: None
    assert plain(next(loader)) == expected


def test_the_end_of_a_loop_frees_the_blocks(server, make):
    loader = make(num_batches=3)
    list(loader)
    fetched = sorted(ranges(server))
    loader.seek(0)
    list(loader)
    assert sorted(ranges(server)) == sorted(2 * fetched) != []


def test_a_forked_child_does_not_wait_for_its_parents_blocks(server, make):
    expected = plain(make(Corpus, sources=1).batch_at(BLOCK_ROWS))
    with make(sources=1) as loader:
        server.fault = lambda request: "hang" if len(server.requests) > 4 else None
        next(loader)  # It needs the four blocks of the first round.
        while len(server.requests) < 8:
            time.sleep(0.01)
        loader.seek(BLOCK_ROWS)
        server.fault = lambda request: None

        @in_child
        def go_on():
            assert plain(next(loader)) == expected

        go_on()


@pytest.mark.parametrize("packing", ["concat", "dense"])
def test_beyond_its_bound_a_rank_reads_rows_instead_of_blocks(server, make, packing):
    options = dict(sources=30, lanes=1024, batch_size=1, rank=21, world_size=64, num_batches=300)
    expected = list(map(plain, make(Corpus, packing=packing, **options)))
    assert list(map(plain, make(packing=packing, **options))) == expected
    blocks = sum(request.size >= 2 * ROW * BLOCK_ROWS for request in server.requests)
    assert len(server.requests) > blocks > 0
    # These steps all lie in each source's first round. `dense` reads any other block to pack it.
    assert packing == "dense" or blocks <= 6 * 1024 // 64 + 40
