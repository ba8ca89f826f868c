"""examples/torchtitan_loader.py in torchtitan's own training program."""

import torchtitan_on_cpu  # noqa: F401

# isort: split

import pprint
import shutil
import sys
from collections import Counter
from itertools import count, islice
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchtitan.train
from real_runs import launch, random_documents
from tokenizers import Tokenizer, models
from torch.multiprocessing import ProcessRaisedException
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.validator import Validator
from torchtitan.observability.metrics import BaseLogger
from torchtitan_loader import TokenLoader
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from support import shards
from support.helpers import take
from tokenfeed import Corpus, Loader

SEQ_LEN, STEPS, STOP = 32, 8, 3
LENGTHS = [5, 30, 45, 17, 3, 9, 26, 2, 12, 4] * 3  # An epoch is less than two steps.


def train(folder, data, *, ranks=1, rows=2, stop=None, validator=None, not_loaded=(), steps=STEPS):
    """Runs the program, with 8 rows to a step and a checkpoint at STOP. It is ended in step `stop`.

    Returns the losses that it has logged, by ("train", step) and ("validation", step).
    """
    folder.mkdir(exist_ok=True)
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))  # It wants one, and uses none.
    config = llama3_debugmodel(seq_len=SEQ_LEN)
    del config.model.layers[1:]
    config.hf_assets_path = config.dump_folder = str(folder)
    config.dataloader, config.validator = data, validator
    config.activation_remat = None  # It needs torch 2.15.
    config.training.steps = steps
    config.training.num_tokens_per_microbatch_per_dp_rank = rows * SEQ_LEN
    config.training.num_tokens_per_train_step = 8 * SEQ_LEN
    config.training.mixed_precision_param = "float32"
    config.checkpointer = CheckpointManager.Config(
        interval=STOP, last_save_model_only=False, exclude_from_loading=list(not_loaded)
    )
    config.debug.seed, config.debug.print_config = 0, True
    config.debug.save_config_file = "config.json"
    config.metrics.enable_tensorboard = False

    def main(report):
        def log(_, metrics, step):
            if step == stop:
                sys.exit()
            if "validation_metrics/loss" in metrics:
                report("validation", step, metrics["validation_metrics/loss"])
            else:
                report("train", step, metrics["loss_metrics/global_avg_loss"])

        BaseLogger.log = log
        sys.modules["run"] = SimpleNamespace(config=lambda: config)
        sys.argv[1:] = ["--module", "run", "--config", "config"]
        torchtitan.train.main()

    return {(kind, step): loss for kind, step, loss in launch(main, ranks)[0]}


def build(config, rank=0, ranks=1):
    """The loader, as the trainer makes it for microbatches of two rows."""
    sizes = dict(max_context_length=SEQ_LEN, num_tokens_per_microbatch=2 * SEQ_LEN)
    return config.build(dp_rank=rank, dp_world_size=ranks, tokenizer=None, **sizes)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A blend and a validator; their unbroken run; and the folder of one that was stopped."""
    folder = tmp_path_factory.mktemp("job")
    web, code, held_out = (random_documents(folder / f"{i}.bin", LENGTHS, i) for i in range(3))
    options = dict(eos_id=2, max_num_documents=32)
    data = TokenLoader.Config(paths={"web": (web, 0.7), "code": (code, 0.3)}, **options)

    def run(folder, *, ranks, **more):
        held_out_data = TokenLoader.Config(paths=held_out, **options)
        validator = Validator.Config(freq=2, steps=2 // ranks, dataloader=held_out_data)
        return train(folder, data, ranks=ranks, validator=validator, **more)

    unbroken = run(folder / "unbroken", ranks=2)
    start = run(folder / "stopped", ranks=2, stop=STOP + 2)
    assert {step for kind, step in unbroken if kind == "train"} == set(range(1, STEPS + 1))
    assert start == {key: loss for key, loss in unbroken.items() if key[1] < STOP + 2}
    rest = {key: loss for key, loss in unbroken.items() if key[1] > STOP}

    def resume(into, **more):
        return run(shutil.copytree(folder / "stopped", into / "run"), **more)

    return SimpleNamespace(rest=rest, resume=resume)


def test_a_resumed_run_has_the_losses_of_an_unbroken_one(job, tmp_path):
    assert job.resume(tmp_path, ranks=2) == job.rest


def test_so_has_one_that_is_resumed_on_fewer_ranks_with_more_accumulation(job, tmp_path):
    assert job.resume(tmp_path, ranks=1) == pytest.approx(job.rest, abs=1e-4)


def test_the_losses_differ_if_the_loaders_state_is_not_loaded(job, tmp_path):
    losses = job.resume(tmp_path, ranks=1, not_loaded=["dataloader"])
    assert max(abs(losses[key] - loss) for key, loss in job.rest.items()) > 0.02


def test_each_document_gets_the_loss_that_it_gets_alone(tmp_path):
    """Both runs validate after the same one step. One has each document in a row of its own."""
    data = TokenLoader.Config(paths=random_documents(tmp_path / "train.bin", LENGTHS), eos_id=2)

    def total_loss(documents):
        name = tmp_path / "_".join(str(len(ids)) for ids in documents)
        path = shards.llmc(name.with_suffix(".bin"), [id for ids in documents for id in ids])
        validator = Validator.Config(dataloader=TokenLoader.Config(paths=str(path), eos_id=2))
        loss = train(name, data, validator=validator, steps=1)["validation", 1]
        return loss * sum(len(ids) - 1 for ids in documents)

    documents = shards.counting_documents([18, 9])
    alone = sum(total_loss([ids]) for ids in documents)
    assert total_loss(documents) == pytest.approx(alone, rel=1e-4)


@pytest.fixture
def crowded(tmp_path):
    """A config whose short documents come late, in one microbatch of rank 1; and their number."""
    path = random_documents(tmp_path / "a.bin", [SEQ_LEN] * 62 + [2] * 16)
    for seed in count():
        config = TokenLoader.Config(paths=path, eos_id=2, seed=seed)
        documents = [
            int((each.input == 2).sum()) for each in islice(build(config, 1, 2), 2 * STEPS)
        ]
        if max(documents[-2:]) > 2:
            return config, max(documents)


def test_a_limit_that_the_last_step_would_exceed_is_refused_before_the_first(crowded, tmp_path):
    config, most = crowded
    config.max_num_documents = most - 1
    with pytest.raises(ProcessRaisedException, match=f"has {most} documents. Raise max_num_doc"):
        train(tmp_path / "run", config, ranks=2, stop=1)


def test_the_limit_that_the_error_names_is_enough(crowded, tmp_path):
    config, most = crowded
    config.max_num_documents = most
    assert ("train", STEPS) in train(tmp_path / "run", config, ranks=2)


def test_the_steps_that_count_are_those_from_the_checkpoint_to_the_end(crowded, tmp_path):
    config, most = crowded
    config.max_num_documents = most - 1
    train(tmp_path / "run", config, steps=STOP)
    with pytest.raises(ProcessRaisedException, match=f"has {most} documents"):
        train(tmp_path / "run", config, stop=STOP + 1)
    losses = train(tmp_path / "run", config, steps=STEPS - 1)
    assert [step for _, step in losses] == list(range(STOP + 1, STEPS))


def test_without_reading_ahead_the_error_comes_with_the_microbatch(crowded, tmp_path):
    config, most = crowded
    config.max_num_documents, config.read_ahead = most - 1, False
    assert ("train", 1) in train(tmp_path / "run", config, stop=2)
    with pytest.raises(ValueError, match=f"has {most} documents"):
        list(islice(build(config, 1, 2), 2 * STEPS))


def test_a_blend_has_its_weights_and_is_refused_where_it_must_end(tmp_path):
    blend = {
        name: (str(shards.llmc(tmp_path / f"{name}.bin", [id, 2] * 99)), weight)
        for name, id, weight in [("web", 10, 3), ("code", 20, 1)]
    }
    config = TokenLoader.Config(paths=blend, eos_id=2)
    rows = torch.cat([each.input.view(2, -1) for each in islice(build(config), 20)])
    assert Counter(rows[:, 0].tolist()) == {10: 30, 20: 10}
    with pytest.raises(ProcessRaisedException, match="give a validator its steps"):
        train(tmp_path / "run", config, validator=Validator.Config(dataloader=config))


def test_documents_may_start_with_bos_id(tmp_path):
    path = shards.llmc(tmp_path / "a.bin", [1, 11, 12, 1, 21])
    [only] = build(TokenLoader.Config(paths=str(path), bos_id=1, repeat=False))
    assert only.input[:5].tolist() == [1, 11, 12, 1, 21]
    assert only.positions[:5].tolist() == [0, 1, 2, 0, 1]
    assert only.labels[:6].tolist() == [11, 12, 1, 21, 1, -100]


def test_storage_options_reach_the_bucket_but_no_log_or_checkpoint(server, tmp_path, capfd):
    key, secret = "AKIAONLYINTHECONFIG", "only-in-the-config"
    options = server.options(access_key_id=key, secret_access_key=secret)
    url = server.url(random_documents(tmp_path / "a.bin", LENGTHS))
    data = TokenLoader.Config(paths=url, eos_id=2, storage_options=options)
    validator = Validator.Config(steps=1, dataloader=data)
    train(tmp_path / "run", data, validator=validator, steps=STOP + 1)
    assert server.requests
    assert all(key in str(request.headers) for request in server.requests)

    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert {"config.json", ".metadata"} <= {path.name for path in files}
    logs = ["".join(capfd.readouterr()), pprint.pformat(validator)]  # The last is --print-config.
    assert all("eos_id" in log for log in logs)
    for text in logs + [path.read_text("latin-1") for path in files]:
        assert key not in text
        assert secret not in text
        assert url not in text  # It might be signed.


def test_a_checkpoint_of_the_recipe_of_release_0_2_resumes(tmp_path):
    """That recipe saved the state of this loader."""
    path = random_documents(tmp_path / "a.bin", LENGTHS)
    sizes = dict(seq_len=SEQ_LEN, batch_size=2, rank=0, world_size=1)
    old = Loader(Corpus(path, eos_id=2), packing="dense", shuffle="blocks", repeat=True, **sizes)
    take(old, 3)
    dcp.save({"dataloader": old}, checkpoint_id=tmp_path / "step-3")
    new = build(TokenLoader.Config(paths=path, eos_id=2, dtype="uint16", max_num_documents=256))
    dcp.load({"dataloader": new}, checkpoint_id=tmp_path / "step-3")
    assert torch.equal(next(iter(new)).input, next(old)["input_ids"].flatten())


@pytest.mark.parametrize("layers", [0, 2])
def test_a_microbatch_is_what_its_own_collator_makes_of_the_same_rows(tmp_path, layers):
    path = random_documents(tmp_path / "a.bin", [5, 30, 128, 17, 64, 9, 100, 41, 77, 3, 50, 26])
    config = TokenLoader.Config(paths=path, eos_id=2, num_mtp_layers=layers, repeat=False)
    sizes = dict(tokenizer=None, max_context_length=128, num_tokens_per_microbatch=256)
    context = SimpleNamespace(num_mtp_layers=layers, **sizes)
    collate = TextCollator.Config().build(context=context)
    for ours in config.build(dp_world_size=1, dp_rank=0, **sizes):
        starts = [i for i, position in enumerate(ours.positions) if not position][1:]
        pieces = zip(
            *(x.tensor_split(starts) for x in (ours.input, ours.labels, ours.padding_mask)),
            strict=True,
        )
        theirs = collate(
            [
                SimpleNamespace(
                    input_ids=ids, labels=labels, positions=None, padding_mask=is_padding
                )
                for ids, labels, is_padding in pieces
            ]
        )
        for key in ("positions", "loss_token_counts", "routing_token_counts"):
            assert torch.equal(getattr(ours, key), getattr(theirs, key))
