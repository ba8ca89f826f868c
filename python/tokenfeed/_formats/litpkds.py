"""TinyLlama's packed files, which are numbered: X_0000000000.bin, X_0000000001.bin and so on.

The last file of a series is filled up with one id, which the parser leaves out. All it needs to
know from us is whether a file is the last.
"""

from tokenfeed._formats.format import Format, ShardFiles


class Litpkds(Format):
    name = parser = "litpkds"

    def describe(self, files: ShardFiles) -> None:
        stem = files.path.removesuffix(".bin")
        series = stem.rstrip("0123456789")
        if stem != files.path and (number := stem[len(series) :]).strip("9"):
            successor = series + str(int(number) + 1).zfill(len(number)) + ".bin"
            files.ends_series = not self.storage.is_file(successor)
