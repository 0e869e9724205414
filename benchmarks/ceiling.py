"""The least that a small transfer can take in Python, if it goes through a daemon.

There is no gpuferry here but its driver calls: no rights, ids, limits, metrics or event loop. A
client writes a word of shared memory and spins on another. A daemon spins too, launches a graph
that copies and then writes that word, and retires the copy through an event. Between nodes, it
copies to pinned memory and sends that by `sendfile` to a second daemon, which copies it to the GPU
and answers. As in the sweep, the pieces lie at random in 2 GiB, and 16 transfers take turns.

The client first makes sure that its tensor has not moved and that its stream is idle, as every
transfer of a PyTorch tensor must.
"""

import mmap
import os
import random
import socket
import statistics
import struct
import time
from collections.abc import Callable
from typing import Any

from sweep_cells import MEMORY as MEMORY_BYTES
from sweep_cells import Cell

from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.gpu import scatter
from gpuferry._shared.pages import map_pages, new_sealed_file
from gpuferry._shared.pieces import MEMORY
from gpuferry.bench.process import Process
from gpuferry.bench.report import duration, hardware

KIB, MIB, REPEATS, TURNS = 1 << 10, 1 << 20, 200, 16
#: Each case is a number of pieces and their size.
ONE_NODE = [
    (1, size) for size in (4 * KIB, MIB, 4 * MIB, 16 * MIB, 32 * MIB, 64 * MIB, 256 * MIB, 1 << 30)
]
TCP = [(1, size * KIB) for size in (4, 32, 64, 256, 1024)] + [
    (2, 32 * KIB),
    (8, 4 * KIB),
    (8, 32 * KIB),
]
# The client's words, and the answer in another cache line.
ASKED, PIECES, SIZE, REMOTE, DONE = 0, 1, 2, 3, 16
_HEADER = struct.Struct("<II")
_PAYLOAD_AT = mmap.PAGESIZE


def _shared_page(descriptor: int) -> tuple[int, Any]:
    address = map_pages(mmap.PAGESIZE, descriptor)
    return address, MEMORY[address : address + mmap.PAGESIZE].cast("Q")


class Daemon:
    """Either daemon. It owns its memory and its socket until its process is killed."""

    def __init__(self) -> None:
        self._driver = driver = drivers.load()
        driver.enter(0)
        self._stream, self._event = driver.create_stream(True), driver.create_event(False)
        self._source, self._destination = (driver.allocate(MEMORY_BYTES) for _ in range(2))
        self._file = new_sealed_file("staging", 2 * MIB)
        self._host = map_pages(2 * MIB, self._file)
        driver.pin(self._host, 2 * MIB)
        self._listener = socket.create_server(("127.0.0.1", 0))

    def port(self) -> Any:
        return self._listener.getsockname()[1]

    def _retire(self) -> None:
        self._driver.record(self._event, self._stream)
        while not self._driver.event_done(self._event):
            pass

    def _graph(self, kernels: scatter.Kernels, size: int, counter: int, flag: int) -> Any:
        piece = self._destination + _row(size), self._source + _row(size), size
        if size <= 4 * MIB:
            return self._driver.make_graph([kernels.piece_call(*piece, counter, flag, 1)])
        calls = kernels.piece_call(*piece, 0, 0, 0), kernels.flag_call(flag, 1)
        return self._driver.make_graph(calls)

    def initiate(self, path: str, port: int) -> None:
        driver, stream, served = self._driver, self._stream, 0
        page, words = _shared_page(os.open(path, os.O_RDWR))
        flag = driver.pin(page, mmap.PAGESIZE) + 8 * DONE
        kernels, counter = scatter.Kernels(driver, driver.gpus[0]), driver.allocate(8)
        launches = {
            size: [self._graph(kernels, size, counter, flag).launch for _ in range(TURNS)]
            for _, size in ONE_NODE
        }
        sock = socket.create_connection(("127.0.0.1", port))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answer, payload = memoryview(bytearray(1)), self._host + _PAYLOAD_AT
        while True:
            if words[ASKED] == served:
                continue
            served, pieces, size = words[ASKED], words[PIECES], words[SIZE]
            if not words[REMOTE]:
                launches[size][served % TURNS](stream)
                self._retire()
                continue
            for at in range(0, pieces * size, size):
                driver.copy(payload + at, self._source + _row(size), size, stream)
            _HEADER.pack_into(MEMORY, payload - _HEADER.size, pieces, size)
            self._retire()
            begin, end = _PAYLOAD_AT - _HEADER.size, _PAYLOAD_AT + pieces * size
            while begin < end:
                begin += os.sendfile(sock.fileno(), self._file, begin, end - begin)
            _receive(sock, answer)
            words[DONE] = 1

    def answer(self) -> None:
        sock, host = self._listener.accept()[0], self._host
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        header = memoryview(bytearray(_HEADER.size))
        while True:
            pieces, size = _HEADER.unpack(_receive(sock, header))
            _receive(sock, MEMORY[host : host + pieces * size])
            for at in range(0, pieces * size, size):
                self._driver.copy(self._destination + _row(size), host + at, size, self._stream)
            self._retire()
            sock.send(b"\1")


def _row(size: int) -> int:
    return int(random.random() * (MEMORY_BYTES // size)) * size


def _receive(sock: socket.socket, room: memoryview) -> memoryview:
    """Spin until it is full, since sleeping would take longer."""
    filled = 0
    while filled < len(room):
        try:
            filled += sock.recv_into(room[filled:], 0, socket.MSG_DONTWAIT)
        except BlockingIOError:
            continue
    return room


def median(words: Any, check: Callable[[], object]) -> str:
    times = []
    for _ in range(REPEATS):
        number, words[DONE], began = words[ASKED] + 1, 0, time.perf_counter()
        check()
        words[ASKED] = number
        while not words[DONE]:
            pass
        times.append(time.perf_counter() - began)
    return duration(statistics.median(times))


def main() -> None:
    import torch

    tensor, driver = torch.zeros(1, device="cuda"), drivers.load()
    address, storage_bytes = tensor.data_ptr, tensor.untyped_storage().nbytes
    current_stream = torch._C._cuda_getCurrentRawStream
    driver.stream_state(0, 0)

    def checks() -> object:
        unmoved = storage_bytes() and driver.buffer_id(address())
        return unmoved and driver.plainly_idle(0, current_stream(0))

    os.ftruncate(descriptor := os.memfd_create("ceiling"), mmap.PAGESIZE)
    _, words = _shared_page(descriptor)
    print(hardware("cuda:0"))
    with Process(Daemon) as near, Process(Daemon) as far:
        near.begin("port")
        port = far.call("port")
        near.finish()
        far.begin("answer")
        near.begin("initiate", f"/proc/{os.getpid()}/fd/{descriptor}", port)
        for words[REMOTE], (mode, cases) in enumerate((("one node", ONE_NODE), ("TCP", TCP))):
            for words[PIECES], words[SIZE] in cases:
                label = Cell(words[PIECES], words[SIZE]).label
                print(f"{mode:8} {label:>9} {median(words, checks):>8}", flush=True)


if __name__ == "__main__":
    main()
