import functools
import gc
import itertools
import os
import signal
import weakref

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import shards
from support.object_server import ObjectServer, use_no_cloud
from support.warm import WarmPython
from tokenfeed import Corpus
from tokenfeed._torch import delivery

settings.register_profile(
    "quick",
    max_examples=200,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=10_000)
settings.load_profile("quick")

# A shell's background jobs ignore Ctrl-C, and so would the children that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

use_no_cloud(os.environ)

for variable in ("GITHUB_ACTIONS", "FORCE_COLOR", "PY_COLORS"):  # With these, typer prints colours.
    os.environ.pop(variable, None)


def pytest_make_parametrize_id(val, argname):
    """Archives hold the time of day, and workers must agree on the tests' names."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(items):
    """The tests that fork most run first. A fork costs more once the models have filled memory."""
    items.sort(key=lambda item: item.path.parent.name not in ("formats", "remote", "tools"))


def pytest_collection_finish():
    """Spares the collector, here and in each forked child, the millions of imported objects."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_inherited_ranks(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def python():
    yield (started := WarmPython())
    started.close()


@pytest.fixture
def no_bytecode(monkeypatch):
    """For children with a limit on the size of files, under which Python may leave a cut .pyc."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


@pytest.fixture(params=["mmap", "pread"])
def io(request):
    return request.param


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path`, also as a Hub, which the fetcher can't ask while it is offline."""
    monkeypatch.delenv("HF_HUB_OFFLINE")
    yield (started := ObjectServer(tmp_path))
    started.close()


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    """Makes a small tokenizer once, and gives it with the folder that it is saved in."""

    @functools.cache
    def load(name):
        from support.vocabularies import MAKERS  # Importing transformers takes seconds.

        tokenizer = MAKERS[name]()
        tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
        return tokenizer, folder

    return load


@pytest.fixture
def lent(monkeypatch):
    """Stands in for torch's pinned allocator, and lists the address and fate of each buffer."""
    buffers = []

    def allocate(size):
        buffer = torch.full((size,), 0xAB, dtype=torch.uint8)
        buffers.append((buffer.data_ptr(), weakref.ref(buffer.untyped_storage())))
        return buffer

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(delivery, "_pinned_buffer", allocate)
    return buffers


@pytest.fixture
def corpus_of(tmp_path):
    """A corpus of the given documents; its EOS is 2 unless other options are given."""
    numbers = itertools.count()

    def make(*documents, **options):
        tokens = [token for document in documents for token in document]
        path = shards.llmc(tmp_path / f"corpus_{next(numbers)}.bin", tokens)
        return Corpus(path, **(options or {"eos_id": 2}))

    return make


@pytest.fixture
def counting(corpus_of):
    """A corpus without documents, of `count` ids from `first` up."""
    return lambda count, first=0: corpus_of(range(first, first + count), eos_id=None)
