"""Recognises compressed files by their content."""

import bz2
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from tokenfeed import _extras
from tokenfeed._errors import ShardError

_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # The second is how pzstd starts.


@contextlib.contextmanager
def decompressed(path: str, file: BinaryIO) -> Iterator[BinaryIO]:
    """The content of `file` from its start; that is `file` itself if it isn't compressed."""
    file.seek(0)
    head = file.read(10)
    file.seek(0)
    content: Any
    if head.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=file)
    elif head.startswith(_ZSTD):
        pyarrow = _extras.require("pyarrow", f"{path} is compressed with zstd; reading it")
        content = io.BufferedReader(pyarrow.CompressedInputStream(_Unclosed(file), "zstd"))
    elif head.startswith(b"\xfd7zXZ\0"):
        content = lzma.LZMAFile(file)  # noqa: SIM115
    elif head.startswith(b"BZh") and head[4:] == b"1AY&SY":
        content = bz2.BZ2File(file)
    else:
        yield file
        return
    try:
        with content:
            yield content
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        way_out = "It is cut short or damaged; copy or download it again."
        if "too much memory" in str(error):
            way_out = "It has a long window; decompress it with `zstd -d --long=31`."
        raise ShardError(f"{path}: it can't be decompressed ({error}). {way_out}") from None


class _Unclosed(io.RawIOBase):
    """pyarrow closes the file that it is given."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._file.read(size)
