"""Seeded stand-ins for real shards, so that benchmarks need no download."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

EOS_ID = 2


def documents(
    num_tokens: int, *, mean_length: float, vocab_size: int, sigma: float = 1.0, seed: int = 0
) -> npt.NDArray[np.unsignedinteger[Any]]:
    """Random ids in documents of log-normal length. Each starts with 0 and ends with `EOS_ID`."""
    random = np.random.default_rng(seed)
    dtype = np.min_scalar_type(vocab_size - 1)
    tokens: npt.NDArray[Any] = random.integers(4, vocab_size, num_tokens, dtype=dtype)
    count = int(2 * num_tokens / mean_length) + 1
    lengths = random.lognormal(np.log(mean_length) - sigma**2 / 2, sigma, count)
    ends = np.cumsum(np.maximum(lengths.round(), 3).astype(np.int64))
    ends = ends[ends < num_tokens - 1]
    tokens[0] = tokens[ends] = 0
    tokens[-1] = tokens[ends - 1] = EOS_ID
    return tokens


def write_llmc(path: Path, tokens: npt.NDArray[Any]) -> Path:
    """Saves uint8 or uint16 tokens as an llm.c shard."""
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    with path.open("xb") as file:
        header.tofile(file)
        write_in_parts(file, tokens)
    return path


def write_in_parts(file: BinaryIO, tokens: npt.NDArray[Any]) -> None:
    """Writes the tokens in small parts, as a download does.

    One huge write would put the file in huge pages, and make mmap look faster than it usually is.
    """
    for start in range(0, len(tokens), 2**16):
        file.write(tokens[start : start + 2**16].tobytes())
