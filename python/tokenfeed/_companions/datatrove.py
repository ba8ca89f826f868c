"""datatrove's X.ds, with X.ds.index, X.ds.loss and X.ds.metadata, each of which is optional."""

import os
import re

from tokenfeed import _files
from tokenfeed._companions.shard_files import Bytes, ShardFiles
from tokenfeed._errors import ShardError


def describe(files: ShardFiles, dtype: str | None) -> None:
    index, loss, metadata = (f"{files.path}.{kind}" for kind in ("index", "loss", "metadata"))
    if os.path.lexists(index):
        files.ends = Bytes(index)
    if os.path.lexists(loss):
        files.mask = Bytes(loss)
    if os.path.lexists(metadata):
        width, count = _read_metadata(metadata)
        files.read_as_bare("datatrove", count, metadata, f"uint{8 * width}")
    elif files.ends:
        files.read_as_bare("datatrove", _last_end(index), index, dtype)
    elif files.mask:
        files.read_as_bare("datatrove", _files.size_of(loss), loss, dtype)


def _read_metadata(path: str) -> tuple[int, int]:
    # The tokenizer's name may hold bars too, and the oldest files have no width.
    found = re.match(rb"(?:.*\|([24])|[^|\n]*?)\r?\n(\d{1,19})\s", _files.head_of(path))
    if found is None:
        raise ShardError(
            f"{path}: this should be a tokenizer's name, a bar and the width 2 or 4, and on the "
            "next line the token count. Copy it again, or remove it."
        )
    return int(found[1] or 2), int(found[2])


def _last_end(path: str) -> int:
    with _files.reading(path) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 8, 0))
        return int.from_bytes(file.read(), "little")
