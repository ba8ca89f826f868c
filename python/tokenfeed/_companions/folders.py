"""Folders that list their own shards."""

import os

from tokenfeed import _files
from tokenfeed._companions import litdata
from tokenfeed._errors import ShardError
from tokenfeed._manifest import Manifest

_KINDS = {
    ("index.json", "chunks", "config"): "litdata",
    ("index.json", "shards", "version"): "MDS",
    ("state.json", "_data_files", "_fingerprint"): "Hugging Face",
    ("dataset_dict.json", "splits"): "Hugging Face",
}


def kind_of(folder: str) -> str | None:
    """Which other tool's dataset this is."""
    for (name, *keys), kind in _KINDS.items():
        if os.path.isfile(path := os.path.join(folder, name)):
            with _files.json_in(path) as content:
                if isinstance(content, dict) and content.keys() >= set(keys):
                    return kind
    return None


def listed_shards(folder: str, names: list[str]) -> list[str] | None:
    """In order, if the folder, which holds `names`, says what they are."""
    if any(name.startswith(("tokenfeed-0", "tokenfeed.")) for name in names):
        return [os.path.join(folder, shard.name + ".bin") for shard in Manifest.read(folder).shards]
    if (kind := kind_of(folder)) == "litdata":
        return litdata.Chunks(folder).paths()
    if kind is not None:
        raise ShardError(
            f"{folder}: this {kind} dataset can't be read in place. Run `tokenfeed convert` on it."
        )
    return None
