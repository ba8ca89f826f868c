"""datatrove's X.ds, with X.ds.index, X.ds.loss and X.ds.metadata, each of which is optional."""

import re

from tokenfeed._base import ShardError
from tokenfeed._formats.format import Bytes, Format, ShardFiles
from tokenfeed._storage.storage import Storage


class Datatrove(Format):
    name, parser = "datatrove", "raw"
    suffix, index_suffix = ".ds", ".ds.index"
    companions = r".*\.(index|loss|metadata)"
    widths = (2, 4)

    def may_be_in(self, folder: str) -> bool:
        return self.storage.may_hold(folder, self.suffix)

    def describe(self, files: ShardFiles) -> None:
        index, loss, metadata = (f"{files.path}.{kind}" for kind in ("index", "loss", "metadata"))
        if self.storage.exists(index):
            files.ends = Bytes(index)
        if self.storage.exists(loss):
            files.mask = Bytes(loss)
        if (files.ends or files.mask) and self.read_as_first(files):
            return
        if self.storage.exists(metadata):
            width, count = _read_metadata(self.storage, metadata)
            self.read_as_bare(files, count, metadata, f"uint{8 * width}")
        elif files.ends:
            count = int.from_bytes(self.storage.tail_of(index, 8), "little")
            self.read_as_bare(files, count, index, self.dtype)
        elif files.mask:
            self.read_as_bare(files, self.storage.size_of(loss), loss, self.dtype)


def _read_metadata(storage: Storage, path: str) -> tuple[int, int]:
    """The tokens' width and count, from two lines such as "gpt2|2" and "1000"."""
    # The tokenizer's name may itself contain "|". The oldest files give no width, which means 2.
    found = re.match(rb"(?:.*\|([24])|[^|\n]*?)\r?\n(\d{1,19})\s", storage.read(path, 4096))
    if found is None:
        raise ShardError(
            f"{path}: this should be a tokenizer's name, a bar and the width 2 or 4, and on the "
            "next line the token count. Copy it again, or remove it."
        )
    return int(found[1] or 2), int(found[2])
