"""The .ids file of a shard: a line for each document, with its id as JSON, or null."""

import itertools
import json
from collections.abc import Iterable

from tokenfeed._formats.format import ShardFiles
from tokenfeed._storage.storage import Storage, parsing


def lines_of(ids: Iterable[str | None]) -> bytes:
    return "".join(json.dumps(id) + "\n" for id in ids).encode()


def ids_of(storage: Storage, files: ShardFiles) -> list[str | None] | None:
    """The ids of the shard's documents, or None if it keeps none."""
    if files.ids is None:
        return None
    with parsing(files.ids):
        ids: list[str | None] = json.loads(
            b"[%b]" % b",".join(storage.read(files.ids).splitlines())
        )
        if len(ids) != files.num_documents:
            raise ValueError(f"it has {len(ids):,} ids for {files.num_documents:,} documents")
        return ids


def all_ids(storage: Storage, shards: Iterable[ShardFiles]) -> Iterable[str | None]:
    """Of shards that tokenfeed wrote, each document's id or None."""
    return itertools.chain.from_iterable(
        ids_of(storage, files) or itertools.repeat(None, files.num_documents) for files in shards
    )
