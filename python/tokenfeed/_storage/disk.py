"""Small file operations whose failures are ShardErrors. Those that only read take URLs too."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import secrets
import stat
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from tokenfeed._base import ShardError
from tokenfeed._fetcher.urls import is_url
from tokenfeed._storage import remote

_MOST_JSON_BYTES = 1 << 30  # A manifest of a million shards has about half of that.


@contextlib.contextmanager
def reading(path: str) -> Iterator[BinaryIO]:
    if is_url(path):
        yield remote.active().open(path)
        return
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        with open(
            path, "rb", opener=lambda name, mode: os.open(name, mode | os.O_NONBLOCK)
        ) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ShardError(f"{path}: this is not a regular file. Save the data to one.")
            yield file
    except OSError as error:
        raise ShardError(
            f"{path}: cannot be read ({error.strerror or error}). Check that it exists, that it "
            "is whole and that you may read it."
        ) from None


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns an OSError in the `with` body into a ShardError that says `path` can't be written."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        way_out = "Make room, and try again." if full else "Choose a folder that you may write to."
        raise ShardError(f"{path}: cannot be written ({error.strerror}). {way_out}") from None


def size_of(path: str, promised: int | None = None) -> int:
    """`promised` is the size that a manifest gives. It spares a request where nothing is listed."""
    if is_url(path):
        if promised is not None:
            remote.active().promise(path, promised)
        return remote.active().size_of(path)
    with reading(path) as file:
        return os.fstat(file.fileno()).st_size


def head_of(path: str, size: int = 4096) -> bytes:
    with reading(path) as file:
        return file.read(size)


def tail_of(path: str, size: int) -> bytes:
    with reading(path) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
        return file.read()


def sha256_of(path: str) -> str:
    digest = hashlib.sha256()
    with reading(path) as file:
        while part := file.read(1 << 20):
            digest.update(part)
    return digest.hexdigest()


def crc_of(path: str, offset: int = 0) -> int:
    crc = 0
    with reading(path) as file:
        file.seek(offset)
        while part := file.read(1 << 20):
            crc = zlib.crc32(part, crc)
    return crc


@contextlib.contextmanager
def json_in(path: str) -> Iterator[Any]:
    """Gives the file's parsed JSON, within `parsing`."""
    with reading(path) as file:
        if (size := file.seek(0, os.SEEK_END)) > _MOST_JSON_BYTES:
            raise _damaged(path, f"it has {size:,} bytes, and the limit is {_MOST_JSON_BYTES:,}")
        file.seek(0)
        text = file.read()
    with parsing(path):
        yield json.loads(text)


@contextlib.contextmanager
def parsing(path: str) -> Iterator[None]:
    """Reports a KeyError, a TypeError or the like in the `with` body as a damaged file.

    So callers needn't check that the file's content has the shape that they expect.
    """
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise _damaged(path, f"{type(error).__name__}: {error}") from None
    except ValueError as error:
        raise _damaged(path, str(error)) from None


def _damaged(path: str, cause: str) -> ShardError:
    return ShardError(f"{path}: the file is damaged ({cause[:200]}). Copy or make it again.")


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
