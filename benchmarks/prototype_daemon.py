"""The daemons of the prototype, which make the driver's calls and nothing else.

On one node, a daemon launches a graph that copies and then writes the client's flag, and retires
the copy through an event. Between nodes, it copies to pinned memory and sends that by `sendfile`
to a second daemon, which copies it to the GPU and answers. Both spin, and neither checks anything.
"""

import mmap
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

from sweep_cells import KIB

from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.gpu import scatter
from gpuferry._shared.pages import map_pages, new_sealed_file
from gpuferry._shared.pieces import MEMORY
from gpuferry.errors import Unsupported

#: The most that a transfer between nodes may have.
MOST_PIECES, MOST_BYTES = 8, 256 * KIB
# The words of the page that the client shares with its daemon. The flag has its own cache line.
ASKED, FLAG = 0, 16
#: A request: the size and the number of its pieces, their sources, and their destinations.
REQUEST, REQUEST_AT = struct.Struct(f"<{2 + 2 * MOST_PIECES}Q"), 256
#: Where the page holds the IPC handles of the source and the destination.
HANDLES = slice(1024, 1088), slice(2048, 2112)
_DESTINATIONS = 2 + MOST_PIECES
# The request is sent just before its payload. This offset aligns the payload.
_PAYLOAD_AT = mmap.PAGESIZE
_FRAME_AT = _PAYLOAD_AT - REQUEST.size


def open_page(path: str) -> tuple[int, memoryview]:
    """The shared page's address and its bytes. It stays mapped until the process ends."""
    address = map_pages(mmap.PAGESIZE, os.open(path, os.O_RDWR))
    return address, MEMORY[address : address + mmap.PAGESIZE]


class Daemon:
    """Either daemon. It owns its memory, graphs and socket until its process is killed."""

    def __init__(self, page_path: str) -> None:
        self._driver = driver = drivers.load()
        driver.enter(0)
        self._stream, self._event = driver.create_stream(True), driver.create_event(False)
        address, self._page = open_page(page_path)
        self._words = self._page.cast("Q")
        self._flag = driver.pin(address, mmap.PAGESIZE) + 8 * FLAG
        self._kernels = scatter.Kernels(driver, driver.gpus[0])
        self._file = new_sealed_file("staging", _PAYLOAD_AT + MOST_BYTES)
        self._host = map_pages(_PAYLOAD_AT + MOST_BYTES, self._file)
        driver.pin(self._host, _PAYLOAD_AT + MOST_BYTES)
        self._listener = socket.create_server(("127.0.0.1", 0))

    def port(self) -> Any:
        return self._listener.getsockname()[1]

    def _open(self, handle: slice) -> int:
        """Map one side's memory, once the client has made its first request."""
        while not self._words[ASKED]:
            os.sched_yield()
        return self._driver.open_ipc(self._page[handle].tobytes())[0]

    def _retire(self) -> None:
        self._driver.record(self._event, self._stream)
        while not self._driver.event_done(self._event):
            pass

    def _record(self, write: int, read: int, size: int) -> Callable[[Any], None]:
        calls = self._kernels.piece_call(write, read, size), self._kernels.flag_call(self._flag, 1)
        if not (graph := self._driver.make_graph(calls)):
            raise Unsupported("the prototype needs CUDA's graphs")
        return graph.launch

    def copy(self) -> None:
        """Serve one node. A piece is recorded when it is first asked for, which is a warm-up."""
        source, destination = map(self._open, HANDLES)
        words, stream, served = self._words, self._stream, 0
        request = self._page[REQUEST_AT : REQUEST_AT + REQUEST.size]
        launches: dict[bytes, Callable[[Any], None]] = {}
        while True:
            while words[ASKED] == served:
                pass
            if not (launch := launches.get(key := request.tobytes())):
                fields = REQUEST.unpack(key)
                write, read = destination + fields[_DESTINATIONS], source + fields[2]
                launch = launches[key] = self._record(write, read, fields[0])
            launch(stream)
            served += 1
            self._retire()

    def initiate(self, port: int) -> None:
        """Be the sender's daemon."""
        sock = _without_delay(socket.create_connection(("127.0.0.1", port)))
        source, answer = self._open(HANDLES[0]), memoryview(bytearray(1))
        words, copy, served = self._words, self._driver.copy, 0
        payload = self._host + _PAYLOAD_AT
        while True:
            while words[ASKED] == served:
                pass
            size, pieces, *offsets = REQUEST.unpack_from(self._page, REQUEST_AT)
            for number in range(pieces):
                copy(payload + number * size, source + offsets[number], size, self._stream)
            REQUEST.pack_into(MEMORY, self._host + _FRAME_AT, size, pieces, *offsets)
            self._retire()
            begin, end = _FRAME_AT, _PAYLOAD_AT + pieces * size
            while begin < end:
                begin += os.sendfile(sock.fileno(), self._file, begin, end - begin)
            _receive(sock, answer, 1)
            served += 1
            words[FLAG] = 1

    def answer(self) -> None:
        """Be the receiver's daemon."""
        sock = _without_delay(self._listener.accept()[0])
        destination, upload = self._open(HANDLES[1]), self._driver.upload
        payload = self._host + _PAYLOAD_AT
        frame = MEMORY[self._host + _FRAME_AT : payload + MOST_BYTES]
        while True:
            filled = _receive(sock, frame, REQUEST.size)
            size, pieces, *offsets = REQUEST.unpack_from(frame)
            _receive(sock, frame[filled:], REQUEST.size + pieces * size - filled)
            for number in range(pieces):
                write = destination + offsets[MOST_PIECES + number]
                upload(write, payload + number * size, size, self._stream)
            self._retire()
            sock.send(b"\1")


def _without_delay(sock: socket.socket) -> socket.socket:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _receive(sock: socket.socket, room: memoryview, least: int) -> int:
    """Spin until at least so many bytes have come, and return how many did."""
    filled = 0
    while filled < least:
        try:
            filled += sock.recv_into(room[filled:], 0, socket.MSG_DONTWAIT)
        except BlockingIOError:
            continue
    return filled
