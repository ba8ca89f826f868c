"""Passes numbered items between forked processes, through shared memory."""

import contextlib
import mmap
import pickle
import socket
import struct
from typing import Any, NamedTuple

_SLOT_BYTES = 1 << 24  # Only the pages that are used take memory.
_ALIGNMENT = 64
_NOTICE = struct.Struct("2Q")


def slots_for(count: int) -> list[mmap.mmap]:
    return [mmap.mmap(-1, _SLOT_BYTES) for _ in range(count)]


class Notice(NamedTuple):
    """Says that an item has been sent."""

    number: int
    contents: int  # Where in its slot the list of its arrays is.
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
        try:
            contents = _put(item, self._slots[number % len(self._slots)])
        except ValueError:
            ours, theirs = _pair(socket.SOCK_STREAM)
            with ours, ours.makefile("wb") as file:
                with theirs:
                    socket.send_fds(self._entrance, [_NOTICE.pack(number, 0)], [theirs.fileno()])
                pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
        else:
            self._entrance.send(_NOTICE.pack(number, contents))

    def wait(self) -> Notice:
        message, descriptors, *_ = socket.recv_fds(self.exit, _NOTICE.size, 1)
        stream = None
        if descriptors:
            stream = self._stack.enter_context(socket.socket(fileno=descriptors[0]))
            stream.settimeout(None)
        number, contents = _NOTICE.unpack(message)
        return Notice(number, contents, stream)

    def item(self, notice: Notice) -> Any:
        """Its arrays may lie in the slot. So it must not be used once that counts as free."""
        if notice.stream:
            with notice.stream, notice.stream.makefile("rb") as file:
                return pickle.load(file)
        slot = memoryview(self._slots[notice.number % len(self._slots)])
        spans = pickle.loads(slot[notice.contents :])
        return pickle.loads(slot, buffers=[slot[start:stop] for start, stop in spans])


def _put(item: Any, slot: mmap.mmap) -> int:
    """Writes the item, its arrays, and a list of where those are. Returns where that starts."""
    arrays: list[pickle.PickleBuffer] = []
    spans = []
    slot.seek(0)
    pickle.dump(item, slot, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append)
    for array in arrays:
        slot.seek(start := slot.tell() + -slot.tell() % _ALIGNMENT)
        spans.append((start, start + slot.write(array.raw())))
    contents = slot.tell()
    pickle.dump(spans, slot)
    return contents


def _pair(kind: socket.SocketKind) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=kind)
    for end in pair:
        end.settimeout(None)  # Whatever the user's program has made the default.
    return pair
