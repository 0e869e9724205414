"""Length-prefixed frames, with file descriptors, on a non-blocking Unix socket."""

import array
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence

from gpuferry.errors import LimitExceeded

#: The kernel passes at most 253 descriptors in one message.
MAX_DESCRIPTORS = 250

_LENGTH = struct.Struct("<I")
_BUFFER = 512 << 10
_ANCILLARY = socket.CMSG_SPACE(253 * 4)
_CLOEXEC, _TRUNCATED = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)
_NOTHING: list[tuple[int, int, bytes]] = []
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class FrameSocket:
    """Never blocks. Reading and writing raise OSError once the other end has gone."""

    def __init__(self, sock: socket.socket, max_frame: int) -> None:
        sock.setblocking(False)
        # Lets a large transfer's indices leave in one call. The kernel caps it at wmem_max.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self.sock = sock
        #: Received and not yet taken, oldest first.
        self.descriptors: list[int] = []
        #: Bytes that the socket has not accepted yet.
        self.unsent = 0
        self.max_frame = max_frame
        #: Reading is quicker once none are expected.
        self.takes_descriptors = True
        self._inbox = memoryview(bytearray(4096))
        self._filled = 0
        self._outbox: deque[tuple[bytes | memoryview, list[int]]] = deque()

    def read(self) -> list[bytes]:
        """The frames that have become complete."""
        inbox = self._inbox
        room = inbox[self._filled :] if self._filled else inbox
        try:
            if self.takes_descriptors:
                count, ancillary, flags, _ = self.sock.recvmsg_into((room,), _ANCILLARY, _CLOEXEC)
            else:
                count, ancillary, flags = self.sock.recv_into(room), _NOTHING, 0
        except BlockingIOError:
            return []
        if room is inbox and not ancillary and count - 4 == _LENGTH.unpack_from(inbox)[0] < 256:
            return [inbox[4:count].tobytes()]  # The common case: one small frame.
        for _, _, data in ancillary:
            self.descriptors.extend(array.array("i", data))
        if not count:
            raise ConnectionResetError("the other end closed the connection")
        if flags & _TRUNCATED:
            raise LimitExceeded("descriptors were dropped: the limit on open files is too low")
        filled, at, frames, needed = self._filled + count, 0, [], 0
        while filled - at >= 4:
            (length,) = _LENGTH.unpack_from(inbox, at)
            if length > self.max_frame:
                raise LimitExceeded(
                    f"a message of {length} bytes exceeds max_message_bytes ({self.max_frame})"
                )
            if at + 4 + length > filled:
                needed = 4 + length
                break
            at += 4 + length
            frames.append(inbox[at - length : at].tobytes())
        self._filled = rest = filled - at
        if filled == len(inbox) or (at and len(inbox) > _BUFFER):
            # Grows only with bytes that really arrive, and shrinks after a large frame.
            self._inbox = memoryview(bytearray(max(_BUFFER, min(needed, 4 * rest), rest)))
        if rest and (at or self._inbox is not inbox):
            self._inbox[:rest] = inbox[at:filled]
        return frames

    def write(self, data: bytes, descriptors: Sequence[int] = ()) -> None:
        """Send whole frames, or queue them for `flush`. The caller keeps its descriptors."""
        if self.unsent or descriptors:
            self._outbox.append((data, [os.dup(fd) for fd in descriptors]))
            self.unsent += len(data)
            self.flush()
            return
        try:
            sent = self.sock.send(data, _NO_SIGNAL)
        except BlockingIOError:
            sent = 0
        if sent < len(data):
            self._outbox.append((memoryview(data)[sent:], []))
            self.unsent = len(data) - sent

    def flush(self) -> None:
        while self._outbox:
            data, descriptors = self._outbox[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
            try:
                sent = self.sock.sendmsg((data,), rights if descriptors else (), _NO_SIGNAL)
            except BlockingIOError:
                return
            close_all(descriptors)
            self.unsent -= sent
            if sent < len(data):
                self._outbox[0] = (memoryview(data)[sent:], [])
                return
            self._outbox.popleft()

    def close(self) -> None:
        self.sock.close()
        close_all(self.descriptors)
        while self._outbox:
            close_all(self._outbox.pop()[1])
        self.unsent = 0


def framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
