"""Shared file systems that stall or renumber their files, as tests/native/odd_mount.cpp fakes."""

import json
import signal
import textwrap

import pytest

from support import shards
from support.helpers import firsts, geometry, run, take
from support.warm import WarmPython
from tokenfeed import Blend, Corpus, Loader

DATA, METADATA = 1, 2  # What stalls: reads and page faults, or stat, open and close.
DOCUMENTS = shards.counting_documents([3, 9, 1, 5, 4, 7] * 1000)
TOKENS = [token for document in DOCUMENTS for token in document]
OPTIONS = dict(seq_len=9, batch_size=2, packing="greedy", shuffle=True, rank=3, world_size=16)

PRELUDE = f"""
import ctypes, json, os, signal, sys, threading, time, tokenfeed
from tokenfeed._position import stream
stream._GEOMETRY = (64, 512, 1, 256, 4, 4)
signal.signal(signal.SIGINT, signal.default_int_handler)
mount, io = ctypes.CDLL(None), sys.argv[1]

def corpus(name="a.bin"):
    return tokenfeed.Corpus(f"mount/{{name}}", eos_id=2, io=io)

def blend(**options):
    sources = {{"a": (corpus(), 50), "b": (corpus("b.bin"), 1)}}
    return tokenfeed.Loader(tokenfeed.Blend(sources), **{OPTIONS} | options)

def signal_when_stuck(number):
    '''Sends the signal from a Python thread, which so shows that such threads still run.'''
    def send():
        while not mount.odd_stuck_threads():
            time.sleep(0.01)
        time.sleep(0.1)
        os.kill(os.getpid(), number)
    threading.Thread(target=send).start()
"""


@pytest.fixture(scope="module")
def preloaded(tmp_path_factory):
    path = tmp_path_factory.mktemp("odd_mount") / "odd_mount.so"
    source = shards.ROOT / "tests/native/odd_mount.cpp"
    built = run("g++", "-std=c++20", "-shared", "-fPIC", source, "-o", path, "-ldl")
    assert built.returncode == 0, built.stderr
    yield (python := WarmPython(LD_PRELOAD=str(path), ODD_MOUNT=str(path.parent / "none")))
    python.close()


@pytest.fixture
def on_mount(preloaded, tmp_path):
    """Runs code beside a folder "mount". A stall never ends by itself, so waiting for it fails."""
    (mount := tmp_path.resolve() / "mount").mkdir()
    for name in ("a.bin", "b.bin"):
        shards.llmc(mount / name, TOKENS)

    def run_code(code, io, status=0):
        script = PRELUDE + textwrap.dedent(code)
        done = preloaded.run(script, io, env={"ODD_MOUNT": f"{mount}/"}, cwd=tmp_path)
        assert done.returncode == status, done.stderr
        return done.stdout

    return run_code


SAVE_IN_A_HANDLER = """
    signal.signal(signal.SIGTERM, lambda *_: save() or sys.exit(3))
    signal_when_stuck(signal.SIGTERM)
"""
ENDINGS = {
    "SIGTERM": (SAVE_IN_A_HANDLER + "    train()", DATA, 3),
    "SIGTERM while another thread waits": (
        SAVE_IN_A_HANDLER
        + "    threading.Thread(target=train, daemon=True).start()\n    time.sleep(99)",
        DATA | METADATA,
        3,
    ),
    "Ctrl-C": (
        """
    signal_when_stuck(signal.SIGINT)
    try:
        with loader:
            train()
    finally:
        save()
""",
        METADATA,
        -signal.SIGINT,
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_signal_during_a_stall_gives_a_state_and_an_exit(on_mount, tmp_path, io, ending):
    code, kinds, status = ENDINGS[ending]
    start = f"""
    loader = blend()
    for _ in range(40):
        next(loader)
    def train():
        for batch in loader:
            pass
    def save():
        print(json.dumps([loader.state_dict(), loader.epoch, loader.stats()["batches"]]))
    mount.odd_stall({kinds})
    """
    state, epoch, batches = json.loads(on_mount(start + code, io, status))
    with geometry(64, 512):
        a, b = (Corpus(tmp_path / "mount" / name, eos_id=2) for name in ("a.bin", "b.bin"))
        resumed, unbroken = (Loader(Blend({"a": (a, 50), "b": (b, 1)}), **OPTIONS) for _ in "12")
    take(unbroken, batches)
    assert (state, epoch) == (unbroken.state_dict(), unbroken.epoch)
    resumed.load_state_dict(state)
    assert firsts(take(resumed, 5)) == firsts(take(unbroken, 5))


CALLS = [
    "data.tokens(0, 9)",
    "data.num_documents",
    "counted.document(900)",
    "data.split(1, 1)",
    "tokenfeed.Loader(data, seq_len=9, batch_size=1)",
    "len(finite)",
    "finite.audit()",
    "finite.seek(900)",
    "finite.explain(900)",
    "finite.batch_at(900)",
    "next(finite)",
    "next(samples)",
    "exact.reset()",
    "corpus()",
]


def test_ctrl_c_interrupts_every_call_that_reads_and_the_run_goes_on_later(on_mount, tmp_path, io):
    shards.megatron(tmp_path / "mount/m", DOCUMENTS)
    shards.llmc(tmp_path / "mount/e.bin", [0, 5, 6, 2] * 999, "uint8")
    code = f"""
        from tokenfeed.compat import esm, megatron
        data, counted = corpus(), corpus()
        counted.num_documents
        finite, unbroken = (
            tokenfeed.Loader(corpus(), seq_len=9, batch_size=1, packing="greedy") for _ in "12"
        )
        samples = megatron.build_loaders(
            "mount/m", seq_len=9, batch_size=1, num_samples=(9, 0, 0), split="1", seed=0
        )[0]
        exact = esm.DistributedPaddedDataLoader("mount/e.bin", 16, 0, 1, 0, 2, 1, 999, exact=True)
        exact.next_batch()
        exact._taken = 10**5  # So that reset() has further to read.
        mount.odd_stall({DATA})
        for call in {CALLS}:
            try:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                eval("lambda: " + call)()
                print("it did not wait:", call)
                time.sleep(9)
            except KeyboardInterrupt:
                pass
        mount.odd_stall(0)
        print(all(a["targets"].equal(b["targets"]) for a, b in zip(finite, unbroken, strict=True)))
    """
    assert on_mount(code, io) == "True\n"


def test_dropping_a_stuck_loader_does_not_wait_and_its_memory_is_freed_later(on_mount, io):
    code = f"""
        import torch, weakref
        from tokenfeed._torch import delivery
        buffers = []
        def allocate(size):
            buffers.append(weakref.ref(buffer := torch.empty(size, dtype=torch.uint8)))
            return buffer
        torch.cuda.is_available, delivery._pinned_buffer = lambda: True, allocate

        loader, idle = blend(pin_memory=True, prefetch=1), corpus()
        idle.tokens(0, 9)
        mount.odd_stall({DATA | METADATA})
        signal_when_stuck(signal.SIGINT)
        try:
            next(loader)
        except KeyboardInterrupt:
            del loader, idle
        print([buffer() is not None for buffer in buffers])
        mount.odd_stall(0)
        while buffers[0]() is not None:  # The end of any later run frees it.
            blend().batch_at(0)
    """
    assert on_mount(code, io) == "[True]\n"


def test_other_threads_run_while_a_loader_is_dropped(on_mount, io):
    code = f"""
        loader, is_dropping, seen = blend(), False, []
        mount.odd_stall({DATA})
        run = loader._supply._ahead(0)  # As next() starts it, but without the wait.
        while not mount.odd_stuck_threads():
            time.sleep(0.01)
        def watch():
            while True:
                seen.append(is_dropping)
                time.sleep(0.001)
        threading.Thread(target=watch, daemon=True).start()
        sys.setswitchinterval(99)  # So the watcher runs only where the GIL is given up.
        is_dropping = True
        del loader, run
        print(any(seen))
    """
    assert on_mount(code, io) == "True\n"


def test_batches_that_were_gathered_before_a_stall_need_no_file(on_mount, io):
    code = f"""
        options = dict(seq_len=9, batch_size=1, shuffle=True, isolate=True, fields="position_ids")
        loader, unbroken = (tokenfeed.Loader(corpus(), prefetch=1, **options) for _ in "12")
        expected = [next(unbroken)["position_ids"] for _ in range(128)]
        unbroken.close()
        batches = [next(loader) for _ in range(90)]  # Batches 64 to 127 are gathered together.
        mount.odd_stall({DATA | METADATA})
        batches += [next(loader) for _ in range(5)]
        print(all(batch["position_ids"].equal(ids) for batch, ids in zip(batches, expected)))
    """
    assert on_mount(code, io) == "True\n"


def test_a_warning_of_truncation_reads_no_file(on_mount, io):
    code = f"""
        import warnings
        loader = blend(overflow="truncate", seq_len=4)
        loader.explain(0)
        mount.odd_stall({DATA | METADATA})
        with warnings.catch_warnings(record=True) as caught:
            loader._supply._hazards.warn()
        print(caught[0].message)
    """
    assert "more than seq_len=4, and is truncated" in on_mount(code, io)


def test_renumbered_files_and_stale_descriptors_do_not_end_a_run(on_mount, io):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))  # So only four files stay open.
        data = tokenfeed.Corpus(["mount/a.bin"] * 9, io=io)
        for upset in (mount.odd_renumber, mount.odd_go_stale, mount.odd_renumber):
            print(data.tokens(0, data.num_tokens).sum())
            upset()
            print(data.tokens(data.num_tokens - 2, data.num_tokens).sum())
    """
    assert on_mount(code, io).split() == [str(9 * sum(TOKENS)), str(sum(TOKENS[-2:]))] * 3


def test_only_local_file_systems_are_mapped_by_default(on_mount):
    local = dict(ext4=0xEF53, xfs=0x58465342, btrfs=0x9123683E, tmpfs=0x01021994)
    shared = dict(nfs=0x6969, lustre=0x0BD00BD0, fuse=0x65735546, gfs2=0x01161970, unknown=0x1234)
    shared |= dict(ocfs2=0x7461636F, kafs=0x6B414653, stornext=0xBEEFDEAD, orangefs=0x20030528)
    code = f"""
        for name, magic in {local | shared}.items():
            mount.odd_set_type(ctypes.c_uint(magic))
            data = corpus()
            if "mount/a.bin" in open("/proc/self/maps").read():
                print(name)
            del data
    """
    assert on_mount(code, "auto").split() == list(local)


def test_a_stall_of_only_a_companion_can_be_interrupted(on_mount, tmp_path):
    shards.llmc(tmp_path / "local.bin", TOKENS)
    shards.raw(tmp_path / "mount" / "flags", [1] * len(TOKENS), "uint8")
    code = f"""
        mount.odd_set_type(ctypes.c_uint(0x6969))
        data = tokenfeed.Corpus("local.bin", label_masks="mount/flags")
        loader = tokenfeed.Loader(data, seq_len=9, batch_size=2, overflow="split")
        mount.odd_stall({DATA})
        signal_when_stuck(signal.SIGINT)
        try:
            data._native.weights(0, 9), next(loader)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert on_mount(code, "auto").strip() == "interrupted"


def test_close_does_not_wait_for_a_thread_that_is_stuck_in_len(on_mount, io):
    code = f"""
        loader = tokenfeed.Loader(corpus(), **{OPTIONS})
        mount.odd_stall({DATA})
        threading.Thread(target=len, args=[loader], daemon=True).start()
        while not mount.odd_stuck_threads():
            time.sleep(0.01)
        loader.close()
        print("closed")
    """
    assert on_mount(code, io).strip() == "closed"


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_shared_file_system_gets_many_reads_at_once(on_mount, shuffle):
    code = f"""
        options = dict(seq_len=9, batch_size=16, shuffle={shuffle!r})
        loader = tokenfeed.Loader(corpus(), **options)
        mount.odd_stall({DATA})
        waiting = threading.Thread(target=lambda: print(next(loader)["input_ids"].tolist()))
        waiting.start()
        while mount.odd_stuck_threads() < 4:
            time.sleep(0.01)
        mount.odd_stall(0)
        waiting.join()
        io = "mmap"
        print(next(tokenfeed.Loader(corpus(), **options))["input_ids"].tolist())
    """
    fetched, mapped = on_mount(code, "pread").splitlines()
    assert fetched == mapped
