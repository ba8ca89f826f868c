"""Passes numbered items between forked processes, through shared memory."""

import contextlib
import mmap
import pickle
import socket
from typing import Any, NamedTuple

_SLOT_BYTES = 1 << 23  # Only the pages that are used take memory.


def slots_for(count: int) -> list[mmap.mmap]:
    return [mmap.mmap(-1, _SLOT_BYTES) for _ in range(count)]


class Notice(NamedTuple):
    """Says that an item has been sent."""

    number: int
    stream: socket.socket | None  # On which it comes, if it is too large for its slot.


class Channel:
    """Any process may send, and each item goes to one of those that wait.

    Item n lies in slot n modulo the number of slots, so the caller must know that slot to be free.
    No process ever waits for a lock, which one that is killed would never release. `stack` closes
    the channel.
    """

    def __init__(self, slots: list[mmap.mmap], stack: "contextlib.ExitStack[Any]") -> None:
        self._slots, self._stack = slots, stack
        self._entrance, self.exit = map(stack.enter_context, _pair(socket.SOCK_SEQPACKET))

    def send(self, number: int, item: Any) -> None:
        """An item that is too large for its slot is sent only as its receiver reads it."""
        slot, header = self._slots[number % len(self._slots)], str(number).encode()
        try:
            slot.seek(0)
            pickle.dump(item, slot, pickle.HIGHEST_PROTOCOL)
        except ValueError:
            ours, theirs = _pair(socket.SOCK_STREAM)
            with ours, ours.makefile("wb") as file:
                with theirs:
                    socket.send_fds(self._entrance, [header], [theirs.fileno()])
                pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
        else:
            self._entrance.send(header)

    def wait(self) -> Notice:
        header, descriptors, *_ = socket.recv_fds(self.exit, 32, 1)
        if not descriptors:
            return Notice(int(header), None)
        (stream := self._stack.enter_context(socket.socket(fileno=descriptors[0]))).settimeout(None)
        return Notice(int(header), stream)

    def item(self, notice: Notice) -> Any:
        if notice.stream is None:
            return pickle.loads(self._slots[notice.number % len(self._slots)])
        with notice.stream, notice.stream.makefile("rb") as file:
            return pickle.load(file)


def _pair(kind: socket.SocketKind) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=kind)
    for end in pair:
        end.settimeout(None)  # Whatever the user's program has made the default.
    return pair
