import json

import lightning
import pytest
import torch

from support import planned_runs
from support import trainer_runs as runs
from support.helpers import firsts, torchrun
from tokenfeed import Loader

FRAMEWORKS = ["lightning", "lightning_as_dataloader", "lightning_with_an_estimate", "fabric"]


@pytest.mark.parametrize("stop", [runs.STOP, 13], ids=["midway", "after an epoch's last batch"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_one_process(tmp_path, framework, stop):
    runs.write_data(tmp_path)
    runs.check([runs.logs_of(framework, tmp_path, stop)])


def test_two_processes(tmp_path):
    runs.write_data(tmp_path)
    done = torchrun("-m", runs.__name__, tmp_path, *FRAMEWORKS)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for framework in FRAMEWORKS:
        runs.check([found[framework] for found in ranks])


def test_an_endless_loader_with_a_length_resumes(tmp_path):
    runs.write_data(tmp_path)
    whole, broken, endless = [], [], dict(repeat=True, num_batches=20)
    runs.in_lightning(tmp_path, whole, **endless)
    runs.in_lightning(tmp_path, broken, stop=15, **endless)
    runs.in_lightning(tmp_path, broken, resume=True, **endless)
    assert (len(whole), broken) == (20, whole)


def test_a_run_that_changes(tmp_path):
    runs.write_data(tmp_path)
    planned_runs.check("lightning", tmp_path)


def test_an_endless_loader_without_a_length_resumes(tmp_path):
    runs.write_data(tmp_path)
    loader = planned_runs.in_lightning(tmp_path, whole := [], num_batches=None)
    planned_runs.in_lightning(tmp_path, rest := [], update=2, num_batches=None)
    assert (loader.step, rest) == (len(whole), whole[2 * planned_runs.ACCUMULATION :])


class Evaluated(lightning.LightningModule):
    """Keeps the rows of each pass of validation or test, without filler."""

    def __init__(self):
        super().__init__()
        self.model, self.passes = runs.llama(), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)

    def training_step(self, batch):
        return runs.loss_of(self.model, batch)

    def validation_step(self, batch, number):
        if number == 0:
            self.passes.append([])
        self.passes[-1] += self.predict_step(batch)
        self.log("loss", runs.loss_of(self.model, batch))

    test_step = validation_step

    def predict_step(self, batch):
        return [id for id in firsts([batch]) if id]


def quiet_trainer(**options):
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    return lightning.Trainer(
        max_epochs=2, enable_checkpointing=False, **quiet | options, **runs.cluster()
    )


@pytest.mark.parametrize("view", [lambda x: x, Loader.as_dataloader], ids=["bare", "as_dataloader"])
def test_validation_test_and_prediction(tmp_path, view):
    runs.write_data(tmp_path)
    module, trainer = Evaluated(), quiet_trainer()
    held_out = view(runs.loader_in(tmp_path, shuffle=False))
    trainer.fit(module, view(runs.loader_in(tmp_path)), held_out)
    trainer.validate(module, held_out, verbose=False)
    trainer.test(module, held_out, verbose=False)
    assert module.passes == [runs.IDS[:4], *[runs.IDS] * 4]  # The first is the sanity check.
    assert [id for ids in trainer.predict(module, held_out) for id in ids] == runs.IDS


def test_limited_epochs_each_have_a_new_order_and_the_same_validation(tmp_path):
    runs.write_data(tmp_path)
    module, trained = Evaluated(), []
    module.on_train_batch_start = lambda batch, _: trained.extend(firsts([batch]))
    loaders = runs.loader_in(tmp_path), runs.loader_in(tmp_path, shuffle=False)
    quiet_trainer(limit_train_batches=3, limit_val_batches=3).fit(module, *loaders)
    plain = runs.loader_in(tmp_path)
    assert trained == firsts(plain)[:6] + firsts(plain)[:6]
    assert module.passes == [runs.IDS[:4], runs.IDS[:6], runs.IDS[:6]]


def test_an_endless_loader_is_validated_again_after_a_seek(tmp_path):
    runs.write_data(tmp_path)
    held_out = runs.loader_in(tmp_path, shuffle=False, repeat=True, num_batches=3)
    module = Evaluated()
    module.on_validation_start = lambda: held_out.seek(0)
    quiet_trainer().fit(module, runs.loader_in(tmp_path), held_out)
    assert module.passes == [runs.IDS[:4], runs.IDS[:6], runs.IDS[:6]]


def test_the_deepspeed_strategy_finds_the_batch_size(tmp_path):
    runs.write_data(tmp_path)
    module, trainer = Evaluated(), quiet_trainer()
    trainer.fit(module, runs.loader_in(tmp_path, batch_size=13))
    # The strategy itself can't be made without DeepSpeed, but this method needs only the module.
    find = lightning.pytorch.strategies.DeepSpeedStrategy._auto_select_batch_size
    assert find(trainer.strategy) == 13
