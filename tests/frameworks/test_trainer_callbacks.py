"""Whatever a callback does to the loader, each checkpoint resumes to the unbroken run's rest."""

import json

import pytest
import transformers

from support import trainer_runs as runs
from support.helpers import rows_of
from tokenfeed import ConfigError


@pytest.fixture
def folder(tmp_path):
    runs.write_data(tmp_path)
    return tmp_path


def seek(step, at):
    return "on_step_end", lambda loader, state, _: state.global_step == at and loader.seek(step)


def end_epoch(loader, state, control):
    control.should_epoch_stop = state.global_step == 2


def run(folder, action, checkpoint=None, options=None, **arguments):
    """For each training batch, the updates before it, its rows and its loss."""
    log, updates, (*events, act) = [], [], action
    loader = runs.loader_in(folder, **{"batch_size": 4} | (options or {}))  # 7 batches an epoch.
    model = runs.recorded(log, resumed=checkpoint is not None)
    model.config.attention_dropout = model.model.layers[0].self_attn.attention_dropout = 0.5
    model.register_forward_hook(
        lambda model, *_: updates.append(trainer.state.global_step) if model.training else None
    )

    def handle(self, args, state, control, **_):
        act(loader, state, control)

    arguments = dict(num_train_epochs=2, save_steps=1) | arguments
    if checkpoint is not None:
        arguments["save_strategy"] = "no"
    trainer = runs.trainer_of(folder, model, loader, **arguments)
    trainer.add_callback(
        type("Mover", (transformers.TrainerCallback,), dict.fromkeys(events, handle))
    )
    trainer.train(checkpoint and str(checkpoint))
    assert loader.stats()["batches"] == len(log)  # Nothing was replayed.
    return [(update, *entry) for update, entry in zip(updates, log, strict=True)]


def check_every_resume(folder, action, **arguments):
    """Returns the rows of the unbroken run."""
    whole = run(folder, action, **arguments)
    checkpoints = {int(p.name.partition("-")[2]): p for p in folder.glob("trainer/checkpoint-*")}
    assert len(checkpoints) >= 2
    for step, checkpoint in sorted(checkpoints.items())[:-1]:
        rest = [entry for entry in whole if entry[0] >= step]
        assert run(folder, action, checkpoint, **arguments) == rest, step
    return [ids for _, ids, _ in whole]


def batches(folder, *epochs, **options):
    """The first ids of the rows, for the given steps of each epoch."""
    loader, found = runs.loader_in(folder, **{"batch_size": 4} | options), []
    for epoch, steps in enumerate(epochs):
        loader.set_epoch(epoch)
        found += [[row[0] for row in rows_of([loader.batch_at(step)])] for step in steps]
    return found


ALL = range(7)


@pytest.mark.parametrize(
    "saving", [{"save_steps": 2}, {"save_strategy": "epoch"}], ids=["by steps", "by epochs"]
)
@pytest.mark.parametrize(
    ("action", "first_epoch"),
    [
        (seek(5, at=2), [0, 1, 5, 6]),
        (seek(7, at=2), [0, 1]),
        (("on_step_end", end_epoch), [0, 1]),
        (("on_train_begin", lambda loader, *_: loader.seek(3)), [3, 4, 5, 6]),
    ],
    ids=["seek", "seek to the end", "end the epoch", "seek at the start"],
)
def test_a_short_epoch(folder, action, first_epoch, saving):
    found = check_every_resume(folder, action, **saving)
    assert found == batches(folder, first_epoch, ALL)


def test_a_short_epoch_with_num_batches(folder):
    found = check_every_resume(folder, seek(3, at=1), options={"num_batches": 4})
    assert found == batches(folder, [0, 3], range(4))


@pytest.mark.parametrize(("step", "rest"), [(5, [5, 6]), (4, [4, 5, 6])])
def test_a_seek_under_accumulation(folder, step, rest):
    found = check_every_resume(folder, seek(step, at=1), gradient_accumulation_steps=2)
    assert found == batches(folder, [0, 1, *rest], ALL)


def test_a_seek_back_that_would_lose_the_epochs_end_is_refused(folder):
    with pytest.raises(ConfigError, match=r"leave out the Loader's last 2.*repeat=True"):
        check_every_resume(folder, seek(1, at=3), save_steps=4)


def test_a_jump_to_another_epoch(folder):
    def jump(loader, state, _):
        if state.global_step == 2:
            loader.set_epoch(2)
            loader.seek(4)

    found = check_every_resume(folder, ("on_step_end", jump), save_steps=3)
    jumped_to = batches(folder, [], [], [4, 5, 6])
    assert found == batches(folder, [0, 1]) + jumped_to + batches(folder, [], ALL)


def test_a_batch_size_that_grows(folder):
    def grow(loader, state, _):
        loader.set_batch_size(4 if state.global_step < 2 else 8)

    found = check_every_resume(folder, ("on_train_begin", "on_step_end", grow))
    assert sorted(id for ids in found for id in ids if id) == sorted(runs.IDS * 2)


def test_a_resume_keeps_the_steps_by_which_a_plan_goes(folder):
    def grow(loader, *_):
        loader.set_batch_size(4 if loader.step < 2 else 8 if loader.step < 4 else 12)

    action = "on_train_begin", "on_step_end", grow
    found = check_every_resume(folder, action, num_train_epochs=1)
    assert list(map(len, found)) == [4, 4, 8, 8, 12]


def test_balanced_updates_resume_also_under_another_accumulation(folder):
    options, idle = dict(balance=2, packing="best_fit"), ("on_step_end", lambda *_: None)
    whole = check_every_resume(folder, idle, options=options, gradient_accumulation_steps=2)
    options |= dict(batch_size=2, balance=4)
    checkpoint = folder / "trainer" / "checkpoint-1"
    rest = run(folder, idle, checkpoint, options, gradient_accumulation_steps=4)
    found = [id for update, ids, _ in rest if update == 1 for id in ids if id]
    assert sorted(found) == sorted(id for ids in whole[2:4] for id in ids if id) != []


@pytest.mark.parametrize("wrong", [dict(balance=2), dict(ignore_index=-1)])
def test_options_that_do_not_suit_trainer(folder, wrong):
    with pytest.raises(ConfigError, match=min(wrong)):
        run(
            folder,
            seek(0, at=0),
            options=dict(fields=("input_ids", "labels"), packing="single", **wrong),
        )


def test_training_starts_between_balanced_updates(folder):
    next(loader := runs.loader_in(folder, balance=2, repeat=True))
    trainer = runs.trainer_of(
        folder, runs.llama(), loader, max_steps=1, gradient_accumulation_steps=2
    )
    with pytest.raises(ConfigError, match=r"loader.seek\(0\)"):
        trainer.train()
    loader.seek(0)
    trainer.train()
    assert loader.step == 2


def test_a_seek_in_an_endless_loader(folder):
    found = check_every_resume(folder, seek(9, at=2), options={"repeat": True}, max_steps=4)
    assert found == batches(folder, [0, 1, 9, 10], repeat=True)


def test_a_short_epoch_as_the_first_release_saved_it(folder):
    whole = run(folder, seek(5, at=2), save_strategy="epoch")
    path = folder / "trainer" / "checkpoint-4" / "trainer_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"epoch": 4 / 7}))
    assert run(folder, seek(5, at=2), path.parent) == whole[4:]
