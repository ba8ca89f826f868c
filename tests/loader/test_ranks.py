import json

import pytest

from support.helpers import firsts, rows_of, run_python
from tokenfeed import ConfigError, Loader

ROWS = dict(seq_len=2, batch_size=1, fields="input_ids")


def test_the_last_rows_are_shared_evenly_in_order_and_topped_up(counting):
    corpus = counting(13, 10)
    options = dict(seq_len=1, batch_size=3, world_size=3, fields=["input_ids", "num_targets"])
    batches = [list(Loader(corpus, rank=rank, **options)) for rank in range(3)]
    assert [[row[0] for row in rows_of(own)] for own in batches] == [
        [10, 11, 12, 19, 20, 0],
        [13, 14, 15, 21, 0, 0],
        [16, 17, 18, 22, 0, 0],
    ]
    assert [[batch["num_targets"] for batch in own] for own in batches] == [[9, 3]] * 3


def test_a_rank_with_no_row_gets_filler(counting):
    fields = ["targets", "attention_mask", "source_ids"]
    (batch,) = Loader(counting(2), seq_len=2, batch_size=1, rank=6, world_size=7, fields=fields)
    assert [value.tolist() for value in batch.values()] == [[[-100, -100]], [[0, 0]], [-1]]


def test_the_environment_is_read_at_first_use_and_arguments_win(counting, monkeypatch):
    loader = Loader(counting(8), seq_len=1, batch_size=1)
    loader.load_state_dict(loader.state_dict())
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert rows_of(loader) == [[1], [5]]
    given = Loader(counting(8), seq_len=1, batch_size=1, rank=0, world_size=2)
    assert (given.rank, given.world_size) == (0, 2)


@pytest.mark.parametrize(
    "environment",
    [
        {"RANK": "0"},
        {"WORLD_SIZE": "2"},
        {"RANK": "2", "WORLD_SIZE": "2"},
        {"RANK": "x", "WORLD_SIZE": "2"},
    ],
)
def test_a_half_known_or_senseless_environment_is_an_error(counting, monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match="RANK"):
        next(Loader(counting(8), seq_len=1, batch_size=1))


def test_process_groups(counting, tmp_path):
    printed = run_python(
        """
        import json, os, sys
        import torch.distributed as dist
        from tokenfeed import ConfigError, Corpus, Loader

        def make(**options):
            return Loader(Corpus(sys.argv[1]), seq_len=1, batch_size=1, **options)

        def ids(loader):
            return [batch["input_ids"].item() for batch in loader]

        rank = int(os.fork() == 0)
        unused, used = make(), make()
        next(used)
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        alone = [dist.new_group([member]) for member in range(2)][rank]
        try:
            next(used)
        except ConfigError as error:
            report = [rank, ids(unused), ids(make(process_group=alone)), str(error)]
            os.write(1, json.dumps(report).encode() + b"\\n")
        dist.barrier()
        dist.destroy_process_group()
        if rank == 0:
            os.wait()
        """,
        counting(4).shards[0].path,
        tmp_path / "store",
        env={"PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )
    reports = sorted(
        json.loads(line)
        for line in printed.splitlines()
        if line.startswith("[") and "ank 0 of 1" in line
    )
    assert [report[:3] for report in reports] == [
        [0, [0, 2], [0, 1, 2, 3]],
        [1, [1, 3], [0, 1, 2, 3]],
    ]
    assert all(f"made this process rank {rank} of 2" in text for rank, *_, text in reports)


@pytest.mark.parametrize(
    "names",
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_a_launcher_without_ranks(counting, monkeypatch, names):
    def first_row(number, total, **ranks):
        monkeypatch.setenv(names[0], number)
        monkeypatch.setenv(names[1], total)
        return firsts([next(Loader(counting(16), **ROWS, **ranks))])

    with pytest.raises(ConfigError, match=f"{names[0]}.*task 3 of 8.*rank=0, world_size=1"):
        first_row("3", "8")
    assert first_row("3", "8", rank=0, world_size=1) == [0]
    assert first_row("3", "8", rank=3, world_size=8) == [6]
    assert first_row("0", "1") == first_row("x", "8") == [0]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert first_row("3", "8") == [2]


def test_a_batch_script_is_no_launcher(counting, monkeypatch):
    for name, value in dict(SLURM_PROCID="0", SLURM_NTASKS="8", ENVIRONMENT="BATCH").items():
        monkeypatch.setenv(name, value)
    assert Loader(counting(16), **ROWS).world_size == 1


def test_a_group_that_is_made_again_or_contradicted(counting, python):
    code = """
        import sys, tokenfeed, torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore

        def attempt(use):
            try:
                print(use())
            except tokenfeed.ConfigError as error:
                print(str(error).partition(". ")[0])

        def make(**options):
            corpus = tokenfeed.Corpus(sys.argv[1])
            return tokenfeed.Loader(corpus, seq_len=1, batch_size=1, **options)

        dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
        loaders = make(), make(process_group=dist.group.WORLD), make(rank=1, world_size=2)
        attempt(lambda: make(process_group=dist.group.WORLD, rank=0, world_size=2))
        for rank, world_size in [(1, 2), (3, 4)]:
            list(map(next, loaders))
            dist.destroy_process_group()
            dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
        for loader in loaders:
            attempt(lambda: next(loader)["input_ids"].item())
    """
    stale = "this loader was first used as rank 1 of 2, but torch.distributed has since made this "
    assert python.output_of(code, counting(9).shards[0].path).splitlines() == [
        "rank is 0 of 2, but in process_group this process is rank 1 of 2",
        *[stale + "process rank 3 of 4"] * 2,
        "5",
    ]
