"""One payload socket. Its methods block, without the GIL, and run on worker threads."""

import ctypes
import errno
import socket
import ssl
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress

from gpuferryd.core.planning.layout import ScatterList
from gpuferryd.transports.tcp.vectors import Vectors

_SERIAL = struct.Struct("<Q")
# tcpi_last_data_sent and tcpi_last_data_recv in struct tcp_info.
_LAST_DATA = struct.Struct("=44xI4xI")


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
        _work_off(Vectors(ctypes.create_string_buffer(1), ()), self._sock, Vectors.receive)

    def send(self, serial: int | None, scatter_lists: Iterable[ScatterList]) -> None:
        """With no serial, more of the last window."""
        packed = b"" if serial is None else _SERIAL.pack(serial)
        header = ctypes.create_string_buffer(packed, len(packed))
        _work_off(Vectors(header, scatter_lists), self._sock, Vectors.send)

    def receive(self, serial: int, scatter_lists: Iterable[ScatterList]) -> None:
        header = ctypes.create_string_buffer(_SERIAL.size)
        _work_off(Vectors(header, scatter_lists), self._sock, Vectors.receive, patient=True)
        if header.raw != _SERIAL.pack(serial):
            raise ConnectionError("the peer pushed a window that was not granted")

    def silence(self, receiving: bool) -> float:
        """Seconds since data last arrived, or left. Safe from another thread."""
        try:
            info = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA.size)
        except OSError:  # It has just been closed.
            return 0.0
        milliseconds: int = _LAST_DATA.unpack(info)[receiving]
        return milliseconds / 1000

    def interrupt(self) -> None:
        """Make a blocked call fail. Safe from another thread, unlike `close`."""
        with suppress(OSError):
            socket.socket.shutdown(self._sock, socket.SHUT_RDWR)

    def close(self) -> None:
        # With a reset, so that bytes still queued here are dropped rather than delivered late.
        with suppress(OSError):
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._sock.close()


def _work_off(
    vectors: Vectors,
    sock: socket.socket,
    move: Callable[[Vectors, socket.socket], int],
    patient: bool = False,
) -> None:
    """If `patient`, the timeout starts with the first byte: a sender may wait long for its turn."""
    while vectors.left:
        try:
            moved = move(vectors, sock)
        except InterruptedError:
            continue
        except (TimeoutError, BlockingIOError) as error:
            if patient and error.errno != errno.ETIMEDOUT:
                continue
            raise
        patient = False
        if not moved:
            raise ConnectionResetError("the peer closed the socket")
        vectors.advance(moved)
