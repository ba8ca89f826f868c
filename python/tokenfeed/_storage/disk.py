"""Writes and locks files on this machine. Its failures are ShardErrors."""

import contextlib
import errno
import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from typing import Any, BinaryIO

from tokenfeed._base import ShardError


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns an OSError in the `with` body into a ShardError that says `path` can't be written."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        way_out = "Make room, and try again." if full else "Choose a folder that you may write to."
        raise ShardError(f"{path}: cannot be written ({error.strerror}). {way_out}") from None


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole, or not at all, even if the machine fails."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name[:200]}.{secrets.token_hex(4)}.tmp")
    with writing(path):
        try:
            with open(draft, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            discard(draft)
        sync_folder(folder)


def write_json(path: str, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


@contextlib.contextmanager
def locked(path: str, *, wait: bool) -> Iterator[bool]:
    """Holds a lock file, which is removed afterwards. Gives False if another process holds it."""
    folder = os.path.dirname(path)
    while True:
        with writing(folder):
            os.makedirs(folder, exist_ok=True)
            lock = open(path, "ab")  # noqa: SIM115
        with lock:
            if not _lock(lock, wait):
                yield False
                return
            # If the last holder removed the file after we opened it, our lock excludes nobody.
            if _is_at(path, lock):
                try:
                    yield True
                finally:
                    discard(path)
                return


def _lock(file: BinaryIO, wait: bool) -> bool:
    try:
        # Unlike a lock from flock, one from lockf is not inherited by forked workers.
        fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        # Any other error means that this file system has no locks, so go on without one.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


def _is_at(path: str, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(file.fileno()))
    except OSError:
        return False


def sync_folder(folder: str) -> None:
    with contextlib.suppress(OSError):  # Some file systems can't sync a folder, and don't need to.
        descriptor = os.open(folder or ".", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
