"""Seeded tokens, uploaded once in each contender's own format."""

import asyncio
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from remote import servers
from tokenfeed._tools import synthetic

Tokens: TypeAlias = npt.NDArray[np.unsignedinteger[Any]]

SEQ_LEN, ROWS = 2048, 8
EOS = synthetic.EOS_ID
# The peers store whole rows, each with one more token for its last target. This many fill their
# last batch, so that every contender can deliver every token.
NUM_TOKENS = 122_000 * (SEQ_LEN + 1)
MEAN_LENGTH = 700  # Of a document.
MANY_SHARDS, SMALL_SHARD_TOKENS = 10_000, 2048

_LLMC_SHARD_TOKENS = 100_000_000  # As llm.c's own scripts write them.


def url(prefix: str) -> str:
    return f"s3://{servers.BUCKET}/{prefix}"


def text() -> Tokens:
    return synthetic.documents(NUM_TOKENS, mean_length=MEAN_LENGTH, vocab_size=50257)


def write_llmc(folder: Path, tokens: Tokens) -> None:
    for i, start in enumerate(range(0, len(tokens), _LLMC_SHARD_TOKENS)):
        synthetic.write_llmc(folder / f"{i:05}.bin", tokens[start : start + _LLMC_SHARD_TOKENS])


def write_many_shards(folder: Path, tokens: Tokens) -> None:
    for i, part in enumerate(np.split(tokens[: MANY_SHARDS * SMALL_SHARD_TOKENS], MANY_SHARDS)):
        synthetic.write_llmc(folder / f"{i:05}.bin", part)


def move_to_bucket(folder: Path, port: int) -> None:
    """The folder's name becomes the prefix of its files."""
    files = {f"{folder.name}/{path.name}": path for path in folder.iterdir()}
    asyncio.run(_upload(servers.s3_store(port), files))
    shutil.rmtree(folder)


async def _upload(store: Any, files: Mapping[str, Path]) -> None:
    left = iter(files.items())

    async def work() -> None:
        for key, path in left:
            await store.put_async(key, path, use_multipart=False)

    await asyncio.gather(*(work() for _ in range(8)))
