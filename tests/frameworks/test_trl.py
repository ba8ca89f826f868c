"""SFTTrainer and DPOTrainer, against stock TRL on the same records."""

import json

import numpy as np
import pytest

from support.helpers import torchrun, written
from support.tiny_models import IS_OLD
from tokenfeed import ConfigError, Corpus, Loader

if IS_OLD:
    pytest.skip("TRL is tested with the newest transformers", allow_module_level=True)

import datasets
import trl

from support import trl_runs as runs
from tokenfeed.integrations.transformers import TrainerMixin
from tokenfeed.integrations.trl import DPOMixin


def close_to(expected):
    return pytest.approx(np.array(expected), rel=1e-4, abs=1e-5)


@pytest.fixture
def folder(tmp_path):
    runs.write_data(tmp_path)
    return tmp_path


@pytest.mark.parametrize("kind", runs.KINDS)
def test_one_process(folder, kind):
    whole, resumed = runs.ours(folder, kind)
    assert resumed == whole == close_to(runs.stock(folder, kind))
    assert len(whole) >= 5


def test_two_processes(folder):
    for kind in runs.KINDS:  # Some rank must get a batch of only filler, or none is tested.
        rows = runs.loader_in(folder, kind).audit()["data"]["rows"]
        assert rows % runs.ROWS == 1
    done = torchrun("-m", runs.__name__, folder)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    for kind in runs.KINDS:
        assert ranks[0][kind] == ranks[1][kind]
        whole, resumed = ranks[0][kind]
        assert resumed == whole == close_to(runs.stock(folder, kind))
    (stock := runs.stock_trainer(folder, "packed dpo", runs.ROWS)).train()
    assert ranks[0]["rewards"] == close_to(runs.logs_of(stock, "rewards/margins", "logps/rejected"))


@pytest.mark.parametrize("kind", runs.KINDS[1:])
@pytest.mark.parametrize(
    "arguments",
    [
        dict(loss_type=["ipo", "sft", "apo_zero"], learning_rate=1e-4),
        dict(ld_alpha=0.5, use_weighting=True, activation_checkpointing=True),
        dict(precompute_ref_log_probs=True),
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_the_other_losses_and_all_logs_are_those_of_trl(folder, kind, arguments):
    names = ("entropy", "num_tokens", "logits/chosen", "mean_token_accuracy", "grad_norm")
    names += ("rewards/chosen", "rewards/accuracies", "logps/rejected")
    ours = runs.trainer_of(folder, kind, runs.loader_in(folder, kind), **arguments)
    if "precompute_ref_log_probs" in arguments:
        ours.ref_model, arguments = runs.network(2), {}  # Wrong, so it must not be used.
    stock = runs.stock_trainer(folder, kind, runs.ROWS, **arguments)
    for trainer in (ours, stock):
        trainer.train()
    assert runs.logs_of(ours, *names) == close_to(runs.logs_of(stock, *names))


def test_logs_and_the_sft_term_do_not_depend_on_the_packing(folder):
    names = ("grad_norm", "rewards/margins", "logps/chosen", "entropy", "mean_token_accuracy")
    arguments = dict(loss_type=["sigmoid", "sft"], num_train_epochs=1)
    loader = runs.loader_in(folder, "packed dpo", batch_size=1)
    ours = runs.trainer_of(
        folder, "dpo", loader, gradient_accumulation_steps=len(loader), **arguments
    )
    whole = runs.loader_in(folder, "dpo", batch_size=len(runs.RECORDS))
    found = []
    for trainer in (ours, runs.trainer_of(folder, "dpo", whole, **arguments)):
        trainer.train()
        metrics = trainer.evaluate()
        found.append([*runs.logs_of(trainer, *names)[0], metrics["eval_loss"]])
        found[-1] += [trainer.state.log_history[-1][f"eval_{name}"] for name in names[1:]]
    assert found[0] == close_to(found[1])


def test_sft_applies_loss_weights(folder):
    ids, weights = [3, 4, 5, 6, runs.EOS], [0, 0.5, 0, 2, 1]
    corpus = written(folder / "weighted", (ids, weights))
    loader = Loader(corpus, seq_len=8, batch_size=1, packing="greedy", fields="transformers")
    logps = [runs.logp(runs.network(0), ids[:at], [ids[at]]) for at in range(1, 5)]
    trainer = runs.trainer_of(folder, "sft", loader, max_steps=1)
    found = trainer.evaluate()["eval_loss"], trainer.train().training_loss
    assert found == close_to([-np.dot(logps, weights[1:]) / 3] * 2)


def test_a_dataset_for_evaluation_has_the_mask_of_the_loader_for_training(folder):
    stock = runs.stock_trainer(folder, "sft")
    texts = [["".join(f"<{id}>" for id in ids) for ids in each] for each in runs.RECORDS.values()]

    def trainer_with(records):
        args, loader = stock.args, runs.loader_in(folder, "sft")
        data = datasets.Dataset.from_list(records)
        return runs.SFTTrainer(runs.network(0), args, None, loader, data, runs.tokenizer())

    ours = trainer_with([{"prompt": prompt, "completion": answer} for prompt, answer, _ in texts])
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"])
    with pytest.raises(ConfigError, match="make eval_dataset a Loader too"):
        trainer_with([{"messages": [{"role": "user", "content": "<3>"}]}])


@pytest.mark.parametrize("kind", runs.KINDS)
def test_filler_rows_change_no_loss(folder, kind):
    rows = runs.loader_in(folder, kind).audit()["data"]["rows"]
    full, half = (
        runs.trainer_of(folder, kind, runs.loader_in(folder, kind, batch_size=size))
        for size in (rows, 2 * rows)
    )
    assert half.train().training_loss == pytest.approx(full.train().training_loss)
    both = half.evaluate({"a": full.train_dataset, "b": runs.loader_in(folder, kind, batch_size=3)})
    assert [both["eval_a_loss"], both["eval_b_loss"]] == close_to(
        [full.evaluate()["eval_loss"]] * 2
    )


@pytest.mark.parametrize("packing", ["single", "greedy"])
def test_a_batch_of_only_excluded_pairs_has_no_loss(folder, packing):
    corpus = Corpus(folder / "dpo").without([0, 1])
    loader = Loader(corpus, seq_len=20, batch_size=1, packing=packing, fields="transformers")
    trainer = runs.trainer_of(folder, "dpo", loader, max_steps=3, loss_type=["sigmoid", "sft"])
    trainer.train()
    logs = np.array(runs.logs_of(trainer, "grad_norm", "rewards/margins"))
    assert (logs[0].tolist(), np.isfinite(logs).all(), logs[2].all()) == ([0, 0, 0], True, True)


def test_a_dataset_still_works_beside_a_loader(folder):
    stock = runs.stock_trainer(folder, "dpo")
    ours = runs.trainer_of(
        folder, "dpo", runs.loader_in(folder, "dpo"), per_device_eval_batch_size=25
    )
    found = ours.evaluate({"set": stock.eval_dataset, "loader": ours.eval_dataset})
    expected = stock.evaluate()["eval_loss"]
    assert [found["eval_set_loss"], found["eval_loader_loss"]] == close_to([expected] * 2)


def test_stored_log_probabilities_serve_a_new_loader_after_training(folder):
    loader = runs.loader_in(folder, "packed dpo")
    trainer = runs.trainer_of(folder, "dpo", loader, precompute_ref_log_probs=True, max_steps=1)
    trainer.ref_model = None
    trainer.train()
    found = trainer.evaluate(runs.loader_in(folder, "dpo"))["eval_loss"]
    assert found == pytest.approx(trainer.evaluate()["eval_loss"])


def test_what_is_refused(folder):
    class Plain(TrainerMixin, trl.DPOTrainer):
        pass

    pairs, text = (runs.loader_in(folder, kind) for kind in ("packed dpo", "sft"))
    bare = written(folder / "bare", ([3, 4], [3, 5], 1))
    bare = Loader(bare, seq_len=4, batch_size=1, packing="single", fields="transformers")
    unmasked = runs.loader_in(folder, "sft", packing="single", fields=("input_ids", "labels"))
    stored = dict(precompute_ref_log_probs=True)
    for kind, data, arguments, cause in [
        ("sft", pairs, {}, "holds preference pairs, for which SFTTrainer has no loss"),
        ("sft", runs.loader_in(folder, "sft", fields="labels"), {}, "fields='transformers'"),
        ("sft", unmasked, {}, "'labels', 'attention_mask'"),
        ("sft", text, dict(packing=True), "packing=True has no effect on a Loader"),
        ("sft", text, dict(assistant_only_loss=True), "assistant_only_loss=True has no effect"),
        ("dpo", text, {}, "DPOTrainer needs preference pairs"),
        ("dpo", pairs, dict(trainer=Plain), "not DPOTrainer. For DPOTrainer, use"),
        ("dpo", runs.loader_in(folder, "dpo", fields="input_ids"), {}, "fields='transformers'"),
        ("dpo", bare, stored, "this corpus has none"),
        ("dpo", pairs, stored | dict(ld_alpha=0.5), "only their sums are stored"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            runs.trainer_of(folder, kind, data, **arguments).train()
    with pytest.raises(ConfigError, match="DPOTrainer gives no logits"):
        (trainer := runs.trainer_of(folder, "dpo", pairs)).predict(pairs)
    trainer.compute_metrics = lambda _: {}
    with pytest.raises(ConfigError, match="Leave compute_metrics out"):
        trainer.train()
    with pytest.raises(ConfigError, match=r"Write class Wrong\(DPOMixin, DPOTrainer\)"):
        type("Wrong", (trl.DPOTrainer, DPOMixin), {})
