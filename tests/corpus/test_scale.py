"""Sizes at the edges. Each test runs in a child, with little memory to spare."""

import mmap
import os
import resource
import warnings
from pathlib import Path

import numpy as np
import pytest

from support import shards
from support.helpers import in_child, plain, rows, rows_of
from tokenfeed import ConfigError, Corpus, Loader, ShardError


def bytes_of(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def cap_memory(megabytes):
    resource.setrlimit(resource.RLIMIT_DATA, (bytes_of("VmData") + megabytes * 2**20,) * 2)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    originals = [shards.raw(folder / f"{i}.bin", [10 + i, 2]) for i in range(97)]
    for i in range(97, 100_000):
        os.link(originals[i % 97], folder / f"{i}.bin")
    return folder


@in_child
def test_100_000_shards_with_64_descriptors(many, io):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    cap_memory(500)
    corpus = Corpus(many, dtype="uint16", eos_id=2, io=io)
    found = rows(corpus, seq_len=2, batch_size=1000, packing="greedy")
    assert found == [[10 + i % 97, 2] for i in range(100_000)]


def read_every_copy(tmp_path, copies, io):
    """Opens a sparse shard of 1 GiB many times over, and checks the last token of each."""
    with (path := tmp_path / "a.bin").open("wb") as file:
        file.seek(2**30 - 2)
        file.write(b"\7\0")
    corpus = Corpus([path] * copies, format="raw", dtype="uint16", io=io)
    ends = range(2**29, corpus.num_tokens + 1, 2**29)
    assert [corpus.tokens(end - 1, end)[0] for end in ends] == [7] * copies
    return corpus


def gibibytes_mapped(tmp_path):
    return Path("/proc/self/maps").read_text().count(str(tmp_path / "a.bin"))


@pytest.mark.parametrize("mode", ["auto", "mmap"])
@in_child
def test_mappings_leave_most_of_a_limited_address_space_to_the_model(tmp_path, mode):
    limit = 2 * bytes_of("VmSize") + 32 * 2**30
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    corpus = read_every_copy(tmp_path, limit // 2**30 + 9, mode)
    with mmap.mmap(-1, 24 * 2**30, prot=0, flags=mmap.MAP_PRIVATE):
        assert corpus.tokens(0, 1) == 0


@in_child
def test_the_bytes_mapped_and_so_the_page_tables_are_bounded(tmp_path):
    for _ in range(2):  # The second corpus gets what the first has given back.
        corpus = read_every_copy(tmp_path, 200, "mmap")
        assert 120 < gibibytes_mapped(tmp_path) <= 128
        del corpus


@in_child
def test_tokens_beyond_2_to_the_32(tmp_path, io):
    cap_memory(300)
    lengths = [2**31 - 1] * 2 + [2**20 + 2, 4]
    offsets = 2 * np.cumsum([0, *lengths])
    prefix = shards.megatron(tmp_path / "a", [[]] * 4, lengths=lengths, offsets=offsets[:-1])
    with open(f"{prefix}.bin", "r+b") as file:
        file.seek(offsets[3])
        file.write(np.array([5, 6, 7, 8], "u2").tobytes())
    corpus = Corpus(prefix, io=io)
    assert corpus.tokens(2**32 + 2**20, corpus.num_tokens).tolist() == [5, 6, 7, 8]
    for packing in ("concat", "greedy"):
        loader, resumed = (
            Loader(corpus, seq_len=2**16, batch_size=1, packing=packing) for _ in "12"
        )
        loader.seek(len(loader) - 1)
        resumed.load_state_dict(loader.state_dict())
        [last] = rows_of(resumed)
        assert [id for id in last if id] == [5, 6, 7, 8]
        assert loader.explain(loader.step)[0][-1].offset == 2**32 + 2**20


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize("giant", [True, False], ids=["one document", "ten million documents"])
@in_child
def test_the_longest_and_shortest_documents(tmp_path, packing, giant, io):
    tokens = np.full(40_000_000 if giant else 10_000_000, 5 if giant else 2, "uint8")
    tokens[-1] = 2
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", tokens, "uint8"), eos_id=2, io=io)
    warnings.filterwarnings("ignore", ".*the documents are huge")
    cap_memory(1200)
    fields = ("input_ids", "num_labels")
    loader = Loader(
        corpus,
        seq_len=2000,
        batch_size=50,
        packing=packing,
        isolate=True,
        shuffle=giant,
        fields=fields,
    )
    totals = np.sum(
        [(batch["input_ids"].numpy().sum(), batch["num_labels"]) for batch in loader], 0
    )
    assert totals.tolist() == [tokens.sum(), len(tokens) - 20_000 if giant else 0]
    assert corpus.num_documents == (1 if giant else len(tokens))


@in_child
def test_more_ranks_than_rows(tmp_path, io):
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", [5, 6, 7]), io=io)
    options = dict(seq_len=2, batch_size=2, world_size=2**20, fields=("input_ids", "num_targets"))
    for rank, first in [(0, [5, 6]), (1, [7, 0]), (2, [0, 0]), (2**20 - 1, [0, 0])]:
        expected = {"input_ids": [first, [0, 0]], "num_targets": 2}
        assert list(map(plain, Loader(corpus, rank=rank, **options))) == [expected]
    with pytest.raises(ConfigError, match="leaves no batch"):
        next(Loader(corpus, rank=0, drop_last=True, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"seq_len": 2**40},
        {"batch_size": 2**40},
        {"seq_len": 2**24, "batch_size": 17},
        {"prefetch": 2**40},
        {"prefetch": 1024, "seq_len": 2**24, "batch_size": 16},
        {"num_threads": 2**40},
        {"max_segments": 2**40},
        {"world_size": 2**40, "rank": 0},
        {
            "world_size": 2**20,
            "rank": 0,
            "batch_size": 2**20,
            "repeat": True,
            "fields": "num_targets",
        },
    ],
    ids=str,
)
@in_child
def test_absurd_sizes_are_refused_before_they_are_allocated(counting, options):
    corpus = counting(10)
    cap_memory(100)
    with pytest.raises(ConfigError, match=next(iter(options))):
        next(Loader(corpus, **{"seq_len": 2, "batch_size": 1, **options}))


@pytest.mark.parametrize("spread", [1, 3, 200])
def test_many_shards_of_any_sizes_open_in_order_and_name_their_first_fault(tmp_path, spread):
    sizes = np.random.default_rng(0).integers(5, 5 + spread, 300) * (np.arange(300) % 50 != 7)
    parts = np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])
    paths = [shards.llmc(tmp_path / f"a_{i}.bin", part) for i, part in enumerate(parts)]
    corpus = Corpus(tmp_path)
    found = [corpus.tokens(at, at + 1)[0] for at in range(corpus.num_tokens)]
    assert found == list(range(sizes.sum()))
    for path in paths[201:]:
        os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ShardError, match=r"a_201\.bin"):
        Corpus(tmp_path)
