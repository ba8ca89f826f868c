import re
import runpy
import sys

import pytest

from support.helpers import torchrun
from support.shards import ROOT


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"^step .* loss (.*)", printed, re.MULTILINE)]


@pytest.fixture
def losses(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return losses_in(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("name", [path.name for path in sorted((ROOT / "examples").glob("*.py"))])
def test_each_example_learns(losses, name):
    first, *_, last = losses(name)
    assert last < first / 3


def test_train_is_the_same_when_it_is_resumed_on_two_ranks(losses, tmp_path):
    start = losses("train.py", "--steps", 30, "--checkpoint", tmp_path / "run.pt")
    done = torchrun(ROOT / "examples" / "train.py", "--checkpoint", tmp_path / "run.pt")
    assert done.returncode == 0, done.stderr
    assert start + losses_in(done.stdout) == pytest.approx(losses("train.py"), abs=0.005)
