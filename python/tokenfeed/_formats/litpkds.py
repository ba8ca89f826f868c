"""TinyLlama's packed files, which are numbered: X_0000000000.bin, X_0000000001.bin and so on.

The last file of a series is filled up with one id, which the parser leaves out. All it needs to
know from us is whether a file is the last.
"""

from tokenfeed._formats.format import Format, ShardFiles

_NEXT_DIGIT = {str(digit): digit + 1 for digit in range(9)}


class Litpkds(Format):
    name = parser = "litpkds"

    def describe(self, files: ShardFiles) -> None:
        stem = (path := files.path).removesuffix(".bin")
        # Counting on from a_0199 changes the 1, and the nines become zeros.
        head = stem.rstrip("9")
        if stem != path and (digit := _NEXT_DIGIT.get(head[-1:])):
            successor = f"{head[:-1]}{digit}{'0' * (len(stem) - len(head))}.bin"
            files.ends_series = not self.storage.is_file(successor)
