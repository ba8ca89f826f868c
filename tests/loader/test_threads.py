"""The background threads start, stop and fail cleanly."""

import contextlib
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support import shards
from support.helpers import firsts, geometry, in_child, run_python, take
from tokenfeed import Corpus, Loader, ShardError
from tokenfeed._run import run


def native_threads(known=()):
    """By id, the names of the core's threads that are not among `known`."""
    names = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            names[task.name] = (task / "comm").read_text().strip()
    return {id: name for id, name in names.items() if "tokenfeed-" in name and id not in known}


def settles_at(expected, known):
    deadline = time.monotonic() + 20
    while (names := sorted(native_threads(known).values())) != expected:
        if time.monotonic() > deadline:
            break
        time.sleep(0.01)
    return names == expected


def test_threads_start_at_first_use_and_end_with_close_or_the_loader(counting):
    known = native_threads()  # Of other tests' loaders.
    loader = Loader(counting(9), seq_len=1, batch_size=1, repeat=True, num_threads=3)
    loop = iter(loader)
    assert native_threads(known) == {}
    next(loop)
    assert settles_at(["tokenfeed-fill"] * 3 + ["tokenfeed-plan"], known)
    del loader, loop
    assert settles_at([], known)
    with Loader(counting(9), seq_len=1, batch_size=1, repeat=True) as loader:
        next(loader)
    assert settles_at([], known)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@in_child
def test_workers_keep_off_the_consumers_cpu_but_within_what_they_are_given(counting):
    def consume(cpu):
        os.sched_setaffinity(0, {cpu})
        for _ in range(100):  # More than is read ahead.
            next(loader)
            time.sleep(0.001)

    def run_on(cpu):
        with ThreadPoolExecutor() as pool:
            pool.submit(consume, cpu).result()
        time.sleep(0.2)
        return [os.sched_getaffinity(int(id)) for id in native_threads()]

    run._BUNDLE_BYTES = 1000
    allowed = os.sched_getaffinity(0)
    first, second, *_ = allowed
    loader = Loader(counting(9), seq_len=1, batch_size=1, repeat=True)
    next(loader)
    assert os.sched_getaffinity(0) == allowed
    assert run_on(first) == [allowed - {first}] * 2
    assert run_on(second) == [allowed - {second}] * 2
    for id in (0, *native_threads()):  # As `taskset --all-tasks` does.
        os.sched_setaffinity(int(id), allowed - {second})
    assert all(second not in cpus for cpus in run_on(first))
    for id in native_threads():
        os.sched_setaffinity(int(id), {second})
    assert run_on(first) == run_on(second) == [{second}] * 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize(
    ("setting", "job"), [("1", "all CPUs"), ("0", "all CPUs"), ("1", "one CPU")]
)
def test_workers_use_the_jobs_cpus_though_openmp_binds_the_main_thread(counting, setting, job):
    code = """
        import os, sys, time
        os.sched_setaffinity(0, eval(sys.argv[2]))
        import tokenfeed
        corpus = tokenfeed.Corpus(sys.argv[1])
        loader = tokenfeed.Loader(corpus, seq_len=1, batch_size=1, repeat=True)
        for _ in range(40):
            next(loader)
            time.sleep(0.005)
        os.chdir("/proc/self/task")
        ours = [id for id in os.listdir() if "tokenfeed-" in open(f"{id}/comm").read()]
        print([os.sched_getaffinity(int(id)) for id in [0, *ours]])
    """
    given = os.sched_getaffinity(0) if job == "all CPUs" else {max(os.sched_getaffinity(0))}
    env = {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads", "TOKENFEED_AFFINITY": setting}
    main, *workers = eval(run_python(code, counting(9).shards[0].path, given, env=env))
    if len(main) > 1:
        pytest.skip("this torch's OpenMP does not bind the main thread")
    assert workers == [given - main if (setting, job) == ("1", "all CPUs") else main] * 2


@pytest.mark.parametrize("cpus", [1, 2])
@in_child
def test_a_loop_that_changes_its_pace_gets_every_row_and_then_finds_batches_ready(
    counting, cpus, io
):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cpus])
    corpus, found = Corpus(counting(30_000).shards[0].path, io=io), []
    loader = Loader(corpus, seq_len=1, batch_size=1, fields="input_ids", prefetch=4)
    for burst in [1, 2, 3, 5, 90, 5800] * 5:
        found += firsts(take(loader, burst))
        time.sleep(0.002)
    assert found == list(range(len(found)))
    for _ in range(3):  # A slow loop has its batches made ahead again.
        waited = loader.stats()["wait_seconds"]
        time.sleep(0.3)
        next(loader)
    assert loader.stats()["wait_seconds"] == waited


@in_child
def test_changing_affinity_can_be_turned_off(counting):
    os.environ["TOKENFEED_AFFINITY"] = "0"
    take(loader := Loader(counting(9), seq_len=1, batch_size=1, repeat=True), 9000)
    found = [os.sched_getaffinity(int(id)) for id in native_threads()]
    assert (found, loader.step) == ([os.sched_getaffinity(0)] * 2, 9000)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_cold_shuffled_read_takes_from_the_disk_little_more_than_it_needs(tmp_path, packing):
    def bytes_read():
        return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock

    np.tile(np.array([5000] * 1023 + [2], "u2"), 2**15).tofile(path := tmp_path / "a.bin")
    with geometry(2**12, 2**20):
        options = dict(seq_len=2048, batch_size=8, shuffle=True, num_batches=40)
        loader = Loader(Corpus(path, dtype="uint16", eos_id=2), packing=packing, **options)
    before = bytes_read()
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert len(firsts(loader)) == 320
    if bytes_read() == before:
        pytest.skip("this file system is never cold")
    assert bytes_read() - before < 5 * 2**20  # Of 64 MiB.


@pytest.fixture
def slow_shard(tmp_path):
    """Stored documents of 2^30 tokens in a sparse file; far-off rows take minutes to find."""
    count, length = 4000, 2**30
    offsets = [i * length for i in range(count)]
    shards.megatron(
        tmp_path / "a", [[]] * count, "uint8", lengths=[length] * count, offsets=offsets
    )
    os.truncate(tmp_path / "a.bin", count * length)
    return tmp_path / "a"


SLOW_LOADER = """
        import os, signal, sys, threading, tokenfeed
        loader = tokenfeed.Loader(
            tokenfeed.Corpus(sys.argv[1]), seq_len=256, batch_size=2**14, packing="single",
            overflow="split", rank=2**20 - 1, world_size=2**20, repeat=True,
        )
"""


@pytest.mark.parametrize("call", ["next(loader)", "loader.audit()", "loader.seek(1)"])
def test_waiting_releases_the_gil_and_ctrl_c_interrupts_it(python, slow_shard, call):
    code = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            {call}
        except KeyboardInterrupt:
            print("interrupted at step", loader.step)
    """
    assert python.output_of(SLOW_LOADER + code, slow_shard) == "interrupted at step 0\n"


@pytest.mark.parametrize(
    ("arrange", "printed"),
    [
        ("signal.setitimer(signal.ITIMER_REAL, 0.3)", "0\nthis loader is closed"),
        ("threading.Timer(0.3, loader.close).start()", "this loader is closed"),
    ],
    ids=["a signal handler that saves first", "another thread"],
)
def test_a_loader_may_be_closed_while_next_waits(python, slow_shard, arrange, printed):
    code = f"""
        def save_and_close(*_):
            print(loader.state_dict()["step"])
            loader.close()

        signal.signal(signal.SIGALRM, save_and_close)
        {arrange}
        try:
            next(loader)
        except tokenfeed.ConfigError as error:
            print(error)
    """
    assert python.output_of(SLOW_LOADER + code, slow_shard).startswith(printed)


def test_exit_is_quiet_with_full_queues_and_a_daemon_thread_waiting(python, slow_shard):
    code = """
        threading.Thread(target=next, args=(loader,), daemon=True).start()
        full = tokenfeed.Loader(tokenfeed.Corpus(sys.argv[1]), seq_len=8, batch_size=1)
        batch = next(full)
        threading.Event().wait(0.3)
        print("done")
    """
    assert python.output_of(SLOW_LOADER + code, slow_shard) == "done\n"


@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_a_forked_child_continues_where_its_parent_was(counting, io):
    printed = run_python(
        """
        import os, sys, tokenfeed
        corpus = tokenfeed.Corpus(sys.argv[1], io=sys.argv[2])
        loader = tokenfeed.Loader(corpus, seq_len=1, batch_size=1, num_threads=2)
        for _ in range(20):
            batch = next(loader)
            if os.fork() == 0:
                os.write(1, b"%d " % next(loader)["input_ids"].item())
                del batch, loader
                os._exit(0)
            os.wait()
        """,
        counting(9999).shards[0].path,
        io,
        env={"PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )
    assert printed.split() == [str(id) for id in range(1, 21)]


def test_a_read_error_belongs_to_its_batch_and_can_be_retried(tmp_path):
    paths = [shards.llmc(tmp_path / f"{i}.bin", range(30 * i, 30 * i + 30)) for i in range(2)]
    loader = Loader(Corpus(paths, io="pread"), seq_len=10, batch_size=1, fields="input_ids")
    crowd = Corpus([paths[0]] * 4096, io="pread")
    crowd.tokens(0, crowd.num_tokens)  # Now the loader's files are no longer held open.
    away = paths[1].rename(tmp_path / "away")
    batches = take(loader, 3)
    with pytest.raises(ShardError, match=r"1\.bin: cannot be opened"):
        next(loader)
    assert loader.state_dict()["step"] == 3
    away.rename(paths[1])
    assert firsts(batches + take(loader, 3)) == list(range(0, 60, 10))
