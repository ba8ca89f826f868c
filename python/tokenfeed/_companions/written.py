"""Shards of a dataset that tokenfeed wrote."""

import os

from tokenfeed import _files
from tokenfeed._companions.shard_files import Bytes, ShardFiles
from tokenfeed._errors import ShardError
from tokenfeed._manifest import NAME, Manifest, ShardEntry


class Dataset:
    def __init__(self, folder: str) -> None:
        self.manifest = Manifest.read(folder)
        self._entries = {shard.name + ".bin": shard for shard in self.manifest.shards}

    def entry(self, path: str) -> ShardEntry:
        if (entry := self._entries.get(os.path.basename(path))) is None:
            raise ShardError(
                f"{path}: the {NAME} beside it does not list this shard. Keep each dataset in a "
                "folder of its own."
            )
        return entry

    def describe(self, files: ShardFiles) -> None:
        manifest, entry = self.manifest, self.entry(files.path)
        parts = {suffix: Bytes(files.path.removesuffix(".bin") + suffix) for suffix in entry.files}
        for suffix, part in parts.items():
            if (size := _files.size_of(part.path)) != (promised := entry.files[suffix]["bytes"]):
                raise ShardError(
                    f"{part.path}: {NAME} promises {promised} bytes, but the file has {size}. It "
                    "was cut short or changed; copy or make it again."
                )
        files.manifest = manifest
        files.format = files.layout = manifest.format
        if manifest.format == "megatron" and not manifest.has_documents:
            files.layout = "raw"
        files.dtype = manifest.dtype
        files.ends, files.pairs = parts.get(".ends"), parts.get(".pairs")
        files.mask, files.weights = parts.get(".loss"), parts.get(".weights")
