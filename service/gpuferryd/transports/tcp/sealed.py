"""A payload socket whose windows travel as sealed records. It blocks, as `Stream` does."""

import socket
import struct
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import numpy as np

from gpuferry._shared.pieces import MEMORY, Int64, copy_pieces
from gpuferryd.core.planning.plan import ScatterList
from gpuferryd.transports.records import TAG_BYTES, Ciphers, Forged
from gpuferryd.transports.tcp.stream import Stream, Views, receive_all

# The most that the format allows. Each record takes the GIL twice at each end, and threads that
# queue for the GIL wake slowly. That costs more than a small record gains from the core's cache.
_RECORD_BYTES = 3 << 20
# The socket is idle while its last record is opened, so the records of a send shrink to this size.
_LAST_RECORD_BYTES = 768 << 10
# The serial number of the window's grant, and the size of the clear text.
_HEADER = struct.Struct("<QI")
#: Buffers that no window is using. All sockets share them, so that an idle link holds none.
_spare: deque[np.ndarray] = deque(maxlen=16)


@contextmanager
def _buffer() -> Iterator[np.ndarray]:
    """Room for one record, its header and the next one's."""
    try:
        buffer = _spare.pop()
    except IndexError:
        buffer = np.empty(_RECORD_BYTES + TAG_BYTES + 2 * _HEADER.size, np.uint8)
    try:
        yield buffer
    finally:
        _spare.append(buffer)


def _next_size(left: int) -> int:
    """Near the end, a record takes five eighths of what is left, in whole cache lines."""
    return left if left <= _LAST_RECORD_BYTES else min(_RECORD_BYTES, left // 512 * 320)


class _Window:
    """A window's pieces, from which one record's worth is taken after another."""

    def __init__(self, scatter_lists: Iterable[ScatterList]) -> None:
        #: Each piece's address.
        self._firsts: list[int] = []
        sizes: list[int] = []
        for pieces in scatter_lists:
            if pieces.pieces == 1:  # As a staging buffer is. NumPy would hold the GIL for longer.
                self._firsts.append(pieces.address)
                sizes.append(pieces.size)
            else:
                addresses, edges = pieces.merged()
                self._firsts += addresses.tolist()
                sizes += np.diff(edges).tolist()
        #: Where each piece begins in the window, and last the window's end.
        self._starts = [0, *accumulate(sizes)]
        self._at, self.left = 0, self._starts[-1]

    def take_whole(self, size: int) -> memoryview | None:
        """The next bytes, if they lie within one piece."""
        piece = bisect_right(self._starts, self._at) - 1
        if self._at + size > self._starts[piece + 1]:
            return None
        address = self._firsts[piece] + self._at - self._starts[piece]
        self._at, self.left = self._at + size, self.left - size
        return MEMORY[address : address + size]

    def take(self, size: int) -> tuple[Int64, Int64]:
        """The addresses of the next bytes' pieces, and their edges from 0 to `size`."""
        begin, self._at, self.left = self._at, self._at + size, self.left - size
        first, last = bisect_right(self._starts, begin) - 1, bisect_left(self._starts, self._at)
        addresses = np.array(self._firsts[first:last], np.int64)
        edges = np.array(self._starts[first : last + 1], np.int64) - begin
        addresses[0] -= edges[0]
        edges[0], edges[-1] = 0, size
        return addresses, edges


class SealedStream(Stream):
    """No byte reaches a client's memory before its record has proved to be the peer's."""

    def __init__(self, sock: socket.socket, timeout: float, ciphers: Ciphers) -> None:
        super().__init__(sock, timeout)
        self._ciphers = ciphers

    def send(self, serial: int, scatter_lists: Iterable[ScatterList], first: bool = True) -> None:
        window = _Window(scatter_lists)
        size = _next_size(window.left)
        with _buffer() as buffer:
            wire, begin = buffer.data, 0
            wire[: _HEADER.size] = header = _HEADER.pack(serial, size)
            while size:
                self._seal(header, window, size, wire[_HEADER.size :])
                end = _HEADER.size + size + TAG_BYTES
                # The receiver reads the next header with this record, and must not wait for it.
                if size := _next_size(window.left):
                    wire[end : (end := end + _HEADER.size)] = header = _HEADER.pack(serial, size)
                self._sock.sendall(wire[begin:end], socket.MSG_NOSIGNAL)
                begin = _HEADER.size

    def _seal(self, header: bytes, window: _Window, size: int, record: memoryview) -> None:
        if whole := window.take_whole(size):
            self._ciphers.outward.seal(header, whole, record)
            return
        with _buffer() as clear:
            addresses, edges = window.take(size)
            copy_pieces(addresses, edges[:-1] + clear.ctypes.data, np.diff(edges), False, True)
            self._ciphers.outward.seal(header, clear.data[:size], record)

    def receive(
        self, serial: int, scatter_lists: Iterable[ScatterList], staging: bool = False
    ) -> None:
        window, first = _Window(scatter_lists), memoryview(bytearray(_HEADER.size))
        receive_all(Views(first), self._sock, patient=True)
        header = first.tobytes()
        with _buffer() as buffer:
            while window.left:
                its_serial, size = _HEADER.unpack(header)
                if its_serial != serial or not 0 < size <= min(window.left, _RECORD_BYTES):
                    raise Forged
                # The next record's header comes in the same read.
                end, more = size + TAG_BYTES, _HEADER.size if size < window.left else 0
                wire = self._fill(buffer.data[: end + more])
                self._open(header, wire[:end], window, staging)
                header = wire[end:].tobytes()

    def _open(self, header: bytes, record: memoryview, window: _Window, staging: bool) -> None:
        size = len(record) - TAG_BYTES
        if staging and (whole := window.take_whole(size)):
            self._ciphers.inward.open(header, record, whole)
            return
        with _buffer() as clear:
            self._ciphers.inward.open(header, record, clear.data[:size])
            addresses, edges = window.take(size)
            copy_pieces(edges[:-1] + clear.ctypes.data, addresses, np.diff(edges), True, False)

    def _fill(self, room: memoryview) -> memoryview:
        filled = 0
        while filled < len(room):
            if not (count := self._sock.recv_into(room[filled:], 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the peer closed the socket")
            filled += count
        return room
