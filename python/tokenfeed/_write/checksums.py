"""Takes the checksums of files while they are being written."""

import hashlib
import os
from typing import Any

from tokenfeed._storage.storage import LOCAL


class Checksums:
    def __init__(self) -> None:
        self._begun: dict[str, tuple[Any, int]] = {}  # Each file's digest, and the bytes in that.

    def follow(self, path: str) -> None:
        """Takes in what has been added to a file, whose earlier bytes must stay as they are."""
        digest, start = self._begun.get(path) or (hashlib.sha256(), 0)
        with LOCAL.open(path) as file:
            file.seek(start)
            while part := file.read(1 << 18):
                digest.update(part)
            self._begun[path] = digest, file.tell()
            # This drops no page that is still to be written, but has Linux start writing those. So
            # the wait for the disk at the file's end is short.
            os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)

    def sha256_of(self, path: str) -> str:
        """For a file that is now complete."""
        self.follow(path)
        return str(self._begun.pop(path)[0].hexdigest())
