import contextlib
import functools
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import textwrap
import threading
import traceback
import warnings
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from support.shards import ROOT
from tokenfeed import Corpus, Loader, Writer
from tokenfeed._cli import app
from tokenfeed._position import stream
from tokenfeed._position.seal import unseal

TOKENFEED = Path(sys.executable).with_name("tokenfeed")


def sparse(path, tokens, **options):
    """A corpus of that many zeros, which takes no room on the disk."""
    path.touch()
    os.truncate(path, 2 * tokens)
    return Corpus(path, format="raw", dtype="uint16", **options)


def plain(batch):
    return {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in batch.items()}


def documents(corpus):
    return [corpus.document(i).tolist() for i in range(corpus.num_documents)]


def weights(corpus):
    """Each token's stored weight, by document, as the loader gives it. The first is never used."""
    longest = max(map(len, documents(corpus)))
    found = rows(corpus, "loss_weights", seq_len=longest, packing="single", rank=0, world_size=1)
    return [row[: len(ids) - 1] for row, ids in zip(found, documents(corpus), strict=True)]


def written(folder, *documents, **options):
    """A corpus of documents, each a list of ids or a tuple of the arguments of add or add_pair."""
    with Writer(folder, **{"dtype": "uint16", **options}) as writer:
        for document in documents:
            arguments = document if isinstance(document, tuple) else (document,)
            (writer.add_pair if len(arguments) > 2 else writer.add)(*arguments)
    return Corpus(folder)


def contents_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def cli(*arguments, status=0):
    """Runs the command in this process, and returns what it printed. Errors are raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def rows_of(batches, field="input_ids"):
    return [row for batch in batches for row in batch[field].tolist()]


def rows(data, field="input_ids", **options):
    return rows_of(Loader(data, **{"batch_size": 1, "fields": field, **options}), field)


def firsts(batches):
    """Each row's first token."""
    return [row[0] for row in rows_of(batches)]


def loaded(loader, state):
    """The loader, after it has loaded a state. It must save the same again, as today's version."""
    loader.load_state_dict(state)
    old, new = unseal(state), unseal(loader.state_dict())
    for before, after in zip(old["sources"], new["sources"], strict=True):
        before.setdefault("origin_rows", after.setdefault("origin_rows", 0))  # The cursor may tell.
    assert new == old | {"version": 3}
    return loader


def for_a_child(thing):
    """A copy, as multiprocessing hands it to another process."""
    return pickle.loads(ForkingPickler.dumps(thing))


def take(loader, count):
    return [next(loader) for _ in range(count)]


@contextlib.contextmanager
def geometry(chunk_tokens=1, window_tokens=1, blocks=(1, 1, 1)):
    """Shrinks the chunks, windows and blocks of the loaders made inside."""
    with mock.patch.object(stream, "_GEOMETRY", (chunk_tokens, window_tokens, 1, *blocks)):
        yield


counts_reads = pytest.mark.skipif(
    not os.path.exists("/proc/self/io"), reason="reads aren't counted"
)


def reads_of(call):
    """How many reads this process makes during the call, and their bytes."""

    def so_far():
        counts = Path("/proc/self/io").read_text().split()
        return int(counts[counts.index("syscr:") + 1]), int(counts[1])

    before = so_far()
    call()
    return [after - earlier for after, earlier in zip(so_far(), before, strict=True)]


def run(*command, env=None, cwd=None):
    return subprocess.run(
        [str(part) for part in command],
        capture_output=True,
        text=True,
        timeout=240,
        cwd=cwd,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **(env or {})},
    )


def in_child(test):
    """Runs a test in a forked process, so that a signal or a hang fails only that test."""

    def fail(error):
        traceback.print_exception(error.exc_value)
        sys.stderr.flush()
        os._exit(1)

    def strictly(*arguments, **options):
        # pytest's own hooks only note these errors, in a list that would end with the child.
        threading.excepthook = sys.unraisablehook = fail
        test(*arguments, **options)

    @functools.wraps(test)
    def forked(*arguments, **options):
        child = multiprocessing.get_context("fork").Process(
            target=strictly, args=arguments, kwargs=options
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            child.start()
        child.join(120)
        status = child.exitcode
        child.kill()
        child.join()
        assert status == 0, "it hung" if status is None else f"it ended with status {status}"

    return forked


def torchrun(*command, env=None):
    """On two ranks, over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    launcher = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    return run(*launcher, *command, env={"PYTHONPATH": str(ROOT / "tests"), **(env or {})})


def run_python(code, *arguments, **options):
    """Runs code in a new process, which must end well and quietly. Returns what it printed."""
    done = run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
