"""litdata's index.json, which lists a folder's chunks and gives their type."""

import os

from tokenfeed import _files
from tokenfeed._companions.shard_files import ShardFiles
from tokenfeed._errors import ShardError

INDEX = "index.json"
_NUMPY = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_TENSOR = {11: 4, 12: 0, 13: 1, 14: 1, 15: 2, 16: 2, 17: 3, 18: 3, 20: 5}
# By entry of data_format.
DTYPES = {f"no_header_numpy:{code}": name for code, name in enumerate(_NUMPY)} | {
    f"no_header_tensor:{code}": _NUMPY[place] for code, place in _TENSOR.items()
}


class Chunks:
    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, INDEX)
        with _files.json_in(self.path) as index:
            config = index["config"]
            self.sizes = {str(c["filename"]): int(c["chunk_bytes"]) for c in index["chunks"]}
            self.fields = [str(entry) for entry in config["data_format"]]
            self.spec = config.get("data_spec")
            self.compression = config.get("compression")
            self.is_encrypted = bool(config.get("encryption"))
            self.is_framed = bool(config.get("compression_level") or config.get("ipc_compression"))
            # Older versions name no loader, and wrote a lone array bare.
            loader = config.get("item_loader")
            self.is_bare = loader == "TokensLoader" or (
                loader is None and any(chunk.get("dim") for chunk in index["chunks"])
            )

    def paths(self) -> list[str]:
        return [os.path.join(os.path.dirname(self.path), name) for name in self.sizes]

    @property
    def obstacle(self) -> str | None:
        """Why the chunks can't be read in place."""
        if self.compression or self.is_encrypted:
            return "are compressed or encrypted"
        if not self.is_bare or len(self.fields) != 1 or self.fields[0] not in DTYPES:
            return "are not bare tokens, as TokensLoader writes them"
        return None

    def describe(self, files: ShardFiles) -> None:
        if self.obstacle:
            raise ShardError(
                f"{self.path}: these litdata chunks {self.obstacle}, so they can't be read in "
                "place. Run `tokenfeed convert` on the folder."
            )
        promised, size = self.sizes.get(os.path.basename(files.path)), _files.size_of(files.path)
        if promised != size:
            cause = "does not list it" if promised is None else f"promises {promised:,}"
            raise ShardError(
                f"{files.path}: the chunk has {size:,} bytes, but {self.path} {cause}. Copy the "
                "dataset again, and name its folder."
            )
        files.layout, files.dtype = "litdata", DTYPES[self.fields[0]]
