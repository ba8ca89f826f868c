"""Reads files that may be compressed with gzip, zstd, xz or bzip2."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from tokenfeed._base import ShardError, TokenfeedError
from tokenfeed._base.errors import raise_if_out_of_memory

# pzstd starts its files with these bytes, which xopen doesn't recognise as zstd.
_PZSTD = b"\x50\x2a\x4d\x18"


@contextlib.contextmanager
def decompressed(path: str, file: Any) -> Iterator[BinaryIO]:
    """Gives the decompressed content of `file` from its start, or `file` itself if it is plain."""
    from xopen import xopen  # Here, so that loading batches needs only torch and NumPy.

    # Hide the name, so that xopen goes by the content. Downloads often keep a wrong ".gz".
    file.raw.name = ""
    file.seek(0)
    format = "zst" if file.peek(4).startswith(_PZSTD) else None
    if (content := xopen(file, "rb", threads=0, format=format)) is file:
        yield file
        return
    try:
        with content:
            yield content
    except TokenfeedError:
        raise
    except Exception as error:  # Each of xopen's libraries has its own class for damaged data.
        raise_if_out_of_memory(error)
        raise ShardError(
            f"{path}: it can't be decompressed ({error}). It is cut short or damaged; copy or "
            "download it again."
        ) from None
