"""examples/litgpt_loader.py in the command `litgpt pretrain`."""

import contextlib
import json
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import lightning
import litgpt.__main__
import litgpt.pretrain
import numpy as np
import pytest
import torch
from lightning.fabric.strategies import FSDPStrategy
from litgpt_loader import Training
from real_runs import launch, random_documents
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.multiprocessing import ProcessRaisedException

from support import shards

SEQ_LEN, STEPS, STOP = 16, 8, 3
LENGTHS = [30, 20, 11, 3] * 4  # An epoch is two steps.
MODEL = dict(name="tiny", block_size=SEQ_LEN, vocab_size=512, n_layer=1, n_head=2, n_embd=32)


class FSDPOnCPU(FSDPStrategy):
    """Fabric refuses FSDP without a GPU, but not a subclass. torch's FSDP runs if told the CPU."""

    def setup_module(self, module):
        torch.cpu.device_count = lambda: self.world_size  # It shards over a machine's devices.
        # For a checkpoint it moves tensors to the CPU, and then frees or reuses the originals.
        FlatParamHandle.to_cpu, torch.Tensor.cpu = contextlib.nullcontext, torch.Tensor.clone
        cpu = SimpleNamespace(index=torch.device("cpu"))  # Fabric passes on its device's index.
        with mock.patch.object(FSDPOnCPU, "root_device", cpu):
            return super().setup_module(module)


def pretrain(folder, data, *more, ranks=1, rows=None, steps=STEPS, stop=None):
    """Runs the command, with 8 rows to a step and a checkpoint at STOP. It is ended in step `stop`.

    Returns the mean of the ranks' logged losses, by ("train", step) and ("validation", step).
    """
    rows = rows or 4 // ranks
    arguments = [
        *("pretrain", "tiny", "--model_config", json.dumps(MODEL), "--out_dir", folder),
        *("--data", "litgpt_loader.TokenData", "--devices", ranks),
        *f"--train.global_batch_size 8 --train.micro_batch_size {rows}".split(),
        *f"--train.max_tokens {steps * 8 * SEQ_LEN} --train.save_interval {STOP}".split(),
        *["--train.lr_warmup_steps", "2", "--eval.interval", "2", "--eval.max_iters", "99"],
        *["--precision", "32-true", "--logger_name", "csv"],
        *data,
        *more,
    ]

    def main(report):
        def log(_, metrics, step):
            step = (step + 1) * rows * ranks // 8
            if step == stop:
                sys.exit()
            if "loss" in metrics:
                report("train", step, metrics["loss"])
            else:
                report("validation", step, float(metrics["val_loss"]))

        lightning.Fabric.log_dict = log
        litgpt.pretrain.FSDPStrategy = FSDPOnCPU
        sys.argv[1:] = map(str, arguments)
        litgpt.__main__.main()

    logs = zip(*launch(main, ranks), strict=True)
    return {tuple(lines[0][:2]): np.mean([loss for *_, loss in lines]) for lines in logs}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The arguments for a blend; its unbroken run; and the folder of one that was stopped."""
    folder = tmp_path_factory.mktemp("job")
    web, code, held_out = (random_documents(folder / f"{i}.bin", LENGTHS, i) for i in range(3))
    blend = json.dumps({"web": [web, 0.7], "code": [code, 0.3]})
    data = ["--data.train", blend, "--data.validation", held_out]
    unbroken = pretrain(folder / "unbroken", data, ranks=2)
    start = pretrain(folder / "stopped", data, ranks=2, stop=STOP + 2)
    assert {step for kind, step in unbroken if kind == "train"} == set(range(1, STEPS + 1))
    assert start == {key: loss for key, loss in unbroken.items() if key[1] < STOP + 2}

    def resume(into, **more):
        copy = shutil.copytree(folder / "stopped", into / "run")
        return pretrain(copy, data, "--resume", "true", **more)

    rest = {key: loss for key, loss in unbroken.items() if key[1] > STOP}
    return SimpleNamespace(data=data, unbroken=unbroken, rest=rest, resume=resume)


def test_a_resumed_run_has_the_losses_of_an_unbroken_one(job, tmp_path):
    assert job.resume(tmp_path, ranks=2) == job.rest


def test_so_has_one_that_is_resumed_on_fewer_ranks(job, tmp_path):
    """litgpt averages the means of micro-batches. A corpus's last row has a target fewer, so the
    weights of its neighbours depend a little on the micro-batch size."""
    assert job.resume(tmp_path, ranks=1) == pytest.approx(job.rest, abs=2e-3)


def test_the_losses_differ_if_the_loaders_state_is_not_loaded(job, tmp_path, monkeypatch):
    monkeypatch.setattr(Training, "load_state_dict", lambda *_: None)
    losses = job.resume(tmp_path, ranks=1)
    assert max(abs(losses[key] - loss) for key, loss in job.rest.items()) > 0.02


def test_a_resume_that_litgpt_would_miscount_is_refused(job, tmp_path):
    with pytest.raises(ProcessRaisedException, match=r"is 2, but was 4.*--train.micro_batch_size"):
        job.resume(tmp_path, ranks=1, rows=2)


def test_a_run_goes_on_from_its_final_checkpoint_without_losing_a_batch(job, tmp_path):
    """The warm-up takes 2 steps, so up to there the learning rate doesn't depend on the length."""
    pretrain(tmp_path, job.data, ranks=2, steps=2)
    rest = pretrain(tmp_path, job.data, "--resume", tmp_path / "final" / "lit_model.pth", ranks=2)
    assert rest == {key: loss for key, loss in job.unbroken.items() if key[1] > 2}


def test_the_model_learns_each_next_token_once_in_an_epoch_and_never_padding(tmp_path, monkeypatch):
    """Both corpora end within a row, and the second within a batch too."""
    train, held_out = range(10, 10 + 8 * SEQ_LEN - 5), range(200, 200 + 5 * SEQ_LEN - 3)
    data = ["--data.train", shards.llmc(tmp_path / "train.bin", train)]
    data += ["--data.validation", shards.llmc(tmp_path / "held_out.bin", held_out)]
    loss_of = litgpt.pretrain.chunked_cross_entropy

    def noted_loss(logits, targets, **options):
        if not targets.is_meta:  # litgpt counts its operations on that device.
            with (tmp_path / f"{torch.is_grad_enabled()}.txt").open("a") as file:
                print(*targets[targets != -100].tolist(), file=file)
        return loss_of(logits, targets, **options)

    monkeypatch.setattr(litgpt.pretrain, "chunked_cross_entropy", noted_loss)
    pretrain(tmp_path, data, "--eval.interval", 1, "--eval.initial_validation", "true", steps=3)
    trained, validated = (
        sorted(map(int, (tmp_path / f"{learns}.txt").read_text().split()))
        for learns in (True, False)
    )
    assert trained == sorted([*train[1:]] * 3)
    assert validated == sorted([*held_out[1:]] * 5)  # At the start, after each step, at the end.


def test_a_warm_up_may_be_a_fraction_of_an_epoch(tmp_path):
    """Half of this epoch is 2 steps."""
    path = random_documents(tmp_path / "a.bin", [4 * 8 * SEQ_LEN])
    data = ["--data.train", path, "--data.validation", path, "--eval.max_iters", 1]
    half = ["--train.lr_warmup_steps", 0, "--train.lr_warmup_fraction", 0.5]
    assert pretrain(tmp_path / "half", data, *half) == pretrain(tmp_path / "steps", data)
