"""What must work once tokenfeed alone is installed. The quick start runs as a user's script."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from xopen import xopen

import tokenfeed
from support.helpers import TOKENFEED, documents, rows_of, run, take
from support.pages import DOCS, examples_in, run_examples
from support.shards import ROOT, SENTENCES


def output_of(*command):
    done = run(*command)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def _beside_a_book(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text("\n\n".join(SENTENCES))


def test_readme():
    end = run_examples(examples_in(ROOT / "README.md"))("prepare")
    assert documents(end.corpus) == [[*sentence.encode(), 255] for sentence in SENTENCES]
    assert {key: value.shape for key, value in end.batch.items()} == {
        "input_ids": (8, 256),
        "targets": (8, 256),
    }


def test_quick_start():
    script = ["import torch; torch.manual_seed(0)", *examples_in(DOCS / "quick-start.md")]
    Path("train.py").write_text("\n".join(script))
    printed = output_of(sys.executable, "train.py")
    losses = re.findall(r"^step \d+: loss (.*)", printed, re.MULTILINE)
    assert [float(losses[0]), float(losses[-1])] == pytest.approx([5.6, 2.5], abs=0.3)


def test_the_command_prepares_each_compression_with_workers():
    for suffix in ("gz", "bz2", "xz", "zst"):
        with xopen(f"a.jsonl.{suffix}", "w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in SENTENCES)
    output_of(TOKENFEED, "prepare", "a.*", "--out", "out", "--tokenizer", "bytes", "--workers", 2)
    assert documents(tokenfeed.Corpus("out")) == [[*text.encode(), 255] for text in SENTENCES] * 4
    assert "no damage" in output_of(TOKENFEED, "verify", "out")


def test_the_commands_have_help():
    assert "--tokenizer" in output_of(TOKENFEED, "prepare", "--help")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_saves_a_state_and_wraps_a_loader(counting):
    corpus = counting(41)
    first, second, third = (tokenfeed.Loader(corpus, seq_len=4, batch_size=1) for _ in range(3))
    take(first, 8)
    torch.save(first.state_dict(), "state.pt")
    second.load_state_dict(torch.load("state.pt", weights_only=True))
    dcp.save({"data": first}, checkpoint_id="checkpoint")
    dcp.load({"data": third}, checkpoint_id="checkpoint")
    rest = [[32, 33, 34, 35], [36, 37, 38, 39]]
    assert rows_of(second)[:2] == rows_of(third.as_dataloader())[:2] == rest
