"""Passes numbered items between forked processes, through shared memory."""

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
    descriptors: list[int]  # A socket on which it comes, if it is too large for its slot.


class Channel:
    """Any process may send, and each item goes to one of those that wait.

    Item n lies in slot n modulo the number of slots, so the caller must know that slot to be free.
    No process ever waits for a lock, which one that is killed would never release.
    """

    def __init__(self, slots: list[mmap.mmap]) -> None:
        self._slots = slots
        self._entrance, self.exit = socket.socketpair(type=socket.SOCK_SEQPACKET)
        for end in (self._entrance, self.exit):
            end.settimeout(None)  # Whatever the user's program has made the default.

    def send(self, number: int, item: Any) -> None:
        """An item that is too large for its slot is sent only as its receiver reads it."""
        slot, header = self._slots[number % len(self._slots)], str(number).encode()
        try:
            slot.seek(0)
            pickle.dump(item, slot, pickle.HIGHEST_PROTOCOL)
        except ValueError:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                for end in (ours, theirs):
                    end.settimeout(None)
                socket.send_fds(self._entrance, [header], [theirs.fileno()])
                theirs.close()
                with open(ours.fileno(), "wb", closefd=False) as file:
                    pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
        else:
            self._entrance.send(header)

    def wait(self) -> Notice:
        header, descriptors, *_ = socket.recv_fds(self.exit, 32, 1)
        return Notice(int(header), descriptors)

    def item(self, notice: Notice) -> Any:
        if not notice.descriptors:
            return pickle.loads(self._slots[notice.number % len(self._slots)])
        with open(notice.descriptors.pop(), "rb") as file:
            return pickle.load(file)

    def close(self) -> None:
        self._entrance.close()
        self.exit.close()
