"""Folders that list their own shards."""

import os

from tokenfeed import _files
from tokenfeed._companions import litdata
from tokenfeed._errors import ShardError
from tokenfeed._manifest import OWN_FILE, Manifest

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
    if any(map(OWN_FILE.fullmatch, names)):
        return [os.path.join(folder, shard.name + ".bin") for shard in Manifest.read(folder).shards]
    if (kind := kind_of(folder)) == "litdata":
        return litdata.Chunks(folder).paths()
    if kind is not None:
        raise ShardError(
            f"{folder}: this {kind} dataset can't be read in place. Run `tokenfeed convert` on it."
        )
    return None


def hugging_face_tables(folder: str) -> list[str]:
    """Not the tables that `map` has cached beside them."""
    if not os.path.exists(state := os.path.join(folder, "state.json")):
        with _files.json_in(os.path.join(folder, "dataset_dict.json")) as content:
            splits = ", ".join(os.path.join(folder, name) for name in content["splits"])
        raise ShardError(f"{folder}: this holds several splits. Name one at a time: {splits}.")
    with _files.json_in(state) as content:
        return [os.path.join(folder, entry["filename"]) for entry in content["_data_files"]]
