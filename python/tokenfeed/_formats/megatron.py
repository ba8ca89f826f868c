"""Megatron's and fairseq's pairs: bare tokens in X.bin, and their index in X.idx."""

import os

from tokenfeed._formats.format import Bytes, Format, ShardFiles


class Megatron(Format):
    name = parser = "megatron"
    index_suffix = ".idx"
    # The second and third are arrays that Megatron caches beside the data.
    companions = r".*\.idx|.*_indexmap_.*_idx\.npy|.*-(gpt|blended)dataset-.*_index\.npy"

    def describe(self, files: ShardFiles) -> None:
        index = files.path.removesuffix(".bin") + ".idx"
        if self.stated or os.path.lexists(index):
            files.parser, files.index = self.parser, Bytes(index)


class Fairseq(Megatron):
    """Only the index's header differs, and the one parser reads both."""

    name = "fairseq"

    def claims(self, path: str) -> bool:
        return False
