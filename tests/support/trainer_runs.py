"""Trains a tiny model for two epochs in each framework: unbroken, stopped midway, and resumed.

As a script it takes a folder and the frameworks' names, and leaves a JSON file for each rank.
"""

import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers

from support.helpers import written
from support.pages import DOCS, examples_in
from support.tiny_models import tiny_model
from tokenfeed import ConfigError, Corpus, Loader, MaskedLM
from tokenfeed.integrations.transformers import Trainer, check_isolation

IDS = list(range(3, 28))  # The last global batch has filler, and a rank may have only that.
SIZES = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
STOP = 4  # Updates; an epoch has at least 4 of them under accumulation, and 7 without.


def write_data(folder):
    return written(folder / "data", *([id] * (2 + id % 5) for id in IDS))


def loader_in(folder, **options):
    defaults = dict(seq_len=8, batch_size=2, packing="single", shuffle=True, fields="transformers")
    return Loader(Corpus(folder / "data"), **defaults | options)


def from_the_docs(name, **names):
    """The class of that name in docs/resuming.md. `names` are those that its example needs."""
    examples = examples_in(DOCS / "resuming.md")
    [example] = (example for example in examples if f"class {name}" in example)
    exec(example, names)
    return names[name]


def llama(seed=0):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **SIZES))


def recorded(log, resumed=False):
    """A model that logs each training batch's rows and loss. A resumed one starts out wrong."""

    def record(model, _, batch, output):
        if model.training:
            log.append([batch["input_ids"][:, 0].tolist(), output.loss.item()])

    model = llama(seed=int(resumed))
    model.register_forward_hook(record, with_kwargs=True)
    return model.train()


def loss_of(model, batch):
    return model(**batch).loss


def plain_loop(loader, batches, update, stop):
    """Returns early, with the position inside an epoch, after `stop` batches."""
    while loader.epoch < 2:
        for count, batch in enumerate(batches, 1):
            update(batch)
            if count == stop:
                return


def in_ddp(folder, log, stop=None, resume=False):
    import torch.distributed.checkpoint as dcp

    network, loader = recorded(log, resume), loader_in(folder)
    state = {"model": network, "loader": loader}
    if resume:
        dcp.load(state, checkpoint_id=folder / "ddp")
    model = torch.nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.SGD(model.parameters(), 0.5)

    def update(batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()

    plain_loop(loader, loader, update, stop)
    if stop:
        dcp.save(state, checkpoint_id=folder / "ddp")


def trainer_of(folder, model, loader, evaluation=None, compute_metrics=None, **arguments):
    quiet = dict(use_cpu=True, report_to=[], disable_tqdm=True, logging_strategy="no")
    arguments = transformers.TrainingArguments(
        str(folder / "trainer"), **dict(learning_rate=0.05, **quiet) | arguments
    )
    return Trainer(
        model,
        arguments,
        train_dataset=loader,
        eval_dataset=evaluation,
        compute_metrics=compute_metrics,
    )


def in_trainer(folder, log, stop=None, resume=False):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if stop and 2 * state.global_step == stop:
                control.should_save = control.should_training_stop = True

    options = dict(num_train_epochs=2, gradient_accumulation_steps=2, save_strategy="no")
    trainer = trainer_of(folder, recorded(log, resume), loader_in(folder), **options)
    trainer.add_callback(Stop())
    trainer.train(resume_from_checkpoint=resume)


def in_accelerate(folder, log, stop=None, resume=False):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, loader = recorded(log, resume), loader_in(folder)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader.as_dataloader())
    if resume:
        accelerator.load_state(folder / "accelerate")

    def update(batch):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        assert accelerator.sync_gradients == (loader.step % 2 == 0 or loader.step == len(loader))

    plain_loop(loader, batches, update, stop)
    if stop:
        accelerator.save_state(folder / "accelerate")
        accelerator.wait_for_everyone()


def cluster():
    two = "WORLD_SIZE" in os.environ
    return dict(accelerator="cpu", devices=1 + two, strategy="ddp" if two else "auto")


def in_lightning(
    folder, log, stop=None, resume=False, view=lambda loader: loader, estimates=False, **options
):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = recorded(log, resume)

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            assert not estimates or self.trainer.estimated_stepping_batches > 0
            return torch.optim.SGD(self.parameters(), 0.5)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "lightning", every_n_train_steps=stop or 10**6, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        max_epochs=1 if options else 2,
        max_steps=stop or -1,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **cluster(),
    )
    checkpoint = folder / "lightning.ckpt" if resume else None
    trainer.fit(Module(), view(loader_in(folder, **options)), ckpt_path=checkpoint)


def in_lightning_as_dataloader(*arguments, **options):
    in_lightning(*arguments, view=Loader.as_dataloader, **options)


def in_lightning_with_an_estimate(*arguments, **options):
    in_lightning(*arguments, estimates=True, **options)


def in_fabric(folder, log, stop=None, resume=False):
    import lightning

    fabric = lightning.Fabric(**cluster())
    fabric.launch()
    model, loader = recorded(log, resume), loader_in(folder)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.5))
    batches = fabric.setup_dataloaders(loader.as_dataloader())
    state = {"model": model, "batches": batches}
    if resume:
        fabric.load(folder / "fabric.ckpt", state)

    def update(batch):
        optimizer.zero_grad()
        fabric.backward(loss_of(model, batch))
        optimizer.step()

    plain_loop(loader, batches, update, stop)
    if stop:
        fabric.save(folder / "fabric.ckpt", state)


def logs_of(framework, folder, stop=STOP):
    train, whole, broken = globals()[f"in_{framework}"], [], []
    train(folder, whole)
    train(folder, broken, stop=stop)
    assert len(broken) == stop
    train(folder, broken, resume=True)
    return whole, broken


def check(logs):
    """Of each rank, the logs of the unbroken and the broken run."""
    steps = len(logs[0][0]) // 2
    first, second = (
        [id for whole, _ in logs for ids, _ in whole[at : at + steps] for id in ids if id]
        for at in (0, steps)
    )
    assert sorted(first) == sorted(second) == IDS
    assert first != second
    for whole, broken in logs:
        assert broken == whole


def evaluated(folder):
    """The loss, the rows that the metrics saw, and the rows that were predicted."""
    loader = loader_in(folder, shuffle=False, seq_len=9)
    trainer = trainer_of(
        folder, llama(), None, loader, lambda found: {"rows": found.label_ids[:, 1].tolist()}
    )
    metrics, output = trainer.evaluate(), trainer.predict(loader)
    assert (len(output.predictions), output.metrics["test_loss"]) == (25, metrics["eval_loss"])
    return metrics["eval_loss"], metrics["eval_rows"], output.label_ids[:, 1].tolist()


def mean_loss_of_each_token(folder):
    batch = next(loader_in(folder, batch_size=25))
    return llama()(**batch).loss.item()


def masked_losses(folder):
    """Evaluated, and in one batch. BERT takes Trainer's count of tokens, but ignores it."""
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **SIZES)).eval()
    options = dict(
        fields=("input_ids", "labels", "attention_mask"), transform=MaskedLM(1, (3, 9), [], 0.5)
    )
    whole = next(loader_in(folder, batch_size=25, rank=0, world_size=1, **options))
    metrics = trainer_of(folder, model, None).evaluate(loader_in(folder, **options))
    return metrics["eval_loss"], model(**whole).loss.item()


def weighted_losses(folder):
    """Of one update that holds all the data, of an evaluation, and of each document alone."""
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    documents = [([id, 9, 8, 7][: id % 3 + 2], [1, 0.25, id, 0][: id % 3 + 2]) for id in IDS]
    corpus, model = written(folder / f"weighted-{rank}", *documents), llama()
    terms = [
        -weight * scores[target].item()
        for ids, weights in documents
        for scores, target, weight in zip(
            model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1),
            ids[1:],
            weights[1:],
            strict=True,
        )
        if weight
    ]
    options = dict(seq_len=8, packing="best_fit", fields="transformers")
    loader = Loader(corpus, batch_size=6 // ranks, **options)
    arguments = dict(max_steps=1, gradient_accumulation_steps=len(loader), save_strategy="no")
    arguments |= dict(logging_strategy="steps", logging_steps=1)
    trainer = trainer_of(folder, model, loader, loader, **arguments)
    evaluated = trainer.evaluate()["eval_loss"]
    return trainer.train().training_loss, evaluated, sum(terms) / len(terms)


def schedules(folder):
    """How far a schedule for one epoch gets in that epoch, in each of several scripts."""
    import accelerate

    def falling(step):
        return max(0, 1 - step / 14)

    def reached(early, split_batches=False, peeks=False, validates=False, factor=falling):
        """`early` says that the length is read before `prepare`."""
        gc.collect()  # An earlier script's scheduler would pass for this one's.
        config = accelerate.DataLoaderConfiguration(split_batches=split_batches)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        batches, held_out = loader_in(folder).as_dataloader(), loader_in(folder, shuffle=False)
        assert len(held_out) == 7
        steps = len(batches) if early else 2 * len(accelerator.prepare(batches))
        if peeks:
            next(iter(batches))
        optimizer = torch.optim.SGD(llama().parameters())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        optimizer, batches, schedule = accelerator.prepare(optimizer, batches, schedule)
        try:
            list(held_out if validates else ())
            for _ in batches:
                optimizer.step()
                schedule.step()
        except ConfigError as error:
            return "split_batches=True" in str(error) and "refused"
        finally:
            accelerator.free_memory()
        return schedule.scheduler.last_epoch / steps

    return {
        "sized after prepare": reached(False),
        "validated first": reached(False, validates=True),
        "split_batches": reached(True, split_batches=True),
        "only a warm-up": reached(True, factor=lambda step: min(step / 3, 1)) / 2,
        "sized early": reached(True),
        "halving": reached(True, factor=lambda step: 1 / 2**step),
        "after a peek": reached(True, peeks=True),
    }


def evaluated_by_ranks_that_share_a_model(folder, group):
    """The model is not really divided, as that takes GPUs. Trainer is only told that it is."""
    import accelerate

    loader = loader_in(folder, shuffle=False, process_group=group)
    trainer = trainer_of(
        folder, llama(), None, loader, lambda found: {"rows": len(found.label_ids)}
    )
    config = accelerate.ParallelismConfig(tp_size=2)
    with (
        mock.patch.dict(vars(trainer.accelerator.state), parallelism_config=config),
        mock.patch.object(trainer, "get_tp_size", return_value=2),
        mock.patch.object(trainer.accelerator, "prepare_model", lambda model, **_: model),
    ):
        metrics = trainer.evaluate()
    return metrics["eval_loss"], metrics["eval_rows"]


def verdicts_on_distributed_models():
    """Only rank 0 checks, so a check that waited for the other rank would hang."""
    from torch.distributed.fsdp import fully_shard

    models = [torch.nn.parallel.DistributedDataParallel(tiny_model(n)) for n in ("Llama", "LFM2")]
    models.append(fully_shard(tiny_model("Llama"), mesh=dist.init_device_mesh("cpu", (2,))))

    def verdict(model):
        try:
            check_isolation(model)
        except ConfigError as error:
            return "leaks" if "other documents" in str(error) else str(error)[6:16]
        return "passes"

    verdicts = [verdict(model) if dist.get_rank() == 0 else None for model in models]
    dist.broadcast_object_list(verdicts)
    return verdicts


if __name__ == "__main__":
    from support import planned_runs

    folder, frameworks = Path(sys.argv[1]), sys.argv[2:]
    dist.init_process_group("gloo")
    # Or transformers 4 would load the optimizer's state to "cpu:0", which torch refuses.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    found = {framework: logs_of(framework, folder) for framework in frameworks}
    for framework in sorted({"trainer", "accelerate", "lightning"}.intersection(frameworks)):
        planned_runs.check(framework, folder)
    found["evaluated"] = evaluated(folder)
    found["masked loss"] = masked_losses(folder)
    found["weighted"] = weighted_losses(folder)
    found["checked"] = verdicts_on_distributed_models()
    # Two ranks that share one model: each is alone in its data-parallel group.
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    loader = loader_in(folder, process_group=mesh.get_group("data"))
    found["tensor parallel"] = [batch["input_ids"][:, 0].tolist() for batch in loader]
    found["shared model"] = evaluated_by_ranks_that_share_a_model(folder, mesh.get_group("data"))
    found["schedules"] = schedules(folder)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
