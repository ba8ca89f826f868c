"""Writes token files with nothing from tokenfeed, and finds the optional real samples."""

import csv
import gzip
import itertools
import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
SHARED = ROOT.parent / "shared"
needs_samples = pytest.mark.skipif(not SHARED.is_dir(), reason="no ../shared folder of samples")

# Real English, from the licence.
SENTENCES = re.findall(r"[A-Z][^.]+\.", " ".join((ROOT / "LICENSE").read_text().split()))

# For the fixture `tokenizers`.
GPT2, SMOL = "like GPT-2", "like SmolLM2"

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


def fairseq(prefix, sequences, dtype="uint16"):
    megatron(prefix, sequences, dtype, documents=[])
    index = Path(f"{prefix}.idx").read_bytes()
    Path(f"{prefix}.idx").write_bytes(index[:26] + index[34:])
    return prefix


def litpkds(path, tokens, dtype="uint16"):
    header = b"LITPKDS" + struct.pack("<QBQ", 1, MEGATRON_CODES[dtype], len(tokens))
    path.write_bytes(header + np.asarray(tokens, dtype).tobytes())
    return path


def _ends(documents):
    return list(itertools.accumulate(map(len, documents)))


def datatrove(path, documents, dtype="uint16", mask=None, name="gpt2|{}"):
    raw(path, np.concatenate(documents), dtype)
    raw(Path(f"{path}.index"), _ends(documents), "uint64")
    if mask is not None:
        raw(Path(f"{path}.loss"), mask, "uint8")
    if name is not None:
        count = _ends(documents)[-1]
        Path(f"{path}.metadata").write_text(
            f"{name.format(np.dtype(dtype).itemsize)}\n{count}\n{count}.0 T"
        )
    return path


def dolma(path, documents, dtype="uint16"):
    raw(path, np.concatenate(documents), dtype)
    with gzip.open(path.with_suffix(".csv.gz"), "wt", newline="") as table:
        edges = itertools.pairwise([0, *_ends(documents)])
        csv.writer(table).writerows((*edge, 'an,"id"\n', "é.jsonl", 1) for edge in edges)
    return path


def offset_table(items, between=b""):
    start = 4 * (len(items) + 2) + len(between)
    offsets = [start + end for end in (0, *_ends(items))]
    return np.array([len(items), *offsets], "<u4").tobytes() + between + b"".join(items)


def litdata(folder, chunks, loader="TokensLoader"):
    """`chunks` maps each file's name to its documents, which are stored as int32."""
    entries = []
    for name, documents in chunks.items():
        items = [np.asarray(document, "<i4").tobytes() for document in documents]
        if loader != "TokensLoader":
            items = [struct.pack("<I", len(item)) + item for item in items]
        size = (folder / name).write_bytes(offset_table(items))
        entries.append({"filename": name, "chunk_size": len(items), "chunk_bytes": size})
    config = {"compression": None, "data_format": ["no_header_tensor:16"], "item_loader": loader}
    (folder / "index.json").write_text(json.dumps({"chunks": entries, "config": config}))
    return folder
