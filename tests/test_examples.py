import socket
import sys

import pytest

from helpers import run
from shards import ROOT


def losses(*launcher):
    done = run(sys.executable, *launcher, ROOT / "examples" / "train.py")
    assert done.returncode == 0, done.stderr
    return [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")]


def test_train_learns_the_same_alone_and_on_two_ranks():
    alone = losses()
    assert alone[-1] < alone[0] / 3

    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    assert losses(*torchrun.split()) == pytest.approx(alone, abs=0.005)
