import json

import pytest

from support import trainer_runs as runs
from support.helpers import torchrun

FRAMEWORKS = ["lightning", "lightning_as_dataloader", "fabric"]


@pytest.mark.parametrize("stop", [runs.STOP, 13], ids=["midway", "after an epoch's last batch"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_one_process(tmp_path, framework, stop):
    runs.write_data(tmp_path)
    runs.check([runs.logs_of(framework, tmp_path, stop)])


def test_two_processes(tmp_path):
    runs.write_data(tmp_path)
    done = torchrun("-m", runs.__name__, tmp_path, *FRAMEWORKS)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for framework in FRAMEWORKS:
        runs.check([found[framework] for found in ranks])


def test_an_endless_loader_with_a_length_resumes(tmp_path):
    runs.write_data(tmp_path)
    whole, broken, endless = [], [], dict(repeat=True, num_batches=20)
    runs.in_lightning(tmp_path, whole, **endless)
    runs.in_lightning(tmp_path, broken, stop=15, **endless)
    runs.in_lightning(tmp_path, broken, resume=True, **endless)
    assert (len(whole), broken) == (20, whole)
