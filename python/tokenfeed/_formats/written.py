"""The datasets that tokenfeed writes. Their manifest lists each shard's files."""

import os

from tokenfeed._base import ShardError
from tokenfeed._formats.format import Bytes, Format, ShardFiles
from tokenfeed._formats.manifest import NAME, OWN_FILE, SHARD_NAME, Manifest
from tokenfeed._storage.storage import Storage


class Written(Format):
    name = "tokenfeed"
    companions = r".*\.(idx|ends|loss|weights|pairs)|tokenfeed-.*\.(ids|joins|parquet)"

    def may_be_in(self, folder: str) -> bool:
        return self.storage.may_hold(folder, self.suffix, prefix="tokenfeed-")

    def claims(self, path: str) -> bool:
        """Whether the shard is named like ours, and the user has stated no other format for it.

        A shard named like ours that has no manifest raises, whatever format is stated.
        """
        folder, _, name = path.rpartition("/")
        is_ours = SHARD_NAME.fullmatch(name[:-4]) is not None and name.endswith(".bin")
        return is_ours and self.stated in (None, self.once(Manifest.read, folder).format)

    def describe(self, files: ShardFiles) -> None:
        stem = files.path.removesuffix(".bin")
        folder, _, name = stem.rpartition("/")
        files.manifest = manifest = self.once(Manifest.read, folder)
        if (entry := manifest.by_name.get(name)) is None:
            raise ShardError(
                f"{files.path}: the {NAME} beside it does not list this shard. Keep each dataset "
                "in a folder of its own."
            )
        parts = {suffix: Bytes(stem + suffix) for suffix in entry.files}
        for suffix, part in parts.items():
            promised = entry.files[suffix]["bytes"]
            if (size := self.storage.size_of(part.path, promised)) != promised:
                raise ShardError(
                    f"{part.path}: {NAME} promises {promised} bytes, but the file has {size}. It "
                    "was cut short or changed; copy or make it again."
                )
        files.format = files.parser = manifest.format
        if manifest.format == "megatron" and not manifest.has_documents:
            # The .idx exists only so that Megatron can read the shard. It marks no real documents.
            files.parser = "raw"
        files.dtype = manifest.dtype
        files.index = Bytes(stem + ".idx") if files.parser == "megatron" else None
        files.ends, files.pairs = parts.get(".ends"), parts.get(".pairs")
        files.mask, files.weights = parts.get(".loss"), parts.get(".weights")
        files.ids = stem + ".ids" if ".ids" in parts else None
        files.joins = stem + ".joins" if ".joins" in parts else None
        files.columns = stem + ".parquet" if ".parquet" in parts else None
        files.num_documents = entry.num_documents

    @classmethod
    def shards_in(cls, storage: Storage, folder: str, names: list[str]) -> list[str] | None:
        if not any(map(OWN_FILE.fullmatch, names)):
            return None
        listed = Manifest.read(storage, folder).shards
        return [os.path.join(folder, shard.name + ".bin") for shard in listed]
