"""Writes token files with nothing from tokenfeed, and finds the optional real samples."""

import struct
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
needs_samples = pytest.mark.skipif(not SHARED.is_dir(), reason="no ../shared folder of samples")

MEGATRON_CODES = dict(uint8=1, int8=2, int16=3, int32=4, int64=5, uint16=8, uint32=9, uint64=10)


def llmc(path, tokens, dtype="uint16", magic=None, version=None, count=None):
    wide = dtype == "uint32"
    header = np.zeros(256, "<i4")
    header[0] = (20240801 if wide else 20240520) if magic is None else magic
    header[1] = (7 if wide else 1) if version is None else version
    header[2] = len(tokens) if count is None else count
    path.write_bytes(header.tobytes() + np.asarray(tokens, dtype).tobytes())
    return path


def raw(path, tokens, dtype="uint16"):
    path.write_bytes(np.asarray(tokens, dtype).tobytes())
    return path


def megatron(prefix, sequences, dtype="uint16", documents=None, lengths=None, offsets=None):
    """`documents` holds the number of each document's first sequence, and then their count."""
    true_lengths = [len(sequence) for sequence in sequences]
    if offsets is None:
        offsets = np.cumsum([0, *true_lengths])[:-1] * np.dtype(dtype).itemsize
    if documents is None:
        documents = range(len(sequences) + 1)
    header = struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(sequences), len(documents))
    Path(f"{prefix}.idx").write_bytes(
        b"MMIDIDX\0\0"
        + header
        + np.asarray(true_lengths if lengths is None else lengths, "<i4").tobytes()
        + np.asarray(offsets, "<i8").tobytes()
        + np.asarray(documents, "<i8").tobytes()
    )
    raw(Path(f"{prefix}.bin"), [token for sequence in sequences for token in sequence], dtype)
    return prefix


def counting_documents(lengths, eos_id=2, first=10):
    """Documents whose tokens count up, so that each shows where it came from."""
    documents = []
    for length in lengths:
        documents.append([*range(first, first + length - 1), eos_id])
        first += length
    return documents
