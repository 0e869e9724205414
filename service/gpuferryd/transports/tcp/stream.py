"""One payload socket. Its methods block, without the GIL, and run on worker threads."""

import ctypes
import errno
import os
import socket
import ssl
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import numpy as np

from gpuferry._shared.pieces import MEMORY
from gpuferryd.core.planning.plan import ScatterList
from gpuferryd.runtime.sockets import without_first

_SERIAL = struct.Struct("<Q")
# tcpi_last_data_sent and tcpi_last_data_recv in struct tcp_info.
_LAST_DATA = struct.Struct("=44xI4xI")


_MAX_VECTORS = os.sysconf("SC_IOV_MAX")


class _Message(ctypes.Structure):
    """`struct msghdr`."""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint),
        ("vectors", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


_libc = ctypes.CDLL(None, use_errno=True)
_libc.sendmsg.restype = _libc.recvmsg.restype = ctypes.c_ssize_t


class Vectors:
    """A header and a window's pieces as an array of `struct iovec`, so no piece costs any Python.

    `send` and `receive` return how many bytes they moved, which `advance` then skips.
    """

    def __init__(
        self, header: "ctypes.Array[ctypes.c_char]", scatter_lists: Iterable[ScatterList]
    ) -> None:
        self._header = header
        tables = [np.array([[ctypes.addressof(header), len(header)]], np.int64)]
        for addresses, edges in (scatter_list.merged() for scatter_list in scatter_lists):
            tables.append(np.column_stack((addresses, np.diff(edges))))
        self._table = np.concatenate(tables, dtype=np.int64)
        self._ends = self._table[:, 1].cumsum()
        self._total = self.left = self._ends.item(-1)
        self._end = 0
        self.advance(0)

    def advance(self, moved: int) -> None:
        self.left -= moved
        done = self._total - self.left
        if self.left and done >= self._end:
            self._row = int(self._ends.searchsorted(done, "right"))
            self._end = self._ends.item(self._row)
            self._limit = self._table.item(self._row, 0) + self._table.item(self._row, 1)
        self._rest = self._end - done

    def send(self, sock: socket.socket) -> int:
        if isinstance(sock, ssl.SSLSocket):
            return sock.send(self._first())
        return _checked(_libc.sendmsg(sock.fileno(), self._message(), socket.MSG_NOSIGNAL))

    def receive(self, sock: socket.socket) -> int:
        if isinstance(sock, ssl.SSLSocket):
            return sock.recv_into(self._first())
        return _checked(_libc.recvmsg(sock.fileno(), self._message(), socket.MSG_WAITALL))

    def _first(self) -> memoryview:
        return MEMORY[self._limit - self._rest : self._limit]

    def _message(self) -> object:
        rows = self._table[self._row : self._row + _MAX_VECTORS]
        rows[0] = self._limit - self._rest, self._rest
        return ctypes.byref(_Message(vectors=rows.ctypes.data, count=len(rows)))


class Views:
    """`Vectors` for a header and one piece or none, as a staging buffer is.

    It needs no NumPy, whose setup would hold the GIL for longer than the rest of a window does.
    """

    def __init__(self, *views: memoryview) -> None:
        self._views, self.left = views, sum(map(len, views))

    def advance(self, moved: int) -> None:
        self._views, self.left = tuple(without_first(self._views, moved)), self.left - moved

    def send(self, sock: socket.socket) -> int:
        return sock.sendmsg(self._views, (), socket.MSG_NOSIGNAL)

    def receive(self, sock: socket.socket) -> int:
        return sock.recvmsg_into(self._views, 0, socket.MSG_WAITALL)[0]


def _checked(moved: int) -> int:
    if moved < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return moved


class Stream:
    """Owns one socket until `close`. Each window on it follows the serial number of its grant."""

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
        receive_all(self._vectors(ctypes.create_string_buffer(1), ()), self._sock)

    def _vectors(
        self, header: "ctypes.Array[ctypes.c_char]", scatter_lists: Iterable[ScatterList]
    ) -> Vectors | Views:
        lists = list(scatter_lists)
        if isinstance(self._sock, ssl.SSLSocket) or sum(it.pieces for it in lists) > 1:
            return Vectors(header, lists)
        pieces = (MEMORY[it.address : it.address + it.size] for it in lists)
        return Views(memoryview(header).cast("B"), *pieces)

    def send(self, serial: int, scatter_lists: Iterable[ScatterList], first: bool = True) -> None:
        """Unless they are its `first`, these bytes continue the last window."""
        packed = _SERIAL.pack(serial) if first else b""
        header = ctypes.create_string_buffer(packed, len(packed))
        vectors = self._vectors(header, scatter_lists)
        _move_all(vectors, partial(vectors.send, self._sock))

    def receive(
        self, serial: int, scatter_lists: Iterable[ScatterList], staging: bool = False
    ) -> None:
        """`staging` says that nobody will use the memory's contents if this fails."""
        header = ctypes.create_string_buffer(_SERIAL.size)
        receive_all(self._vectors(header, scatter_lists), self._sock, patient=True)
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


def receive_all(vectors: Vectors | Views, sock: socket.socket, patient: bool = False) -> None:
    """If `patient`, the timeout starts with the first byte: a sender may wait long for its turn."""
    _move_all(vectors, partial(vectors.receive, sock), patient)


def _move_all(vectors: Vectors | Views, move: Callable[[], int], patient: bool = False) -> None:
    while vectors.left:
        try:
            moved = move()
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
