"""Length-prefixed frames, with file descriptors, on a non-blocking Unix socket."""

import array
import os
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gpuferry.errors import LimitExceeded

#: The kernel passes at most 253 descriptors in one message.
MAX_DESCRIPTORS = 250
#: How many tokens one Restore call may bring back. It holds the daemon's loop meanwhile.
MOST_RESTORED = 1024
#: A longer frame does not pass through the socket's own buffer, but is a `LargeFrame`.
LARGE_FRAME = 256 << 10

_LENGTH = struct.Struct("<I")
_ANCILLARY = socket.CMSG_SPACE(253 * 4)
_CLOEXEC, _TRUNCATED = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)
_NOTHING: list[tuple[int, int, bytes]] = []
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class LargeFrame:
    """Collects one frame that is longer than `LARGE_FRAME`, until `whole` hands it over.

    It grows only as bytes arrive, so a sender cannot use up memory just by announcing a length.
    """

    def __init__(self, size: int) -> None:
        self.data, self.missing = bytearray(), size

    def add(self, data: memoryview) -> None:
        self.data += data
        self.missing -= len(data)

    def whole(self) -> Any:
        """The finished frame, as `FrameSocket.read` returns it. A subclass may change its type."""
        return bytes(self.data)


class FrameSocket:
    """Sends and receives frames on a socket, and never blocks.

    Until `close`, it owns the socket, the descriptors that have arrived and not been taken, and
    copies of those that wait to be sent. Reading and writing raise OSError once the other end has
    gone.
    """

    def __init__(
        self, sock: socket.socket, max_frame: int, collect: Callable[[int], LargeFrame] = LargeFrame
    ) -> None:
        sock.setblocking(False)
        # Lets a large transfer's indices leave in one call. The kernel caps it at wmem_max.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self.sock, self.max_frame, self._collect = sock, max_frame, collect
        #: Received and not yet taken, oldest first.
        self.descriptors: list[int] = []
        #: Set when the kernel drops some, because this process has too many open files.
        self.dropped_descriptors = False
        self._ran_dry = False
        #: Bytes that the socket has not accepted yet.
        self.unsent = 0
        #: Clear this once no more descriptors are expected, which makes reading quicker.
        self.takes_descriptors = True
        self._inbox = memoryview(bytearray(4096))
        self._filled = 0
        self._large: LargeFrame | None = None
        self._outbox: deque[tuple[bytes | memoryview, list[int]]] = deque()

    def read_on(self) -> list[Any]:
        """`read` again for as long as that takes in bytes but completes no frame."""
        self._ran_dry = False
        while not ((frames := self.read()) or self._ran_dry):
            pass
        return frames

    def read(self) -> list[Any]:
        """Read the socket once, and return the body of each frame that is now complete."""
        inbox, large = self._inbox, self._large
        room = inbox[: large.missing] if large else inbox[self._filled :] if self._filled else inbox
        try:
            if self.takes_descriptors:
                count, ancillary, flags, _ = self.sock.recvmsg_into((room,), _ANCILLARY, _CLOEXEC)
            else:
                count, ancillary, flags = self.sock.recv_into(room), _NOTHING, 0
        except BlockingIOError:
            self._ran_dry = True
            return []
        if flags & _TRUNCATED:
            self.dropped_descriptors = True
        if room is inbox and not ancillary and count - 4 == _LENGTH.unpack_from(inbox)[0] < 256:
            return [inbox[4:count].tobytes()]  # The common case: one small frame.
        for _, _, data in ancillary:
            self.descriptors.extend(array.array("i", data))
        if not count:
            raise ConnectionResetError("the other end closed the connection")
        if not large:
            return self._split(self._filled + count)
        large.add(inbox[:count])
        if large.missing:
            return []
        self._large = None
        return [large.whole()]

    def _split(self, filled: int) -> list[Any]:
        """Take the complete frames from the buffer's first `filled` bytes, and keep the rest."""
        inbox, at, frames = self._inbox, 0, []
        while filled - at >= 4:
            (length,) = _LENGTH.unpack_from(inbox, at)
            if length > self.max_frame:
                raise LimitExceeded(
                    f"a message of {length} bytes exceeds max_message_bytes ({self.max_frame})"
                )
            if length > LARGE_FRAME:
                self._large = self._collect(length)
                self._large.add(inbox[at + 4 : filled])
                at = filled
            elif at + 4 + length <= filled:
                at += 4 + length
                frames.append(inbox[at - length : at].tobytes())
            else:
                break
        self._filled = rest = filled - at
        # The buffer starts small, so that a quiet connection costs little, and grows once it fills.
        if filled == len(inbox) < (largest := 4 + min(self.max_frame, LARGE_FRAME)):
            self._inbox = memoryview(bytearray(largest))
        if rest and (at or self._inbox is not inbox):
            self._inbox[:rest] = inbox[at:filled]
        return frames

    def write(self, data: bytes, descriptors: Sequence[int] = ()) -> None:
        """Send whole frames, or queue them for `flush`. The caller keeps its descriptors."""
        sent = 0 if self.unsent else self._send(data, descriptors)
        if sent < len(data):
            kept = [] if sent else [os.dup(descriptor) for descriptor in descriptors]
            self._outbox.append((memoryview(data)[sent:], kept))
            self.unsent += len(data) - sent
            if len(self._outbox) > 1:
                self.flush()

    def flush(self) -> None:
        """Send as much of what is queued as the socket will accept."""
        while self._outbox and (sent := self._send(*self._outbox[0])):
            data, descriptors = self._outbox.popleft()
            close_all(descriptors)
            self.unsent -= sent
            if sent < len(data):
                self._outbox.appendleft((data[sent:], []))
                return

    def _send(self, data: bytes | memoryview, descriptors: Sequence[int]) -> int:
        try:
            if not descriptors:
                return self.sock.send(data, _NO_SIGNAL)
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
            return self.sock.sendmsg((data,), (rights,), _NO_SIGNAL)
        except BlockingIOError:
            return 0

    def close(self) -> None:
        self.sock.close()
        close_all(self.descriptors)
        while self._outbox:
            close_all(self._outbox.pop()[1])
        self.unsent, self._large, self._collect = 0, None, LargeFrame


def framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def close_all(descriptors: list[int]) -> None:
    """Close these descriptors and empty the list."""
    while descriptors:
        os.close(descriptors.pop())
