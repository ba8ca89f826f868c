"""Formats that are one file, with nothing to look for beside it. The core does all the work."""

from tokenfeed._formats.format import Format


class Llmc(Format):
    name = parser = "llmc"


class Npy(Format):
    name = parser = "npy"
    suffix = ".npy"


class Raw(Format):
    name = parser = "raw"
    suffix = ".tokens"
