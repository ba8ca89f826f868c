"""Runs a trainer's own `main` on some ranks. They are forks, so its import is paid for once."""

import json
import os
import socket
import tempfile
from pathlib import Path

import numpy as np
import torch

from support import shards


def random_documents(path, lengths, seed=0):
    """Writes documents that end in 2. Each has few ids, so that batches differ in their losses."""
    random = np.random.default_rng(seed)
    documents = [[*random.choice(random.integers(3, 64, 3), n - 1), 2] for n in lengths]
    return str(shards.llmc(path, np.concatenate(documents)))


def launch(main, ranks):
    """Calls `main(report)` on each rank, and returns for each the list of what it has reported.

    A rank's error is raised here, as a ProcessRaisedException.
    """
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]

    def run(rank):
        torch.set_num_threads(1)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        with reports[rank].open("w") as file, torch.compiler.set_stance("force_eager"):
            main(lambda *values: print(json.dumps(values), file=file, flush=True))

    with tempfile.TemporaryDirectory() as folder:
        reports = [Path(folder, str(rank)) for rank in range(ranks)]
        torch.multiprocessing.start_processes(run, nprocs=ranks, start_method="fork")
        return [list(map(json.loads, each.read_text().splitlines())) for each in reports]
