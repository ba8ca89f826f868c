"""Accelerate starts context parallelism only on GPUs, so its config is put in place by hand."""

from types import SimpleNamespace

import accelerate
import pytest
from accelerate.big_modeling import _attach_context_parallel_hooks

from support import trainer_runs as runs
from support.helpers import firsts
from support.tiny_models import tiny_model
from tokenfeed import ConfigError, ContextParallel
from tokenfeed.integrations.transformers import check_isolation

REFUSED = r"cp_size=2\) drops the attention mask.*isolate=False"
ISOLATING = [{"packing": "best_fit"}, {"packing": "concat", "isolate": True}]
OTHERS = [{"packing": "single"}, {"packing": "concat"}, {"packing": "greedy", "isolate": False}]


@pytest.fixture
def folder(tmp_path):
    runs.write_data(tmp_path)
    return tmp_path


@pytest.fixture
def divide(monkeypatch):
    def set_sizes(accelerator, **sizes):
        config = accelerate.ParallelismConfig(**sizes)
        monkeypatch.setitem(vars(accelerator.state), "parallelism_config", config)
        return accelerator

    return set_sizes


def test_accelerates_hook_does_make_llama_leak():
    _attach_context_parallel_hooks(model := tiny_model("Llama", "sdpa"))
    with pytest.raises(ConfigError, match="lets the other documents"):
        check_isolation(model)


@pytest.mark.parametrize("options", ISOLATING)
def test_trainer_refuses_isolated_documents(folder, divide, options):
    loader = runs.loader_in(folder, **options)
    trainer = runs.trainer_of(folder, runs.llama(), loader, loader)
    divide(trainer.accelerator, cp_size=2)
    for act in (trainer.train, trainer.evaluate):
        with pytest.raises(ConfigError, match=REFUSED):
            act()


def test_trainer_wants_the_same_rows_on_the_ranks_that_divide_them(folder, divide, monkeypatch):
    trainer = runs.trainer_of(folder, runs.llama(), None)
    divide(trainer.accelerator, cp_size=2)
    monkeypatch.setattr(type(trainer.args), "world_size", 2)
    assert len(trainer.get_test_dataloader(runs.loader_in(folder))) == 13
    with pytest.raises(ConfigError, match="world_size=2, but Trainer has 1"):
        trainer.get_test_dataloader(runs.loader_in(folder, rank=0, world_size=2))


@pytest.mark.parametrize("options", ISOLATING)
def test_accelerate_refuses_isolated_documents(folder, divide, options):
    accelerator = accelerate.Accelerator(cpu=True)
    batches = accelerator.prepare(runs.loader_in(folder, **options).as_dataloader())
    divide(accelerator, cp_size=2)
    for loop in (iter(batches), iter(bare := runs.loader_in(folder, **options)), bare):
        with pytest.raises(ConfigError, match=REFUSED):
            next(loop)


def test_frameworks_that_slice_rows_themselves_refuse_sliced_ones(folder, divide):
    half = dict(context_parallel=ContextParallel(rank=0, size=2), rank=0, world_size=1)
    loader = runs.loader_in(folder, fields="input_ids", **half)
    with pytest.raises(ConfigError, match=r"Trainer needs whole rows.*context_parallel"):
        runs.trainer_of(folder, runs.llama(), loader).train()
    divide(accelerate.Accelerator(cpu=True), cp_size=2)
    with pytest.raises(ConfigError, match="slices each batch itself"):
        next(loader)


@pytest.mark.parametrize("options", OTHERS)
def test_other_rows_pass(folder, divide, options):
    expected = firsts(runs.loader_in(folder, **options))
    divide(accelerate.Accelerator(cpu=True), cp_size=2)
    assert firsts(runs.loader_in(folder, **options).as_dataloader()) == expected


@pytest.mark.parametrize("size", ["cp_size", "tp_size"])
def test_ranks_that_share_a_batch_must_get_the_same_rows(folder, divide, size):
    divide(accelerate.Accelerator(cpu=True), dp_shard_size=2, **{size: 2})
    next(iter(runs.loader_in(folder, rank=0, world_size=2).as_dataloader()))
    with pytest.raises(ConfigError, match=r"2 ranks must get the same rows.*process_group"):
        next(iter(runs.loader_in(folder, rank=0, world_size=4).as_dataloader()))


def test_trainer_refuses_ulysses(folder, monkeypatch):
    trainer = runs.trainer_of(folder, runs.llama(), runs.loader_in(folder))
    config = SimpleNamespace(sp_size=2, cp_enabled=False)
    monkeypatch.setitem(vars(trainer.accelerator.state), "parallelism_config", config)
    with pytest.raises(ConfigError, match=r"Ulysses.*Leave sp_size out"):
        trainer.train()
