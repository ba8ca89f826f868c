"""Answers the trainer's questions. csrc/io/fetcher.cpp is the other end.

Standard input is a socket, through which the trainer sends a new connection for each thread that
asks. When it closes, the trainer has ended, and so does this process.

A question is four numbers: the start and stop of a range of bytes, and the sizes of the two pickles
that follow, the storage_options and a `Read` or `Look`. An answer is any number of frames of data,
and then one that ends it or has a failure's text. A frame is its kind, its size and its bytes.
"""

import contextlib
import functools
import logging
import os
import pickle
import select
import socket
import struct
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tokenfeed._fetcher.client import Client
from tokenfeed._fetcher.failures import failure_for
from tokenfeed._fetcher.messages import Failure, Look, Read
from tokenfeed._fetcher.retry import retried

_QUESTION, _FRAME = struct.Struct("4Q"), struct.Struct("2Q")
_DATA, _END, _FAILURE = range(3)
_LOOKS_AT_ONCE = 64
_lock = threading.Lock()


class _Withdrawn(BaseException):
    """The trainer has closed the connection. It is no Exception, so that nothing tries again."""


def main(number: int) -> None:
    # The libraries would report each of their tries on every rank, and may show keys.
    logging.disable()
    warnings.simplefilter("ignore")
    control = socket.socket(fileno=number)
    with contextlib.suppress(OSError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            connection = _Connection(socket.socket(fileno=descriptors[0]))
            threading.Thread(target=connection.serve, daemon=True).start()
    os._exit(0)


def _client(settings: bytes, is_hub: bool) -> Client:
    with _lock:  # Or else each of the first threads would make its own.
        return _make_client(settings, is_hub)


@functools.cache
def _make_client(settings: bytes, is_hub: bool) -> Client:
    try:
        options = pickle.loads(settings)
    except (AttributeError, ImportError):
        raise Failure(
            "storage_options holds a function or class that another process can't import. Move it "
            "out of the main script, into a module.",
            "options",
        ) from None
    if not is_hub:
        return Client(options)
    from tokenfeed._fetcher.hub import HubClient  # Late, as that takes half a second.

    return HubClient(options)


class _Connection:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        # With room for a whole part, the two processes take turns less often.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)

    def serve(self) -> None:
        with (
            self._socket,
            self._socket.makefile("rb") as file,
            contextlib.suppress(_Withdrawn, OSError),
        ):
            while len(header := file.read(_QUESTION.size)) == _QUESTION.size:
                start, stop, *sizes = _QUESTION.unpack(header)
                settings, question = map(file.read, sizes)
                try:
                    self._answer(settings, pickle.loads(question), start, stop)
                except Exception as error:
                    self._send(_FAILURE, failure_for(error, {}).text.encode(errors="replace"))
                else:
                    self._send(_END, b"")

    def _answer(self, settings: bytes, question: Read | Look, start: int, stop: int) -> None:
        if isinstance(question, Read):
            return self._read(settings, question, start, stop)
        fatal: list[Failure] = []  # After one, the other URLs are not tried.

        def look(url: str) -> Any:
            result = fatal[0] if fatal else self._look(settings, question.method, url)
            if isinstance(result, Failure) and result.is_fatal:
                fatal.append(result)
            return result

        with ThreadPoolExecutor(_LOOKS_AT_ONCE) as pool:
            self._send(_DATA, pickle.dumps(list(pool.map(look, question.urls))))

    def _read(self, settings: bytes, question: Read, start: int, stop: int) -> None:
        client = _client(settings, question.url.startswith("hf"))

        def attempt() -> None:
            nonlocal start  # After a cut, the next attempt goes on from there.
            for part in client.read(*question, start, stop) if start < stop else ():
                if len(part) > stop - start:
                    raise Failure("the server sends more bytes than it should. Use another.")
                self._send(_DATA, part)
                start += len(part)
            if start < stop:
                raise Failure("the server cuts its answers short. Check the network.", "busy")

        retried(attempt, question.url, client.options, self._pause, is_listed=True)

    def _look(self, settings: bytes, method: str, url: str) -> Any:
        try:
            client = _client(settings, url.startswith("hf"))
            attempt = functools.partial(getattr(client, method), url)
            return retried(attempt, url, client.options, self._pause, is_listed=False)
        except Failure as failure:
            return failure

    def _send(self, kind: int, content: bytes) -> None:
        try:
            self._socket.sendall(_FRAME.pack(kind, len(content)))
            self._socket.sendall(content)
        except OSError:
            raise _Withdrawn from None

    def _pause(self, seconds: float) -> None:
        # The trainer sends nothing while it waits, so any event is the connection's end.
        (poll := select.poll()).register(self._socket, select.POLLIN)
        if poll.poll(1000 * seconds):
            raise _Withdrawn
