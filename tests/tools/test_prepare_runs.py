"""Workers, tasks, kills and full disks."""

import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import time

import pytest

from support.helpers import TOKENFEED, cli, contents_of, documents, run, weights
from support.shards import FIXTURES
from tokenfeed import Corpus, ShardError
from tokenfeed import _display as display
from tokenfeed._storage import disk
from tokenfeed._tools.prepare import job, tasks
from tokenfeed._write.shard import ShardWriter


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Three files, with bad and empty records among the good."""
    folder = tmp_path_factory.mktemp("inputs")
    lengths = random.Random(0)
    for file in range(3):
        lines = [
            {0: "{", 1: '{"text": ""}'}.get(i % 50)
            or json.dumps({"prompt": f"{file} {i}", "completion": "x" * lengths.randrange(1, 900)})
            for i in range(2, 700)
        ]
        (folder / f"{file}.jsonl").write_text("\n".join(lines))
    (folder / "README.md").write_text("Not data.")
    return folder


def command(inputs, out, *options):
    fixed = ["--tokenizer", "bytes", "--skip-bad", "--shard-tokens", 100_000]
    return ["prepare", inputs, "--out", out, *fixed, *options]


@pytest.fixture(scope="module")
def reference(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    assert "39 bad records, 39 empty" in cli(*command(inputs, out, "--workers", 1))
    return out


@pytest.fixture
def own_inputs(inputs, tmp_path):
    """For a test that changes them."""
    return shutil.copytree(inputs, tmp_path / "inputs")


def opens_as(out, reference):
    """Whether it opens at all; if it does, it must be right."""
    try:
        Corpus(out / "*.bin")
    except ShardError:
        with pytest.raises(ShardError):
            Corpus(out)
        return False
    assert contents_of(out).items() >= contents_of(reference).items()
    return True


def test_the_output_does_not_depend_on_the_workers(inputs, reference, tmp_path):
    cli(*command(inputs, tmp_path / "out", "--workers", 3))
    assert contents_of(tmp_path / "out") == contents_of(reference)
    assert len(Corpus(reference).shards) == 10


def test_repeating_the_command_changes_nothing_and_another_is_refused(inputs, reference, tmp_path):
    reference = shutil.copytree(reference, tmp_path / "out")
    before = contents_of(reference)
    assert "10 shards, from an earlier run" in cli(*command(inputs, reference))
    with pytest.raises(ShardError, match="never overwrites"):
        cli(*command(inputs, reference, "--format", "raw"))
    assert contents_of(reference) == before
    (reference / "tokenfeed.json").unlink()
    with pytest.raises(ShardError, match="never overwrites"):
        cli(*command(inputs, reference))


def test_the_output_may_lie_among_the_inputs(own_inputs, tmp_path):
    for out in (tmp_path / "apart", own_inputs / "out", own_inputs / "out"):
        cli(*command(own_inputs, out))
    assert contents_of(own_inputs / "out") == contents_of(tmp_path / "apart")


@pytest.mark.parametrize("operation", ["replace", "fsync"])
def test_a_full_disk_at_any_step_loses_no_finished_shard(inputs, reference, tmp_path, operation):
    real, out = getattr(os, operation), tmp_path / "out"
    for attempt in range(200):
        left = iter(range(attempt))

        def failing(*arguments, left=left):
            if next(left, None) is None:
                raise OSError(28, "No space left on device")
            return real(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, operation, failing)
            try:
                printed = cli(*command(inputs, out, "--workers", 1))
                break
            except ShardError as error:
                failure = str(error)
        assert "Make room" in failure
        assert not opens_as(out, reference)
    assert "from an earlier run" in printed
    assert contents_of(out) == contents_of(reference)


@pytest.mark.usefixtures("no_bytecode")
def test_a_real_write_error(inputs, reference, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    arguments = list(map(str, command(inputs, out := tmp_path / "out")))
    done = subprocess.run([TOKENFEED, *arguments], preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, "Make room" in done.stderr, contents_of(out)) == (1, True, {})


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_killed_at_random_moments(inputs, reference, tmp_path, sent):
    moments, out, midway = random.Random(sent), tmp_path / "out", 0
    arguments = [TOKENFEED, *map(str, command(inputs, out))]
    for shards in (0, 1, 3, 4, 7, 9, 10):
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            while process.poll() is None and not (
                out.exists() and len(list(out.glob("[!.]*.bin"))) >= shards
            ):
                time.sleep(0.001)
            time.sleep(moments.random() * 0.005)
            process.send_signal(sent)
            process.communicate(timeout=60)  # It ends only once the workers have, too.
        if not opens_as(out, reference) and any(out.glob("[!.]*.bin")):
            midway += process.returncode in (-sent, 128 + sent)
    assert midway, "no signal stopped a run between its first shard and its end"
    assert run(*arguments).returncode == 0
    assert contents_of(out) == contents_of(reference)


@pytest.mark.parametrize(
    ("names", "total"),
    [
        (("RANK", "WORLD_SIZE"), 4),
        (("SLURM_PROCID", "SLURM_NTASKS"), 2),
        (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), 2),
        (("PMI_RANK", "PMI_SIZE"), 2),
    ],
    ids=["torchrun", "Slurm", "Open MPI", "MPICH"],
)
def test_tasks_share_the_files(inputs, reference, tmp_path, monkeypatch, names, total):
    monkeypatch.setenv(names[1], str(total))
    out = tmp_path / "out"
    for task in reversed(range(total)):
        assert not opens_as(out, reference)
        monkeypatch.setenv(names[0], str(task))
        cli(*command(inputs, out))
    assert len({path.name[:15] for path in out.glob("*.bin")}) == min(total, 3)
    for read in (documents, weights):
        assert read(Corpus(out)) == read(Corpus(reference))


def test_tasks_at_the_same_time(inputs, reference, tmp_path):
    arguments = [TOKENFEED, *map(str, command(inputs, tmp_path / "out"))]
    tasks = [
        subprocess.Popen(arguments, env={**os.environ, "RANK": rank, "WORLD_SIZE": "3"})
        for rank in "012"
    ]
    assert [task.wait(60) for task in tasks] == [0, 0, 0]
    assert documents(Corpus(tmp_path / "out")) == documents(Corpus(reference))


def test_a_batch_script_is_one_task(inputs, reference, tmp_path, monkeypatch):
    for name, value in dict(SLURM_PROCID="0", SLURM_NTASKS="8", ENVIRONMENT="BATCH").items():
        monkeypatch.setenv(name, value)
    cli(*command(inputs, tmp_path / "out"))
    assert opens_as(tmp_path / "out", reference)


def test_a_changed_command_does_not_continue(own_inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    cli(*command(own_inputs, out := tmp_path / "out"))
    before = contents_of(out)
    monkeypatch.setenv("WORLD_SIZE", "1")
    (own_inputs / "2.jsonl").write_text('"other"')
    with pytest.raises(
        ShardError, match=r"the input files; the number of tasks, then 2.*2\.jsonl is new"
    ):
        cli(*command(own_inputs, out))
    assert contents_of(out) == before


def test_a_second_run_at_the_same_time_is_refused(inputs, tmp_path, monkeypatch):
    arguments, rivals, real = command(inputs, tmp_path / "out"), [], ShardWriter.finish

    def with_a_rival(shard):
        rivals or rivals.append(run(TOKENFEED, *arguments))
        return real(shard)

    monkeypatch.setattr(ShardWriter, "finish", with_a_rival)
    cli(*arguments)
    assert "another `tokenfeed prepare` is writing here" in rivals[0].stderr


def test_a_lock_that_was_removed_while_we_waited_is_taken_again(tmp_path, monkeypatch):
    path, real, calls = tmp_path / "lock", disk._lock, []

    def after_the_holder_has_left(file, wait):
        calls.append(os.fstat(file.fileno()).st_ino)
        if len(calls) == 1:
            path.rename(tmp_path / "removed")
        return real(file, wait)

    monkeypatch.setattr(disk, "_lock", after_the_holder_has_left)
    with disk.locked(str(path), wait=False) as is_held:
        assert (is_held, path.stat().st_ino) == (True, calls[1])


def test_tasks_with_copies_of_another_age_end_in_an_error(inputs, tmp_path, monkeypatch):
    """Task 0 has no shard yet when task 1 starts, so only the end can tell."""
    copy = shutil.copytree(inputs, tmp_path / "copy", copy_function=shutil.copy)
    os.utime(copy / "0.jsonl", (10**9, 10**9))
    out, real, others = tmp_path / "out", ShardWriter.finish, []

    def with_the_other_task(shard):
        environment = {**os.environ, "RANK": "1"}
        others or others.append(run(TOKENFEED, *command(copy, out), env=environment))
        return real(shard)

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(ShardWriter, "finish", with_the_other_task)
    with pytest.raises(ShardError, match=r"since task 1 ran: the input files.*cp -p"):
        cli(*command(inputs, out))
    assert others[0].returncode == 0


def test_an_input_that_is_cut_during_the_run_is_an_error(own_inputs, tmp_path, monkeypatch):
    path, real = own_inputs / "2.jsonl", job.Job.run

    def after_a_cut(*arguments):
        os.truncate(path, path.read_text().index("\n") + 1)
        real(*arguments)

    monkeypatch.setattr(job.Job, "run", after_a_cut)
    with pytest.raises(ShardError, match=r"2\.jsonl: it changed while it was read"):
        cli(*command(own_inputs, tmp_path / "out"))
    assert not (tmp_path / "out" / "tokenfeed.json").exists()


def test_what_is_written_for_a_shard_does_not_grow_with_their_number(inputs, tmp_path, monkeypatch):
    sizes, real = [], disk.write_json

    def measured(path, value):
        sizes.append(len(json.dumps(value)))
        real(path, value)

    monkeypatch.setattr(disk, "write_json", measured)
    cli(*command(inputs, tmp_path / "out", "--shard-tokens", 10_000))
    assert len(sizes) > 90
    assert max(sizes[:-1]) < 1000


def test_the_limit_counts_records_across_files_tasks_and_resumes(
    inputs, reference, tmp_path, monkeypatch
):
    arguments, real, saves = command(inputs, tmp_path / "out", "--limit", 1000), disk.write_json, []

    def failing_once(path, value):
        if saves.append(path) or len(saves) == 4:
            raise ShardError("full")
        real(path, value)

    monkeypatch.setattr(disk, "write_json", failing_once)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ShardError, match="full"):
        cli(*arguments)
    cli(*arguments)
    monkeypatch.setenv("RANK", "1")
    assert "19 bad records, 19 empty" in cli(*arguments)
    assert documents(Corpus(tmp_path / "out")) == documents(Corpus(reference))[: 1000 - 38]


def test_a_log_file_shows_progress(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LINES", 0)
    printed = cli(*command(inputs, tmp_path / "out"))
    assert re.search(r"Tokenising: \d\d\.\d% after 0:00:\d\d, about 0:00:\d\d left", printed)
    assert "Tokenising: 100.0% after" in printed


def test_the_time_left_does_not_count_an_earlier_runs_work(monkeypatch, capsys):
    monkeypatch.setattr(display.time, "monotonic", iter([0, 1, 61]).__next__)
    advance = display._logger("Work", 100)
    advance(80), advance(85)
    monkeypatch.undo()
    assert capsys.readouterr().err == "Work: 85.0% after 0:01:01, about 0:03:00 left\n"


@pytest.mark.parametrize(
    ("own", "files", "workers"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a", {"a/cpu.max": "max 100000", "b/cpu.max": "1 100000"}, 128),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("4:cpu,cpuacct:/host\n0::/", {"cpu/cpu.cfs_quota_us": 40, "cpu/cpu.cfs_period_us": 10}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, 128),
    ],
)  # fmt: skip
def test_workers_follow_the_cgroups_quota(tmp_path, monkeypatch, own, files, workers):
    for name, content in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(tasks, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(tasks, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    assert tasks.default_workers(tasks.Task(0, 1)) == workers
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert tasks.default_workers(tasks.Task(0, 2)) == max(workers // 2, 1)


def test_the_first_releases_work_is_reused_but_not_mixed_with_newer_rules(tmp_path):
    folder = shutil.copytree(FIXTURES / "prepare_v1", tmp_path / "a")
    os.utime(folder / "in.jsonl", (10**9, 10**9))  # Git keeps no times.
    options = ["--tokenizer", "bytes", "--shard-tokens", 4]
    assert "2 shards, from an" in cli(
        "prepare", folder / "in.jsonl", "--out", folder / "whole", *options
    )
    with pytest.raises(ShardError, match="changed: the version of tokenfeed's rules"):
        cli("prepare", folder / "in.jsonl", "--out", folder / "unfinished", *options)


def test_the_second_releases_dataset_is_reused_only_if_its_rules_still_hold(tmp_path):
    folder = shutil.copytree(FIXTURES / "prepare_v2", tmp_path / "a")
    for path in folder.glob("*.jsonl"):
        os.utime(path, (10**9, 10**9))

    def again(name):
        return cli(
            "prepare", folder / f"{name}.jsonl", "--out", folder / name, "--tokenizer", "bytes"
        )

    assert "1 shards, from an" in again("text")
    with pytest.raises(
        ShardError, match=r"differs: the version of tokenfeed's rules\..*Corpus\(out\)"
    ):
        again("answers")
    assert documents(Corpus(folder / "answers")) == [[*b"qa", 255], [*b"r", 255]]
