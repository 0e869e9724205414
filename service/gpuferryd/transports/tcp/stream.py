"""One payload socket. Its methods block, without the GIL, and run on worker threads."""

import ctypes
import errno
import socket
import ssl
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from gpuferryd.core.layout import Cut

_SERIAL = struct.Struct("<Q")
_MAX_VECTORS = 1024
_Everything = ctypes.c_char * (1 << 56)


class Stream:
    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self._sock = sock
        sock.setblocking(True)
        # The kernel's own timeouts let one call move a whole window. Python's would poll.
        limit = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            sock.setsockopt(socket.SOL_SOCKET, option, limit)
        # For bytes that the kernel has taken and the network never acknowledges.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * timeout))
        self._timeout = timeout

    def encrypt(self, context: ssl.SSLContext, hostname: str | None) -> None:
        """With no hostname, as the server."""
        self._sock.settimeout(self._timeout)
        self._sock = context.wrap_socket(self._sock, hostname is None, server_hostname=hostname)

    def say_ready(self) -> None:
        self._sock.sendall(b"\1")

    def await_ready(self) -> None:
        self._fill([memoryview(bytearray(1))])

    def send(self, serial: int | None, cuts: Iterable[Cut]) -> None:
        """With no serial, more of the last window."""
        header = [] if serial is None else [memoryview(_SERIAL.pack(serial))]
        sock, views = self._sock, [*header, *_views(cuts)]
        if isinstance(sock, ssl.SSLSocket):
            _work_off(views, lambda some: sock.send(some[0]))
        else:
            _work_off(views, lambda some: sock.sendmsg(some, (), socket.MSG_NOSIGNAL))

    def receive(self, serial: int, cuts: Iterable[Cut]) -> None:
        header = bytearray(_SERIAL.size)
        self._fill([memoryview(header), *_views(cuts)], patient=True)
        if header != _SERIAL.pack(serial):
            raise ConnectionError("the peer pushed a window that was not granted")

    def _fill(self, views: list[memoryview], patient: bool = False) -> None:
        sock = self._sock
        if isinstance(sock, ssl.SSLSocket):
            _work_off(views, lambda some: sock.recv_into(some[0]), patient)
        else:
            _work_off(
                views, lambda some: sock.recvmsg_into(some, 0, socket.MSG_WAITALL)[0], patient
            )

    def interrupt(self) -> None:
        """Make a blocked call fail. Safe from another thread, unlike `close`."""
        with suppress(OSError):
            socket.socket.shutdown(self._sock, socket.SHUT_RDWR)

    def close(self) -> None:
        # With a reset, so that bytes still queued here are dropped rather than delivered late.
        with suppress(OSError):
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._sock.close()


def _views(cuts: Iterable[Cut]) -> Iterator[memoryview]:
    for cut in cuts:
        runs = cut.runs()
        low = min(runs).address
        memory = memoryview(_Everything.from_address(low)).cast("B")
        for address, size in runs:
            yield memory[address - low : address - low + size]


def _work_off(
    views: list[memoryview], move: Callable[[list[memoryview]], int], patient: bool = False
) -> None:
    """If `patient`, the timeout starts with the first byte: a sender may wait long for its turn."""
    at = 0
    while at < len(views):
        try:
            moved = move(views[at : at + _MAX_VECTORS])
        except (TimeoutError, BlockingIOError) as error:
            if patient and error.errno != errno.ETIMEDOUT:
                continue
            raise
        patient = False
        if not moved:
            raise ConnectionResetError("the peer closed the socket")
        while at < len(views) and moved >= len(views[at]):
            moved -= len(views[at])
            at += 1
        if moved:
            views[at] = views[at][moved:]
