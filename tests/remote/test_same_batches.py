"""A URL gives the batches and the state of the same files on disk."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from support import shards
from support.helpers import cli, documents, for_a_child, geometry, plain, written
from tokenfeed import Blend, Corpus, Loader, MaskedLM, Writer, convert

FEW, MANY = 3, 19  # Of more than 16 shards, only the first is read at open.
FIELDS = ("input_ids", "targets", "position_ids", "loss_weights")
ORDERS = [
    dict(packing="concat"),
    dict(packing="concat", shuffle=True, isolate=True),
    dict(packing="greedy"),
    dict(packing="best_fit", shuffle=True),
    dict(packing="single", shuffle=True, overflow="truncate"),
    dict(packing="concat", shuffle="blocks", lanes=4, isolate=True),
    dict(packing="dense", shuffle="blocks", lanes=4),
    dict(packing="dense"),
    dict(packing="concat", shuffle="blocks", lanes=4, random_offset=True),
]
pytestmark = pytest.mark.filterwarnings("ignore:.*(truncat|before any of its)")


def parts(count):
    """For each shard: its number, its documents, their tokens, and a mask."""
    random = np.random.default_rng(count)
    for i in range(count):
        own = shards.counting_documents(random.integers(2, 40, 3 + i % 4), first=10 + 300 * i)
        tokens = np.concatenate(own)
        yield i, own, tokens, tokens % 5 > 0


def write(format, folder, count):
    """Returns the paths and the options of the corpus."""
    if format == "litdata":
        return shards.litdata(folder, {f"chunk-0-{i}.bin": d for i, d, *_ in parts(count)}), {}
    if format.startswith("written"):
        with Writer(folder, dtype="uint16", format=format.split()[1], shard_tokens=90) as writer:
            for _, own, *_ in parts(count):
                for document in own:
                    writer.add(document, [0.5] * len(document))
        return folder, {}
    for i, own, tokens, mask in parts(count):
        name = folder / f"part_{i:02}"
        if format in ("llmc", "indexed"):
            shards.llmc(name.with_suffix(".bin"), tokens)
        elif format == "raw":
            shards.raw(name.with_suffix(".bin"), tokens)
        elif format in ("megatron", "fairseq"):
            getattr(shards, format)(name, own)
        elif format == "litpkds":
            shards.litpkds(name.with_suffix(".bin"), [*tokens, *[2] * 9 * (i == count - 1)])
        elif format == "datatrove":
            shards.datatrove(name.with_suffix(".ds"), own, mask=mask)
        elif format == "npy":
            np.save(name, tokens.astype("int32"))
            np.save(f"{name}_mask", mask)
        elif format == "neox":
            shards.megatron(f"{name}_document", own, "int32")
            shards.megatron(f"{name}_label_document", [np.where(mask, tokens, -100)], "int32")
        else:
            shards.dolma(name.with_suffix(".npy"), own, "uint32")
            shards.raw(Path(f"{name}_label_mask.npy"), mask, "uint8")
    if format.endswith("indexed"):
        cli("index", folder, "--eos-id", 2)
        for shard in folder.glob("*.bin"):
            os.utime(shard, (0, 0))  # As an upload does. The local corpus then does without.
    if format == "neox":
        labels = sorted(folder.glob("*_label_document.bin"))
        return folder / "part_??_document.bin", {"label_masks": labels}
    return folder / "*", {"eos_id": 2} | ({"dtype": "uint16"} if format == "raw" else {})


FORMATS = (
    *("llmc", "raw", "npy", "megatron", "fairseq", "litpkds", "litdata", "datatrove", "dolma"),
    *("neox", "indexed", "dolma indexed", "written megatron", "written llmc"),
)


def assert_same(remote, local, **options):
    """Returns the two loaders."""
    with geometry(256, 512, (128, 4, 2)):
        options = dict(seq_len=16, batch_size=2 + local.num_tokens // 200, fields=FIELDS) | options
        options.setdefault("overflow", "split")
        ours, theirs = Loader(remote, **options), Loader(local, **options)
    expected = list(map(plain, theirs))
    assert list(map(plain, ours)) == expected
    for loader, other in itertools.permutations((ours, theirs)):
        loader.set_epoch(0)
        loader.seek(len(expected) - 2)
        next(loader)
        other.load_state_dict(state := loader.state_dict())
        assert other.state_dict() == state
        assert list(map(plain, other)) == expected[-1:]
    return ours, theirs


@pytest.mark.parametrize("count", [FEW, MANY])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_order_and_packing(server, tmp_path, format, count, recwarn):
    (folder := tmp_path / "data").mkdir()
    paths, options = write(format, folder, count)
    local = Corpus(paths, **options)
    recwarn.clear()
    remote = server.corpus(paths, **options)
    assert not recwarn
    assert remote.shards == [s._replace(path=server.url(s.path)) for s in local.shards]
    for order in ORDERS[3::3] if count == MANY else ORDERS:
        ours, theirs = assert_same(remote, local, **order)
    theirs.set_epoch(ours.epoch)
    assert plain(ours.batch_at(1)) == plain(theirs.batch_at(1))
    assert ours.audit() == theirs.audit()
    assert remote.num_documents == local.num_documents
    assert remote.document(-1).tolist() == local.document(-1).tolist()


@pytest.mark.filterwarnings("ignore:.*the index of")
@pytest.mark.parametrize("format", ["raw", "indexed", "megatron", "written llmc"])
def test_a_selection(server, tmp_path, format):
    (folder := tmp_path / "data").mkdir()
    paths, options = write(format, folder, MANY)
    numbers = [*range(40, 60), *range(0, 30, 2), 70, 3, 3, 69]
    remote = server.corpus(paths, **options).select(numbers)
    local = convert(Corpus(paths, **options).select(numbers), tmp_path / "copy", quiet=True)
    assert documents(convert(remote, tmp_path / "fetched", quiet=True)) == documents(local)
    for order in ORDERS:
        order = dict(seq_len=16, batch_size=6, fields=FIELDS, overflow="split") | order
        with geometry(256, 512, (128, 4, 2)):
            ours, theirs = Loader(remote, **order), Loader(local, **order)
        assert list(map(plain, ours)) == list(map(plain, theirs))


def test_a_random_half_takes_few_requests(server, tmp_path):
    shards.megatron(tmp_path / "a", [[7] * 3000] * 600)
    half = server.corpus(tmp_path / "a.bin").split(1, 1, seed=0)[0]
    loader = Loader(half, seq_len=4096, batch_size=16, packing="dense")
    before = len(server.requests)
    assert sum(int((batch["input_ids"] == 7).sum()) for batch in loader) == 900_000
    assert len(server.requests) - before < 20  # It has about 150 runs of documents.


@pytest.mark.parametrize("scheme", ["gs", "http", "hf"])
@pytest.mark.parametrize("format", ["megatron", "litdata", "written llmc"])
def test_every_scheme(server, tmp_path, format, scheme):
    (folder := tmp_path / "a b é%20").mkdir()
    paths, options = write(format, folder, FEW if format == "megatron" else MANY)
    if format == "megatron":
        paths = [index.with_suffix("") for index in sorted(folder.glob("*.idx"))]
    remote = server.corpus(paths, scheme, **options)
    assert_same(remote, Corpus(paths, **options), **ORDERS[6])
    assert documents(for_a_child(remote.split(1, 9)[0])) == documents(
        Corpus(paths, **options).split(1, 9)[0]
    )


@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "hf", "http"])
def test_options_of_the_client_may_stand_beside_the_keys(server, tmp_path, scheme):
    path = shards.llmc(tmp_path / "a.bin", [5, 6])
    options = {"AWS_ALLOW_HTTP": "true", "timeout": "9s", "user_agent": "mine"}
    assert server.corpus(path, scheme, options).tokens(0, 2).tolist() == [5, 6]
    assert server.requests[-1].headers["user-agent"] == "mine"


@pytest.mark.filterwarnings("ignore:.*every rank downloads")
@pytest.mark.parametrize("format", ["llmc", "datatrove"])
@pytest.mark.parametrize(
    "more",
    [
        dict(fields=(*FIELDS, "num_targets")),
        dict(balance=2),
        dict(
            fields=("input_ids", "labels", "num_labels"),
            transform=MaskedLM(1, (3, 99), [2]),
        ),
    ],
)
def test_options_that_read_the_rows_of_other_ranks(server, tmp_path, format, more):
    paths, options = write(format, tmp_path, 6)
    remote, local = server.corpus(paths, **options), Corpus(paths, **options)
    for order in ORDERS[1:4] + ORDERS[5:7]:
        assert_same(remote, local, rank=1, world_size=3, **order, **more)


@pytest.mark.parametrize("order", [ORDERS[3], ORDERS[6]])
def test_files_and_urls_mix_in_a_corpus_and_in_a_blend(server, tmp_path, order):
    write("llmc", tmp_path, 4)
    files = sorted(tmp_path.iterdir())
    mixed = [server.url(file) if i % 2 else file for i, file in enumerate(files)]
    first, rest = Corpus(mixed, eos_id=2, storage_options=server.options()), Corpus(files, eos_id=2)
    blends = [Blend({"a": (a.without([1]), 3), "b": (rest, 1)}) for a in (first, rest)]
    with geometry(64, 512, (64, 4, 2)):
        loaders = [Loader(b, seq_len=16, batch_size=3, num_batches=90, **order) for b in blends]
    assert list(map(plain, loaders[0])) == list(map(plain, loaders[1]))


def test_preference_pairs(server, tmp_path):
    pairs = [([3, i, *[4] * (1 + i % 3)], [3, i, 5], 2, (-1.0 * i, -2.0)) for i in range(6, 99)]
    local = written(tmp_path / "a", *pairs, shard_tokens=40)
    options = dict(packing="single", shuffle=True, fields=("input_ids", "labels"))
    assert_same(server.corpus(tmp_path / "a"), local, **options)


@pytest.mark.parametrize("lengths", ["even", "skewed"])
def test_a_large_index_is_searched_by_range(server, tmp_path, lengths):
    sizes = np.random.default_rng(0).integers(1, 9, 200_000)
    sizes[:5000] *= 1 if lengths == "even" else 100
    shards.megatron(tmp_path / "a", np.split(np.arange(sizes.sum()) % 999, np.cumsum(sizes)[:-1]))
    options = dict(seq_len=16, batch_size=64, shuffle=True, isolate=True, fields="position_ids")
    loader = Loader(server.corpus(tmp_path / "a"), **options)
    server.requests.clear()
    assert plain(loader.batch_at(3)) == plain(Loader(Corpus(tmp_path / "a"), **options).batch_at(3))
    assert len(server.requests) < 64 * (6 if lengths == "even" else 10)


def test_pieces_name_urls_and_can_be_excluded(server, tmp_path):
    shards.llmc(tmp_path / "a.bin", [5, 6, 2, 7, 2])
    corpus = Corpus(server.url(tmp_path / "a.bin", "http") + "?signature=signed-1", eos_id=2)
    [[piece]] = Loader(corpus, seq_len=3, batch_size=1, packing="single").explain(1)
    assert piece == (f"{server.endpoint}/bucket/a.bin", 3, 2)
    assert corpus.find(piece) == 1
    [batch] = Loader(corpus.without([piece]), seq_len=5, batch_size=1)
    assert batch["input_ids"].tolist() == [[5, 6, 2, 0, 0]]


@pytest.mark.parametrize("ids", [dict(eos_id=2), dict(bos_id=2), dict(bos_id=2, eos_id=2)])
def test_indexed_shards_among_those_that_store_boundaries(server, tmp_path, ids):
    for i in range(4):
        if i % 2:
            shards.megatron(tmp_path / f"part_{i}", [[30, 31], [32, 2]])
        else:
            shards.llmc(tmp_path / f"part_{i}.bin", [10, 2, 2, 11, 12, 2, 13][: 7 - i // 2])
    paths = sorted(tmp_path.glob("*.bin"))
    cli("index", *paths[::2], *(("--eos-id", 2) if "eos_id" in ids else ("--bos-id", 2)))
    local, remote = (
        [plain(batch) for batch in Loader(corpus, seq_len=8, batch_size=1, packing="single")]
        for corpus in (Corpus(paths, **ids), server.corpus(paths, **ids))
    )
    assert remote == local
