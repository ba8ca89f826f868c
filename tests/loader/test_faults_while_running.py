"""Files that change under a loader, and the guard against SIGBUS."""

import faulthandler
import json
import os
import pickle
import resource
import shutil
import signal
import sys

import numpy as np
import pytest
import torch

from support import shards
from support.helpers import in_child, rows_of, run, run_python, take, written
from tokenfeed import Blend, Corpus, Loader, ShardError, StateError

DOCUMENTS = [[10 + i % 1000] * 99 + [2] for i in range(2000)]


def rewrite(path):
    path.write_bytes(bytes(path.stat().st_size))


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(file.seek(0, 2) // 2)
        file.write(b"\1" * 8)


def replace(path):
    path.with_name("new").write_bytes(bytes(path.stat().st_size))
    path.with_name("new").replace(path)


CHANGES = {
    "emptied": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "cut within its last page": lambda path: os.truncate(path, path.stat().st_size - 8),
    "rewritten": rewrite,
    "overwritten in place": overwrite,
    "replaced": replace,
    "deleted": os.remove,
}


def aged(folder):
    """A change in the instant in which a file was made would leave its time as it is."""
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    return folder


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("packing", "suffix"),
    [("concat", "bin"), ("single", "bin"), ("concat", "idx"), ("single", "loss")],
)
@in_child
def test_a_changed_file_gives_the_original_or_an_error(tmp_path, change, packing, suffix, io):
    written(tmp_path, *((ids, [1, 0] * 50) for ids in DOCUMENTS))
    options = dict(
        seq_len=100, batch_size=20, packing=packing, isolate=True, prefetch=2, fields="labels"
    )
    expected = rows_of(Loader(Corpus(aged(tmp_path)), **options), "labels")
    loader = Loader(Corpus(tmp_path, io=io), **options)
    batches = take(loader, 3)
    CHANGES[change](path := next(tmp_path.glob(f"*.{suffix}")))
    if change in ("replaced", "deleted"):
        assert rows_of([*batches, *take(loader, 97)], "labels") == expected
        return
    cause = f"{path.name}: .*(changed|shrunk|damaged)"
    with pytest.raises(ShardError, match=cause):
        batches.extend(iter(loader.__next__, None))
    assert rows_of(batches, "labels") == expected[: 20 * len(batches)]
    assert loader.state_dict()["step"] == len(batches)
    with pytest.raises(ShardError, match=cause):
        next(loader)


@pytest.mark.parametrize("change", ["emptied", "overwritten in place"])
@in_child
def test_among_many_files_a_change_ends_the_run_at_the_first_batch_that_needs_it(
    tmp_path, change, io
):
    paths = [shards.llmc(tmp_path / f"{i}.bin", [i] * 20) for i in range(500)]
    options = dict(seq_len=4, batch_size=2, shuffle=True, fields=("input_ids", "targets"))
    expected = [batch["input_ids"] for batch in Loader(Corpus(aged(tmp_path)), **options)]
    # The file whose first row comes latest. The one before it needs its first token as a target.
    firsts = {
        id: step for step, ids in reversed([*enumerate(expected)]) for id in ids[:, 0].tolist()
    }
    last = max(range(1, 500), key=lambda id: min(firsts[id], firsts[id - 1]))
    loader, batches = Loader(Corpus(tmp_path, io=io), **options), []
    loader.state_dict()
    CHANGES[change](paths[last])
    with pytest.raises(ShardError, match=rf"/{last}\.bin: .*(changed|shrunk)"):
        batches.extend(batch["input_ids"] for batch in loader)
    assert 100 < min(firsts[last], firsts[last - 1]) <= len(batches) <= firsts[last]
    assert torch.stack(batches).equal(torch.stack(expected[: len(batches)]))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("most_open", "held"), [(1024, 0), (1064, 10), (2048, 30)])
@in_child
def test_often_read_files_are_checked_through_spare_descriptors(tmp_path, change, most_open, held):
    def descriptors():
        found = {int(n): os.path.realpath(f"/dev/fd/{n}") for n in os.listdir("/dev/fd")}
        return sorted(number for number, path in found.items() if path.endswith("_often.bin"))

    resource.setrlimit(
        resource.RLIMIT_NOFILE, (most_open, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    paths = [shards.llmc(tmp_path / f"{i}_often.bin", [i] * 9000) for i in range(30)]
    corpus = Corpus(aged(tmp_path))
    for _ in range(10):
        expected = corpus.tokens(0, corpus.num_tokens)
    assert set(descriptors()) <= set(range(1024, 1024 + held))
    assert bool(descriptors()) == bool(held)
    CHANGES[change](paths[3])
    if change in ("replaced", "deleted"):
        assert (corpus.tokens(0, corpus.num_tokens) == expected).all()
    else:
        with pytest.raises(ShardError, match=r"3_often\.bin: .*(changed|shrunk)"):
            corpus.tokens(0, corpus.num_tokens)


@in_child
def test_a_change_is_noticed_after_the_program_has_closed_all_descriptors(tmp_path):
    path = shards.llmc(tmp_path / "a.bin", range(9000))
    corpus = Corpus(aged(tmp_path))
    for _ in range(20):
        corpus.tokens(0, 9)
    os.closerange(1024, 2048)
    overwrite(path)
    with pytest.raises(ShardError, match="changed"):
        corpus.tokens(0, 9)


@pytest.mark.parametrize("change", ["emptied", "cut within its last page", "rewritten"])
@in_child
def test_every_other_way_of_reading_notices_too(tmp_path, change, io):
    path = shards.llmc(tmp_path / "a.bin", np.concatenate(DOCUMENTS))
    corpus = Corpus(aged(tmp_path), eos_id=2, io=io)
    loader = Loader(corpus, seq_len=100, batch_size=1, packing="greedy")
    CHANGES[change](path)
    for call in (
        lambda: corpus.tokens(0, 9),
        lambda: corpus.num_documents,
        loader.audit,
        loader.__len__,
        loader.__next__,
    ):
        with pytest.raises(ShardError, match=r"a\.bin"):
            call()


@in_child
def test_a_state_from_before_an_error_resumes_and_knows_regenerated_data(tmp_path, io):
    def loader_of(tokens):
        return Loader(
            Corpus(shards.llmc(tmp_path / "a.bin", tokens), io=io),
            seq_len=4,
            batch_size=1,
            prefetch=1,
        )

    loader = loader_of(range(9000))
    next(loader)
    os.truncate(tmp_path / "a.bin", 0)
    with pytest.raises(ShardError, match=r"a\.bin: .*(changed|shrunk)"):
        take(loader, 2000)
    state = loader.state_dict()
    (restored := loader_of(range(9000))).load_state_dict(state)
    assert next(restored)["input_ids"][0, 0] == 4 * state["step"]
    for other, bad, cause in [
        (loader_of(range(1, 9001)), state, "other data"),
        (restored, state | {"step": 77}, "damaged"),
        (restored, state | {"version": 99}, "Upgrade"),
    ]:
        with pytest.raises(StateError, match=cause):
            other.load_state_dict(bad)


@pytest.mark.parametrize("rank", [0, 1, 63])
@in_child
def test_a_blend_is_saved_though_a_source_that_only_other_ranks_have_read_fails(tmp_path, rank, io):
    def loader_of(weight=999):
        a, b = (Corpus(tmp_path / f"{name}.bin", eos_id=2, io=io) for name in "ab")
        options = dict(seq_len=100, batch_size=1, packing="greedy", overflow="drop", prefetch=1)
        return Loader(Blend({"a": (a, weight), "b": (b, 1)}), rank=rank, world_size=64, **options)

    for name in "ab":
        shards.llmc(tmp_path / f"{name}.bin", np.concatenate(DOCUMENTS))
    aged(tmp_path)
    unbroken = loader_of()
    expected = rows_of(take(unbroken, 21))
    assert all(piece.path.stem == "a" for n in range(21) for piece in unbroken.explain(n)[0])
    loader = loader_of()
    os.utime(tmp_path / "b.bin")
    take(loader, 20)
    state = loader.state_dict()
    assert (state["step"], json.loads(state["position"])["steps_behind"]) == (20, 20)
    assert pickle.loads(pickle.dumps(loader)).step == 20
    # torch.distributed.checkpoint takes each value from any rank, and others may know the cursors.
    (other := loader_of()).seek(20)
    for mixed in (other.state_dict() | {key: state[key]} for key in state):
        (restored := loader_of()).load_state_dict(mixed)
        assert rows_of(take(restored, 1)) == expected[20:]
    (restored := loader_of()).load_state_dict(state)
    assert rows_of(take(restored, 1)) == expected[20:]
    aged(tmp_path)
    assert restored.state_dict() == unbroken.state_dict()
    with pytest.raises(StateError, match="while its files were failing"):
        loader_of(5).load_state_dict(state)


@pytest.mark.parametrize("is_a_copy", [True, False])
def test_a_file_may_be_replaced_by_a_copy_with_its_time(tmp_path, is_a_copy, io):
    path = shards.llmc(tmp_path / "a.bin", range(9000))
    corpus = Corpus(path, io=io)
    shards.llmc(new := tmp_path / "new", range(9000) if is_a_copy else range(1, 9001))
    shutil.copystat(path, new)
    new.replace(path)
    if is_a_copy or io == "mmap":
        assert corpus.tokens(0, 9000).tolist() == list(range(9000))
    else:
        with pytest.raises(ShardError, match=r"a\.bin: .* starts with other bytes"):
            corpus.tokens(8000, 9000)


def test_a_pickled_corpus_never_gives_another_files_tokens(tmp_path, io):
    corpus = Corpus(path := shards.llmc(tmp_path / "a.bin", range(9000)), io=io)
    pickled = pickle.dumps(corpus)
    shards.llmc(tmp_path / "new", range(1, 9001)).replace(path)
    with pytest.raises(ShardError, match=r"a\.bin: .* other ones"):
        pickle.loads(pickled)


@in_child
def test_the_guard_returns_after_faulthandler_and_in_torchs_workers(tmp_path):
    paths = [shards.llmc(tmp_path / f"{i}.bin", range(9000)) for i in range(2)]
    corpora = [Corpus(path) for path in paths]
    corpora[0].tokens(0, 1)
    for path in paths:
        os.truncate(path, 0)

    class Reader(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, _):
            return corpora[1].tokens(8000, 9000)

    with pytest.raises(ShardError, match=r"1\.bin"):
        list(torch.utils.data.DataLoader(Reader(), num_workers=1))
    faulthandler.disable()
    faulthandler.enable(log := (tmp_path / "log").open("w"))
    with log, pytest.raises(ShardError, match=r"0\.bin"):
        corpora[0].tokens(8000, 9000)
    assert (tmp_path / "log").read_text() == ""


FOREIGN = """
import faulthandler, mmap, os, signal, sys, tempfile, tokenfeed
def read(): tokenfeed.Corpus(sys.argv[1]).tokens(0, 1)
def fault():
    with tempfile.TemporaryFile() as file:
        file.truncate(9000)
        mapping = mmap.mmap(file.fileno(), 9000)
        file.truncate(0)
        mapping[5000]
def kill(): os.kill(os.getpid(), signal.SIGBUS)
enable, disable = faulthandler.enable, faulthandler.disable
def handle(): signal.signal(signal.SIGBUS, lambda *_: print("handled"))
for step in sys.argv[2:]: globals()[step]()
"""


@pytest.mark.parametrize(
    ("steps", "status", "printed"),
    [
        ("read fault", -signal.SIGBUS, ""),
        ("read kill", -signal.SIGBUS, ""),
        ("enable read fault", -signal.SIGBUS, "Bus error"),
        ("read enable fault", -signal.SIGBUS, "Bus error"),
        ("read enable read fault", -signal.SIGBUS, "Bus error"),
        ("read enable read disable fault", -signal.SIGBUS, ""),
        ("handle read kill kill", 0, "handled\nhandled"),
    ],
)
def test_other_bus_errors_go_to_the_previous_handler(tmp_path, steps, status, printed):
    done = run(sys.executable, "-c", FOREIGN, shards.llmc(tmp_path / "a.bin", [1]), *steps.split())
    output = done.stdout + done.stderr
    assert (done.returncode, output.count(printed) if printed else output) == (
        status,
        1 if printed else "",
    )


RECOVERING = """
#include <csetjmp>
#include <csignal>
static sigjmp_buf place;
extern "C" void install() { std::signal(SIGBUS, [](int) { siglongjmp(place, 1); }); }
extern "C" int probe(volatile char* at) { return sigsetjmp(place, 1) ? -1 : *at; }
"""


def test_a_previous_handler_may_recover_by_a_jump(tmp_path):
    (source := tmp_path / "a.cpp").write_text(RECOVERING)
    assert run("g++", "-shared", "-fPIC", source, "-o", tmp_path / "a.so").returncode == 0
    code = """
        import ctypes, os, numpy, tokenfeed
        (library := ctypes.CDLL("./a.so")).install()
        own = numpy.memmap("own", "u1", "w+", shape=9000)
        os.truncate("own", 0)
        tokenfeed.Corpus("a.bin").tokens(0, 1)
        print(sum(library.probe(ctypes.c_void_p(own.ctypes.data)) for _ in range(3000)))
    """
    shards.llmc(tmp_path / "a.bin", [1])
    assert run_python(code, cwd=tmp_path) == "-3000\n"
