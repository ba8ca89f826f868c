"""The .ids file of a shard: a line for each document, with its id as JSON, or null."""

import json
from collections.abc import Iterable

from tokenfeed._formats.format import ShardFiles
from tokenfeed._storage.storage import Storage, parsing


def lines_of(ids: Iterable[str | None]) -> bytes:
    return "".join(json.dumps(id) + "\n" for id in ids).encode()


def ids_of(storage: Storage, files: ShardFiles) -> list[str | None]:
    """Each document's id or None, for a shard that has such a file."""
    assert files.ids
    with parsing(files.ids):
        ids: list[str | None] = json.loads(
            b"[%b]" % b",".join(storage.read(files.ids).splitlines())
        )
        if len(ids) != files.num_documents:
            raise ValueError(f"it has {len(ids):,} ids for {files.num_documents:,} documents")
        return ids
