"""Megatron's and fairseq's pairs: bare tokens in X.bin, and their index in X.idx."""

from tokenfeed._formats.format import Bytes, Format, ShardFiles


class Megatron(Format):
    name = parser = "megatron"
    index_suffix = ".idx"
    # The last two patterns match the arrays that Megatron caches beside the data.
    companions = r".*\.idx|.*_indexmap_.*_idx\.npy|.*-(gpt|blended)dataset-.*_index\.npy"

    def may_be_in(self, folder: str) -> bool:
        return self.storage.may_hold(folder, self.index_suffix)

    def describe(self, files: ShardFiles) -> None:
        index = files.path.removesuffix(".bin") + ".idx"
        if self.stated or self.storage.exists(index):
            files.parser, files.index = self.parser, Bytes(index)


class Fairseq(Megatron):
    """Only lets users pass format="fairseq". Megatron's parser reads both kinds of index."""

    name = "fairseq"

    def claims(self, path: str) -> bool:
        return False
