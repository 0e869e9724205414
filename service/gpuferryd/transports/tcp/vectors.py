"""A window's pieces as an array of `struct iovec`, so that no piece costs any Python."""

import ctypes
import os
import socket
import ssl
from collections.abc import Iterable

import numpy as np

from gpuferryd.core.planning.layout import ScatterList

_MAX_VECTORS = os.sysconf("SC_IOV_MAX")
_Everything = ctypes.c_char * (1 << 56)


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
    """A header and some cuts. `send` and `receive` return how many of their bytes they moved."""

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
        return memoryview(_Everything.from_address(self._limit - self._rest))[: self._rest]

    def _message(self) -> object:
        rows = self._table[self._row : self._row + _MAX_VECTORS]
        rows[0] = self._limit - self._rest, self._rest
        return ctypes.byref(_Message(vectors=rows.ctypes.data, count=len(rows)))


def _checked(moved: int) -> int:
    if moved < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return moved
