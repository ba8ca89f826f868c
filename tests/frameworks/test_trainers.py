"""DDP, Trainer and Accelerate. Lightning and Fabric are among the peers."""

import json
import pickle
import shutil
from unittest import mock

import accelerate
import pytest
import torch
import transformers

from support import planned_runs
from support import trainer_runs as runs
from support.helpers import firsts, geometry, take, torchrun, written
from support.shards import ROOT
from support.tiny_models import IS_OLD, tiny_model
from tokenfeed import Blend, ConfigError, Corpus, Loader, ShardError, StateError
from tokenfeed.integrations.transformers import TrainerMixin

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FRAMEWORKS = ["ddp", "trainer", "accelerate"]


@pytest.fixture
def folder(tmp_path):
    runs.write_data(tmp_path)
    return tmp_path


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_one_process(folder, framework):
    runs.check([runs.logs_of(framework, folder)])


@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
def test_a_run_that_changes(folder, framework):
    planned_runs.check(framework, folder)


def test_two_processes(folder):
    done = torchrun("-m", runs.__name__, folder, *FRAMEWORKS)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    for framework in FRAMEWORKS:
        runs.check([found[framework] for found in ranks])
    for found in ranks:
        assert found["evaluated"] == [
            pytest.approx(runs.mean_loss_of_each_token(folder)),
            runs.IDS,
            runs.IDS,
        ]
        assert found["weighted"] == pytest.approx([found["weighted"][-1]] * 3)
        assert found["shared model"] == [pytest.approx(runs.mean_loss_of_each_token(folder)), 25]
        assert list(found["schedules"].values()) == [1] * 4 + ["refused"] * 3
        assert found["checked"] == ["passes", "leaks", "is sharded"]
        assert found["masked loss"][0] == pytest.approx(found["masked loss"][1])
        assert sum(found["tensor parallel"], []) == firsts(runs.loader_in(folder))  # noqa: RUF017


def test_a_dataloader_has_the_same_batches_and_state_and_draws_no_random_number(folder):
    view, before = runs.loader_in(folder).as_dataloader(), torch.get_rng_state()
    assert (isinstance(view, torch.utils.data.DataLoader), len(view)) == (True, 13)
    assert view.batch_size == 2  # Accelerate makes DeepSpeed's "auto" batch size from it.
    start = take(iter(view), 3)
    (other := runs.loader_in(folder).as_dataloader()).load_state_dict(view.state_dict())
    assert firsts([*start, *pickle.loads(pickle.dumps(other))]) == firsts(runs.loader_in(folder))
    assert torch.equal(before, torch.get_rng_state())


def test_the_sampler_only_moves_forward(folder):
    loader = runs.loader_in(folder)
    loader.sampler.set_epoch(2)
    next(loader)
    for epoch in (0, 2):
        loader.as_dataloader().sampler.set_epoch(epoch)
    assert (loader.epoch, loader.step) == (2, 1)


def test_worker_processes_are_refused(folder):
    dataset = runs.loader_in(folder).as_dataloader().dataset
    with pytest.raises(ConfigError, match="repeat its batches"):
        next(iter(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1)))


def test_evaluation_weighs_tokens_and_has_no_filler(folder):
    assert runs.evaluated(folder) == (
        pytest.approx(runs.mean_loss_of_each_token(folder)),
        runs.IDS,
        runs.IDS,
    )


def rows_trained(folder, checkpoint=None, options=None, **arguments):
    log, loader = [], runs.loader_in(folder, **(options or {}))
    runs.trainer_of(folder, runs.recorded(log), loader, save_steps=2, **arguments).train(
        checkpoint and str(folder / "trainer" / f"checkpoint-{checkpoint}")
    )
    assert loader.stats()["batches"] == len(log) > 0  # Nothing was replayed.
    return [id for ids, _ in log for id in ids if id]


def test_a_finite_loader_resumes_only_with_the_same_rows_in_an_update(folder):
    whole = rows_trained(folder, options={"batch_size": 8}, num_train_epochs=2)
    for checkpoint, done in [(2, 16), (4, 25), (6, 41)]:
        assert (
            rows_trained(folder, checkpoint, num_train_epochs=2, gradient_accumulation_steps=4)
            == whole[done:]
        )
    with pytest.raises(StateError, match="8 rows x 4 updates and is now 2 x 13"):
        rows_trained(folder, 2)
    with pytest.raises(StateError, match="seed"):
        rows_trained(folder, 2, {"batch_size": 8, "seed": 1})
    (folder / "trainer" / "checkpoint-2" / "tokenfeed_state.json").unlink()
    with pytest.raises(StateError, match="ignore_data_skip"):
        rows_trained(folder, 2, {"batch_size": 8})


def test_a_finite_loader_resumes_only_with_as_many_updates_in_an_epoch(folder):
    rows_trained(folder, options={"batch_size": 10, "drop_last": True}, num_train_epochs=2)
    with pytest.raises(StateError, match="10 rows x 2 updates and is now 10 x 3"):
        rows_trained(folder, 2, {"drop_last": True}, gradient_accumulation_steps=5)


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step"])
def test_a_checkpoint_within_an_update_resumes_before_it(folder, event, repeat):
    def save(self, args, state, control, **_):  # As enable_jit_checkpoint does after SIGTERM.
        if state.global_step == 3:
            trainer._save_checkpoint(trainer.model, None)

    arguments = dict(max_steps=5, gradient_accumulation_steps=2, save_strategy="no")
    loader = runs.loader_in(folder, repeat=repeat)
    trainer = runs.trainer_of(folder, runs.llama(), loader, **arguments)
    trainer.add_callback(type("Saver", (transformers.TrainerCallback,), {event: save}))
    trainer.train()
    expected = firsts(runs.loader_in(folder))[12:20]
    assert rows_trained(folder, 3, {"repeat": repeat}, **arguments) == expected


@pytest.mark.parametrize("checkpoint", [4, 6], ids=["between epochs", "within one"])
def test_a_checkpoint_saved_again_before_the_first_batch(folder, checkpoint):
    class Saver(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            trainer._save_checkpoint(trainer.model, None)

    options, arguments = {"batch_size": 8}, dict(num_train_epochs=2)
    whole = rows_trained(folder, options=options, **arguments)
    loader = runs.loader_in(folder, **options)
    trainer = runs.trainer_of(folder, runs.llama(), loader, save_strategy="no", **arguments)
    trainer.add_callback(Saver())
    trainer.train(str(folder / "trainer" / f"checkpoint-{checkpoint}"))
    done = 25 + 8 * (checkpoint - 4)
    assert rows_trained(folder, checkpoint, options, **arguments) == whole[done:]


def test_the_training_loader_may_be_evaluated_too(folder):
    log, loader = [], runs.loader_in(folder)
    arguments = dict(num_train_epochs=1, eval_strategy="steps", eval_steps=5, save_strategy="no")
    (trainer := runs.trainer_of(folder, runs.recorded(log), loader, loader, **arguments)).train()
    assert [each["step"] for each in trainer.state.log_history if "eval_loss" in each][:2] == [
        5,
        10,
    ]
    assert sorted(id for ids, _ in log for id in ids if id) == runs.IDS


@pytest.mark.parametrize("name", ["trainer_state_v1", "trainer_state_v1_with_accumulation"])
def test_a_saved_position_of_version_1(folder, name):
    whole = rows_trained(folder, options={"repeat": True}, max_steps=4)
    fixture = ROOT / "tests" / "fixtures" / f"{name}.json"
    shutil.copy(fixture, folder / "trainer" / "checkpoint-2" / "tokenfeed_state.json")
    assert rows_trained(folder, 2, {"repeat": True}, max_steps=4) == whole[4:]


def test_under_accelerate_an_error_belongs_to_its_batch(corpus_of):
    accelerator = accelerate.Accelerator(cpu=True)
    with geometry(8, 40):
        corpus = corpus_of(*[[5, 5, 5, 2]] * 18, [5] * 7 + [2])
        loader = Loader(corpus, seq_len=4, batch_size=1, packing="greedy", overflow="error")
    loop = iter(accelerator.prepare(loader.as_dataloader()))
    take(loop, 10)
    for _ in range(2):
        with pytest.raises(ShardError, match="more than seq_len"):
            next(loop)
    assert loader.step == 10


def test_an_endless_loader_resumes_under_another_batch_size(folder):
    whole = rows_trained(folder, options={"repeat": True, "batch_size": 8}, max_steps=6)
    assert rows_trained(folder, 4, {"repeat": True}, max_steps=6) == whole[32:36]


def test_an_endless_loader_needs_max_steps_or_one_pass_over_num_batches(folder):
    five = {"repeat": True, "num_batches": 5}
    whole = rows_trained(folder, options=five, num_train_epochs=1)
    assert whole == firsts(runs.loader_in(folder))[:10]
    assert rows_trained(folder, 2, five, num_train_epochs=1) == whole[4:]
    for options, epochs in [(five, 3), (five, 0.5), ({"repeat": True}, 1)]:
        trainer = runs.trainer_of(folder, runs.llama(), None, num_train_epochs=epochs)
        trainer.train_dataset = runs.loader_in(folder, **options)
        with pytest.raises(ConfigError, match="Set max_steps"):
            trainer.train()


@pytest.mark.skipif(not IS_OLD, reason="only transformers 4 has this argument")
def test_trainer_may_not_use_up_batches_to_count_their_tokens(folder):
    with pytest.raises(ConfigError, match="include_num_input_tokens_seen"):
        rows_trained(folder, options={"repeat": True}, max_steps=2, include_tokens_per_second=True)


def test_weights_that_cannot_be_applied_are_refused(tmp_path):
    masked = written(tmp_path / "masked", ([5, 6, 7], [0, 0, 1]))
    weighted = written(tmp_path / "weighted", ([5, 6, 7], [0, 0.5, 1]))

    def train(data):
        loader = Loader(data, seq_len=4, batch_size=1, packing="single", fields="transformers")
        arguments = dict(max_steps=1, label_smoothing_factor=0.1, save_strategy="no")
        return runs.trainer_of(tmp_path, runs.llama(), loader, **arguments).train()

    assert train(masked).global_step == 1
    with pytest.raises(ConfigError, match=r"weighted/.*other than 0 and 1.*label_smoothing_factor"):
        train(Blend({"a": (masked, 1), "b": (weighted, 1)}))


def test_a_compute_loss_that_only_wraps_the_usual_one_gets_the_weights_applied(tmp_path):
    class Wrapping(runs.Trainer):
        def compute_loss(self, *arguments, **options):
            return super().compute_loss(*arguments, **options)

    def loss(kind, weight, *more):
        corpus = written(tmp_path / f"{weight}{more}", ([5, 6, 7], [0, weight, weight]))
        options = dict(seq_len=4, batch_size=1, packing="single", fields=["transformers", *more])
        with mock.patch.object(runs, "Trainer", kind):
            trainer = runs.trainer_of(tmp_path, runs.llama(), None, Loader(corpus, **options))
        return trainer.evaluate()["eval_loss"]

    assert loss(Wrapping, 0.5, "loss_weights") == pytest.approx(loss(runs.Trainer, 1) / 2)
    with pytest.raises(ConfigError, match="your compute_loss doesn't get them"):
        loss(Wrapping, 0.5)


def test_a_subclass_with_other_fields_is_evaluated_by_its_label_names(folder):
    class Mine(runs.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            logits = model(inputs["input_ids"]).logits
            loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), inputs["targets"])
            return loss, {"logits": logits}

    loader = runs.loader_in(folder, batch_size=32, fields=("input_ids", "targets"))
    with mock.patch.object(runs, "Trainer", Mine):
        trainer = runs.trainer_of(folder, runs.llama(), None, loader, label_names=["targets"])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(runs.mean_loss_of_each_token(folder))


def test_a_second_train_goes_on_with_an_endless_loader_but_a_trial_starts_again(folder):
    first, second = Corpus(folder / "data").split(1, 1)
    blend, log = Blend({"a": (first, 1), "b": (second, 1)}), []
    loader = Loader(blend, seq_len=8, batch_size=2, packing="single", fields="transformers")
    trainer = runs.trainer_of(folder, runs.recorded(log), loader, max_steps=2, save_strategy="no")
    trainer.train()
    loader.set_weights({"b": 0})
    trainer.train()
    assert [ids for ids, _ in log[2:]] == [[5, 6], [7, 8]]
    log.clear()
    for _ in range(2):
        with mock.patch("transformers.integrations.hp_params"):
            trainer.train(trial={})
    assert [ids for ids, _ in log] == [[9, 10], [11, 12]] * 2


def test_floats_of_the_data_are_not_rounded_under_deepspeed(folder):
    trainer = runs.trainer_of(folder, runs.llama(), None)
    plugin = mock.Mock(**{"hf_ds_config.dtype.return_value": torch.bfloat16})
    trainer.is_deepspeed_enabled, exact = True, torch.tensor([-301.0])
    with mock.patch.object(type(trainer.accelerator.state), "deepspeed_plugin", plugin):
        prepared = trainer._prepare_inputs({"reference_logps": exact, "other": exact})
    assert {key: value.item() for key, value in prepared.items()} == {
        "reference_logps": -301,
        "other": -300,
    }


@pytest.mark.parametrize("name", ["Mixtral", "GPT-NeoX"])
def test_a_resume_restores_weights_that_have_other_names_on_the_hub(folder, name, caplog):
    def weights_after(checkpoint):
        options = dict(max_steps=2, save_steps=1)
        trainer = runs.trainer_of(folder, tiny_model(name), runs.loader_in(folder), **options)
        trainer.train(checkpoint)
        assert trainer.args.per_device_train_batch_size == 8
        return trainer.model.state_dict()

    unbroken = weights_after(None)
    torch.testing.assert_close(weights_after(str(folder / "trainer" / "checkpoint-1")), unbroken)
    opened = transformers.AutoModelForCausalLM.from_pretrained(folder / "trainer" / "checkpoint-2")
    torch.testing.assert_close(opened.state_dict(), unbroken)
    assert "do not match" not in caplog.text


def test_a_missing_private_method_names_the_tested_versions(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_checkpoint")
    with pytest.raises(ConfigError, match=r"needs Trainer\._save_checkpoint.* 4\.57\.1 and 5"):
        runs.Trainer(runs.llama())


def test_loss_weights_are_applied(folder):
    trained, evaluated, expected = runs.weighted_losses(folder)
    assert (trained, evaluated) == pytest.approx((expected, expected))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fields": ("input_ids", "targets")}, "fields are input_ids, targets"),
        ({"fields": ("input_ids", "labels"), "packing": "greedy"}, "fields='transformers'"),
        ({"rank": 0, "world_size": 2}, "world_size=2"),
    ],
)
def test_unsuitable_loaders_are_refused(folder, options, cause):
    with pytest.raises(ConfigError, match=cause):
        rows_trained(folder, options=options)
    with pytest.raises(ConfigError, match=cause):
        runs.trainer_of(folder, runs.llama(), None).predict(runs.loader_in(folder, **options))


def test_a_wrong_order_of_bases_or_an_old_transformers_is_refused(monkeypatch):
    with pytest.raises(ConfigError, match=r"Wrong\(TrainerMixin, Trainer\)"):
        type("Wrong", (transformers.Trainer, TrainerMixin), {})
    monkeypatch.setattr("transformers.__version__", "4.56.2")
    with pytest.raises(ConfigError, match=r"4\.57 or later, not 4\.56\.2"):
        runs.Trainer(runs.llama())
