"""Trains on a blend whose batch size, weights and mask rate change, and saves at each update."""

import torch
import transformers

from support import trainer_runs as runs
from tokenfeed import Blend, Corpus, Loader, MaskedLM

UPDATES, ACCUMULATION = 5, 2
BATCHES = UPDATES * ACCUMULATION


def masking(mask_id):
    return MaskedLM(mask_id, (3, 9), [], rate=1, mask_share=0.5, random_share=0)


def loader_in(folder, **options):
    first, second = Corpus(folder / "data").split(1, 1)
    options |= dict(seq_len=8, batch_size=2, packing="single", shuffle=True)
    blend = Blend({"first": (first, 1), "second": (second, 1)})
    return Loader(blend, fields=("input_ids", "labels"), transform=masking(1), **options)


def plan(loader):
    loader.set_batch_size(2 if loader.step < 4 else 3)
    loader.set_transform(masking(1 if loader.step < 6 else 2))
    if loader.step == 2:  # Only once, so later checkpoints must restore it.
        loader.set_weights({"first": 5})
    if loader.step == 8:
        loader.set_weights({"second": 20})


def recorded(log):
    model = runs.llama().train()
    model.register_forward_hook(
        lambda _, __, batch, ___: log.append(batch["input_ids"].tolist()), with_kwargs=True
    )
    return model


def callback(loader, base):
    follows = runs.from_the_docs("FollowsPlan", loader=loader)
    follows.follow.__globals__["plan"] = plan
    return type("Planned", (follows, base), {})()


def in_trainer(folder, log, update=None):
    loader = loader_in(folder)
    options = dict(max_steps=UPDATES, gradient_accumulation_steps=ACCUMULATION, save_steps=1)
    options["save_strategy"] = "no" if update else "steps"
    trainer = runs.trainer_of(folder, recorded(log), loader, **options)
    trainer.add_callback(callback(loader, transformers.TrainerCallback))
    trainer.train(update and str(folder / "trainer" / f"checkpoint-{update}"))
    return loader


def in_accelerate(folder, log, update=None):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    loader = loader_in(folder, num_batches=BATCHES)
    model, batches = accelerator.prepare(recorded(log), loader.as_dataloader())
    if update:
        accelerator.load_state(folder / f"accelerate-{update}")
    plan(loader)
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
        plan(loader)
        if accelerator.sync_gradients and not update:
            accelerator.save_state(folder / f"accelerate-{loader.step // ACCUMULATION}")
    accelerator.wait_for_everyone()
    return loader


def in_lightning(folder, log, update=None, num_batches=BATCHES):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = recorded(log)

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    loader = loader_in(folder, num_batches=num_batches)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder / "lightning", "{step}", every_n_train_steps=10**6 if update else 1, save_top_k=-1
    )
    trainer = lightning.Trainer(
        max_steps=UPDATES,
        accumulate_grad_batches=ACCUMULATION,
        callbacks=[saver, callback(loader, lightning.Callback)],
        **dict(logger=False, enable_progress_bar=False, enable_model_summary=False),
        **runs.cluster(),
    )
    trainer.fit(Module(), loader, ckpt_path=update and folder / "lightning" / f"step={update}.ckpt")
    return loader


def check(framework, folder):
    """The run, and its rest from each checkpoint, has the batches of a plain loop."""
    loader, expected = loader_in(folder), []
    for _ in range(BATCHES):
        expected.append(next(loader)["input_ids"].tolist())
        plan(loader)
    for update in (None, *range(1, UPDATES)):
        trained = globals()[f"in_{framework}"](folder, log := [], update)
        assert log == expected[(update or 0) * ACCUMULATION :], (framework, update)
        assert trained.progress() == loader.progress()
