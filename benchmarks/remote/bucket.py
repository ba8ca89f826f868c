"""A bucket in SeaweedFS behind the proxy, and trials that read it with an empty cache."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from benchmarks.harness.data import SEQ_LEN, Data
from benchmarks.harness.process import isolated
from benchmarks.harness.sizes import scaled
from benchmarks.remote.proxy import Proxy, proxy_to
from support import servers

# The peers store whole rows, each with one more token for its last target. This many fill their
# last batch, so that every contender can deliver every token.
NUM_TOKENS = scaled(122_000) * (SEQ_LEN + 1)
_LLMC_SHARD_TOKENS = 100_000_000  # As llm.c's own scripts write them.


class Contender(Protocol):
    def load_modules(self) -> None:
        """Imports all that it needs, before the clock starts."""

    def open(self, port: int, cache: Path) -> Any:
        """A loader of one shuffled epoch, which has `state_dict` and `load_state_dict`."""

    def batches(self, loader: Any) -> Iterator[int]:
        """Makes each batch's int64 inputs and targets, and gives the number of its tokens."""


_Contender = TypeVar("_Contender", bound=Contender)
_Answer = TypeVar("_Answer")


def url(prefix: str) -> str:
    return f"s3://{servers.BUCKET}/{prefix}"


def write_llmc(data: Data) -> Path:
    starts = range(0, data.size, _LLMC_SHARD_TOKENS)
    return data.llmc("llmc", (data.mapped()[i : i + _LLMC_SHARD_TOKENS] for i in starts))[0].parent


def _keep_to_loopback() -> None:
    """Hides the user's own cloud settings from every client."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=servers.KEY_ID,
        AWS_SECRET_ACCESS_KEY=servers.SECRET,
        AWS_DEFAULT_REGION=servers.REGION,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        NO_PROXY="127.0.0.1",
    )


def _move_to_bucket(folder: Path, port: int) -> None:
    """The folder's name becomes the prefix of its files."""
    put = partial(servers.s3_store(port).put, use_multipart=False)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: put(f"{folder.name}/{path.name}", path), folder.iterdir()))
    shutil.rmtree(folder)


def _after_imports(trial: Callable[..., _Answer], contender: Contender, *rest: Any) -> _Answer:
    contender.load_modules()
    return trial(contender, *rest)


@dataclass
class Bucket:
    proxy: Proxy
    cache: Path  # litdata resumes only with a cache of the same name.

    def run(
        self, trial: Callable[[_Contender, int, Path], _Answer], contender: _Contender
    ) -> _Answer:
        """Calls `trial(contender, port, cache)` in a new interpreter, with an empty cache."""
        self.cache.mkdir()
        try:
            call = partial(_after_imports, trial, contender, self.proxy.port, self.cache)
            return isolated(call, fresh=True)
        finally:
            shutil.rmtree(self.cache)


@contextlib.contextmanager
def bucket_of(folder: Path, *writers: Callable[[Data], Path]) -> Iterator[Bucket]:
    """It holds the same text in the format of each writer, which gives the folder that it wrote."""
    _keep_to_loopback()
    os.environ["OMP_NUM_THREADS"] = "1"  # More only slow the peers' small copies down.
    data = Data(folder, NUM_TOKENS)
    with servers.seaweedfs(folder) as port, proxy_to(port, folder) as proxy:
        for write in writers:
            _move_to_bucket(write(data), port)
        os.sync()  # Now, so that it slows no contender.
        yield Bucket(proxy, folder / "cache")
