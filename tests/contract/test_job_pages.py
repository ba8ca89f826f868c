"""Follows each page that is one worked path, given only the files that it asks for.

A folder with the name of a Hub repository stands in for it, with a tiny model or dataset.
A loopback server stands in for hf:// URLs.
"""

import json
import math
import random
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import pytest
import torch

from support.helpers import documents, torchrun
from support.object_server import TOKEN
from support.pages import DOCS, edited, examples_in, run_examples
from support.preparing import assistant, stock, user
from support.shards import SENTENCES
from support.tiny_models import tiny_model


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def write_records(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def save_llama(name):
    (tokenizer := stock("qwen2_5")).save_pretrained(name)
    ids = dict(bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id)
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    model = tiny_model("Llama", vocab_size=len(tokenizer), pad_token_id=None, **ids, **sizes)
    model.save_pretrained(name)


def are_equal(weights, others):
    return all(torch.equal(weights[name], others[name]) for name in weights)


def resumes_exactly(script, resume, last_step):
    """Runs a script that ends in `trainer.train()`, and again from its last checkpoint but one."""
    unbroken = run_examples([script])("train()").trainer
    assert unbroken.state.global_step == last_step
    shutil.rmtree(f"run/checkpoint-{last_step}")
    resumed = run_examples(edited([script], {"trainer.train()": resume}))("train(").trainer
    assert resumed.train_dataset.stats()["batches"] == 1
    return are_equal(unbroken.model.state_dict(), resumed.model.state_dict())


def test_pre_training(capsys, server, monkeypatch):
    texts = enumerate(SENTENCES * 20)
    web = [{"text": text, "score": i % 10, "language": ["en", "fr"][i % 2]} for i, text in texts]
    Path("sample/10BT").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(web), "sample/10BT/000_00000.parquet")
    monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    write_records("raw/code-0.jsonl", ({"text": f"x = {i}"} for i in range(2000)))
    save_llama("HuggingFaceTB/SmolLM2-135M")
    smaller = {"10_000, 500": "5, 1", "seq_len=2048": "seq_len=128", "100e6": "9e3"}
    commands, script, progress, *choices = edited(examples_in(DOCS / "pre-training.md"), smaller)
    unbroken = run_examples([commands, script, progress])("STEPS, SAVE_EVERY")
    assert [counts["rows"] for counts in unbroken.loader.progress().values()] == [32, 8]
    assert re.search(r"step 5: validation loss 5\.\d+\nweb: 0\.02 epochs", capsys.readouterr().out)

    chosen = run_examples(choices, **vars(unbroken))("top_tenth")
    assert chosen.held_out.column("score").min() > 3
    assert chosen.train.lengths().min() > 50
    assert chosen.top_tenth.column("score").tolist() == [9] * (len(web) // 10)
    assert chosen.sample.num_tokens == pytest.approx(9e3, rel=0.25)
    assert documents(chosen.repeated) == documents(chosen.sample) * 4
    assert sorted(re.findall(r"(\w+) 5\.\d+\n", capsys.readouterr().out)) == ["en", "fr"]

    Path("checkpoint.pt").unlink()
    run_examples(edited([script], {"5, 1": "2, 1"}))
    stopped = Path("checkpoint.pt").read_bytes()
    resumed = run_examples([script])("STEPS")
    assert resumed.loader.stats()["batches"] == 3
    assert are_equal(unbroken.model.state_dict(), resumed.model.state_dict())

    Path("checkpoint.pt").write_bytes(stopped)
    Path("train.py").write_text(*edited([script], {"batch_size=8": "batch_size=4"}))
    done = torchrun("train.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert re.findall(r"step (\d)", done.stdout) == ["3", "4", "5"], done.stderr
    resumed.loader.load_state_dict(torch.load("checkpoint.pt")["loader"])
    assert resumed.loader.progress() == unbroken.loader.progress()


def chat(i, answer="Yes."):
    return [user(f"Is {i} a number?"), assistant(answer)]


def test_fine_tuning():
    write_records("trl-lib/Capybara/train.jsonl", ({"messages": chat(i)} for i in range(24)))
    write_records("my_chats.jsonl", [{"messages": chat(99)}])
    pairs = ({"chosen": chat(i), "rejected": chat(i, "No.")} for i in range(3))
    write_records("trl-lib/ultrafeedback_binarized/train.jsonl", pairs)
    save_llama("HuggingFaceTB/SmolLM2-135M-Instruct")
    changes = {"seq_len=2048": "seq_len=512", "save_steps=500": "save_steps=1"}
    changes["num_train_epochs=1"] = "num_train_epochs=1, use_cpu=True"
    script, resume, *rest = edited(examples_in(DOCS / "fine-tuning.md"), changes)
    assert resumes_exactly(script, resume, last_step=3)

    after = run_examples([script, *rest])
    evaluated = after("held_out")
    assert evaluated.validation.stats()["tokens"] == evaluated.held_out.num_tokens
    mixed = after("Blend")
    tokens = sum(counts["tokens"] for counts in mixed.mixed.audit().values())
    assert tokens == mixed.train.num_tokens + 3 * mixed.extra.num_tokens
    end = after("DPOTrainer")
    assert end.loader.stats()["tokens"] == end.pairs.num_tokens
    assert end.trainer.state.log_history[-1]["train_loss"] == pytest.approx(math.log(2), abs=0.01)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_proteins():
    draw = random.Random(0)
    residues = ("".join(draw.choices("ACDEFGHIKLMNPQRSTVWY", k=10 + 3 * i)) for i in range(24))
    Path("proteins.fasta").write_text("".join(f">P{i} a\n{r}\n" for i, r in enumerate(residues)))
    Path("clusters.tsv").write_text("".join(f"C{i % 12}\tP{i}\n" for i in range(24)))
    ids = dict(vocab_size=33, pad_token_id=1, mask_token_id=32)
    esm = tiny_model("ESM with token dropout", **ids)
    esm.config.save_pretrained("facebook/esm2_t6_8M_UR50D")
    smaller = {"seq_len=1024": "seq_len=64", "save_steps=500": "save_steps=1"}
    examples = edited(examples_in(DOCS / "proteins.md"), smaller)
    commands, script, resume, drawn, packed, embed = examples
    run_examples([commands])
    assert resumes_exactly(script, resume, last_step=6)

    setup, line, training = script.partition("arguments = ")
    end = run_examples([setup, drawn, embed])("embeddings")
    held_out = {end.cluster_of[id] for id in end.held_out.column("id")}
    ids = end.train.column("id")[np.concatenate(end.epochs)].reshape(3, 11)
    assert all(len({end.cluster_of[id] for id in epoch} | held_out) == 12 for epoch in ids)
    assert (end.loader.audit()["data"]["rows"], len(set(ids.ravel())) > 11) == (33, True)
    assert set(end.embeddings) == {f"P{i}" for i in range(24)}
    alone = end.model.esm(torch.tensor(end.proteins.document(5))[None].long())
    torch.testing.assert_close(end.embeddings["P5"], alone.last_hidden_state[0].mean(0))

    balanced = {"shuffle=True": "shuffle=True, balance=2", "batch_size=16": "batch_size=2"}
    balanced['"epoch")'] = '"epoch", gradient_accumulation_steps=2)'
    for examples in edited([script], balanced), [setup, packed, line + training]:
        trainer = run_examples(examples)("train()").trainer
        assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(33), abs=0.1)
        assert len(trainer.predict(trainer.eval_dataset).predictions) == 2
    assert trainer.train_dataset.audit()["data"]["rows"] < 22
