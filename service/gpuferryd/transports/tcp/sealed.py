"""A payload socket whose windows travel as sealed records. It blocks, as `Stream` does."""

import ctypes
import socket
import struct
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from gpuferry._shared.pieces import MEMORY, Int64, copy_pieces
from gpuferryd.core.planning.plan import ScatterList, running_total
from gpuferryd.transports.records import TAG_BYTES, Ciphers, Forged
from gpuferryd.transports.tcp.stream import Stream, Vectors, move_all

# Small enough to stay in a core's cache between the cipher and the socket.
_RECORD_BYTES = 1 << 20
# The serial number of the window's grant, and the size of the clear text.
_HEADER = struct.Struct("<QI")


class _Window:
    """A window's pieces, from which one record's worth is taken after another."""

    def __init__(self, scatter_lists: Iterable[ScatterList]) -> None:
        merged = [pieces.merged() for pieces in scatter_lists]
        self._addresses = np.concatenate([addresses for addresses, _ in merged])
        self._edges = running_total(np.concatenate([np.diff(edges) for _, edges in merged]))
        self._at, self.left = 0, self._edges.item(-1)

    def take(self, size: int) -> tuple[Int64, Int64]:
        """The addresses of the next bytes' pieces, and their edges from 0 to `size`."""
        begin, self._at, self.left = self._at, self._at + size, self.left - size
        first = int(self._edges.searchsorted(begin, "right")) - 1
        last = int(self._edges.searchsorted(self._at))
        addresses, edges = self._addresses[first:last].copy(), self._edges[first : last + 1] - begin
        addresses[0] -= edges[0]
        edges[0], edges[-1] = 0, size
        return addresses, edges


class SealedStream(Stream):
    """No byte reaches a client's memory before its record has proved to be the peer's."""

    def __init__(self, sock: socket.socket, timeout: float, ciphers: Ciphers) -> None:
        super().__init__(sock, timeout)
        self._ciphers = ciphers

    @cached_property
    def _record(self) -> np.ndarray:
        return np.empty(_RECORD_BYTES + TAG_BYTES, np.uint8)

    @cached_property
    def _clear(self) -> np.ndarray:
        return np.empty(_RECORD_BYTES, np.uint8)

    def send(self, serial: int, scatter_lists: Iterable[ScatterList], first: bool = True) -> None:
        window = _Window(scatter_lists)
        while size := min(window.left, _RECORD_BYTES):
            addresses, edges = window.take(size)
            if len(addresses) == 1:
                at = addresses.item(0)
            else:
                at = self._clear.ctypes.data
                copy_pieces(addresses, edges[:-1] + at, np.diff(edges), False, True)
            header = _HEADER.pack(serial, size)
            record = self._ciphers.outward.seal(header, MEMORY[at : at + size], self._record.data)
            self._sock.sendall(header, socket.MSG_MORE | socket.MSG_NOSIGNAL)
            self._sock.sendall(record, socket.MSG_NOSIGNAL)

    def receive(
        self, serial: int, scatter_lists: Iterable[ScatterList], staging: bool = False
    ) -> None:
        window, header, first = _Window(scatter_lists), ctypes.create_string_buffer(12), True
        while window.left:
            move_all(Vectors(header, ()), self._sock, Vectors.receive, patient=first)
            (its_serial, size), first = _HEADER.unpack(header), False
            if its_serial != serial or not 0 < size <= min(window.left, _RECORD_BYTES):
                raise Forged
            record = self._fill(self._record.data[: size + TAG_BYTES])
            addresses, edges = window.take(size)
            in_place = staging and len(addresses) == 1
            at = addresses.item(0) if in_place else self._clear.ctypes.data
            self._ciphers.inward.open(header.raw, record, MEMORY[at : at + size])
            if not in_place:
                copy_pieces(edges[:-1] + at, addresses, np.diff(edges), True, False)

    def _fill(self, room: memoryview) -> memoryview:
        filled = 0
        while filled < len(room):
            if not (count := self._sock.recv_into(room[filled:], 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the peer closed the socket")
            filled += count
        return room
