import contextlib
import functools
import io
import re
import runpy
from unittest import mock

import pytest

from support.helpers import torchrun
from support.shards import ROOT


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"^step .* loss (.*)", printed, re.MULTILINE)]


@functools.cache
def printed_by(name, *arguments):
    with (
        mock.patch("sys.argv", [name, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return printed.getvalue()


def losses(name, *arguments):
    return losses_in(printed_by(name, *arguments))


# The files named *_loader.py are no scripts. tests/peers runs them under their frameworks.
SCRIPTS = [path.name for path in (ROOT / "examples").glob("*.py") if "_loader" not in path.name]


@pytest.mark.parametrize("name", sorted(SCRIPTS))
def test_each_example_learns(name):
    first, *_, last = losses(name)
    assert last < first / 3


def test_the_changing_run_tells_its_story():
    printed = printed_by("changing_run.py")
    assert "the spike at step 54 came from web/1249.txt\n" in printed
    assert "spikes without it: []\n" in printed
    found = dict(re.findall(r"^(\w+): (.*) epochs", printed, re.MULTILINE))
    # Web had 0.22 at step 100. Since then it has had 0.3 of its rest, as much as crawl has had.
    assert found == {"web": "0.46", "code": "2.35", "crawl": "0.31"}


def test_every_protein_is_embedded_under_its_own_id():
    printed = printed_by("protein_mlm.py")
    rates = list(map(float, re.findall(r"mask rate (\S+)", printed)))
    assert rates == sorted(set(rates), reverse=True)
    assert re.search(r"Embedded (\S+) of \1 proteins", printed)
    residues = re.findall(r"([A-Z])_\d", printed.partition("Most like")[2])  # As the ids say.
    assert residues == residues[:1] * 6


def test_nanogpt_is_the_same_when_it_is_resumed(tmp_path):
    start = losses("nanogpt.py", "--steps", 20, "--checkpoint", tmp_path / "run.pt")
    rest = losses("nanogpt.py", "--checkpoint", tmp_path / "run.pt")
    assert start + rest[1:] == losses("nanogpt.py")


def test_train_is_the_same_when_it_is_resumed_on_two_ranks(tmp_path):
    start = losses("train.py", "--steps", 30, "--checkpoint", tmp_path / "run.pt")
    done = torchrun(ROOT / "examples" / "train.py", "--checkpoint", tmp_path / "run.pt")
    assert done.returncode == 0, done.stderr
    assert start + losses_in(done.stdout) == pytest.approx(losses("train.py"), abs=0.005)
