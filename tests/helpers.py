import contextlib
import os
import subprocess
import sys
import textwrap
from unittest import mock

import torch

from tokenfeed import Loader, _stream


def plain(batch):
    return {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in batch.items()}


def documents(corpus):
    return [corpus.document(i).tolist() for i in range(corpus.num_documents)]


def rows_of(batches, field="input_ids"):
    return [row for batch in batches for row in batch[field].tolist()]


def rows(data, field="input_ids", **options):
    return rows_of(Loader(data, **{"batch_size": 1, "fields": field, **options}), field)


def firsts(batches):
    """Each row's first token."""
    return [row[0] for row in rows_of(batches)]


def take(loader, count):
    return [next(loader) for _ in range(count)]


@contextlib.contextmanager
def geometry(chunk_tokens, window_tokens):
    """Shrinks the chunks and windows of the loaders made inside."""
    with mock.patch.object(_stream, "_GEOMETRY", (chunk_tokens, window_tokens, 1)):
        yield


def run(*command, env=None, cwd=None):
    return subprocess.run(
        [str(part) for part in command],
        capture_output=True,
        text=True,
        timeout=120,
        cwd=cwd,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **(env or {})},
    )


def run_python(code, *arguments, **options):
    """Runs code in a new process, which must end well and quietly. Returns what it printed."""
    done = run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
