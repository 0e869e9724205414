"""The least that a small transfer can take in Python, if it goes through a daemon.

There is no gpuferry here but its driver calls: no rights, ids, limits, metrics or event loop. A
client writes a word of shared memory and spins on another. A daemon spins too, queues the copy and
the GPU's write of that word, in one kernel if it is small, and retires the copy through an event.
Between nodes, it copies to pinned memory and sends that to a second daemon, which copies it to the
GPU and answers.

The client first makes sure that its tensor has not moved and that its stream is idle, as every
transfer of a PyTorch tensor must.
"""

import mmap
import os
import socket
import statistics
import struct
import time
from collections.abc import Callable
from typing import Any

from sweep_cells import Cell

from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.gpu import scatter
from gpuferry._shared.pages import map_pages
from gpuferry._shared.pieces import MEMORY
from gpuferry.bench.process import Process
from gpuferry.bench.report import duration, hardware

KIB, MIB, REPEATS = 1 << 10, 1 << 20, 200
#: Each case is a number of pieces and their size.
ONE_NODE = [(1, size) for size in (4 * KIB, MIB, 4 * MIB, 16 * MIB, 32 * MIB, 256 * MIB, 1 << 30)]
TCP = [(1, size * KIB) for size in (4, 32, 64, 256, 1024)] + [
    (2, 32 * KIB),
    (8, 4 * KIB),
    (8, 32 * KIB),
]
# The client's words, and the answer in another cache line.
ASKED, PIECES, SIZE, REMOTE, DONE = 0, 1, 2, 3, 16
_HEADER = struct.Struct("<II")


def _shared_page(descriptor: int) -> tuple[int, Any]:
    address = map_pages(mmap.PAGESIZE, descriptor)
    return address, MEMORY[address : address + mmap.PAGESIZE].cast("Q")


class Daemon:
    """Either daemon. It owns its memory and its socket until its process is killed."""

    def __init__(self) -> None:
        self._driver = driver = drivers.load()
        driver.enter(0)
        self._stream, self._event = driver.create_stream(True), driver.create_event(False)
        self._gpu, self._host = driver.allocate(2 << 30), map_pages(2 * MIB)
        driver.pin(self._host, 2 * MIB)
        self._listener = socket.create_server(("127.0.0.1", 0))

    def port(self) -> Any:
        return self._listener.getsockname()[1]

    def _retire(self) -> None:
        self._driver.record(self._event, self._stream)
        while not self._driver.event_done(self._event):
            pass

    def initiate(self, path: str, port: int) -> None:
        driver, stream, gpu, host, served = self._driver, self._stream, self._gpu, self._host, 0
        page, words = _shared_page(os.open(path, os.O_RDWR))
        flag = driver.pin(page, mmap.PAGESIZE) + 8 * DONE
        copy_piece, counter = scatter.Kernels(driver, driver.gpus[0]).copy_piece, driver.allocate(8)
        sock = socket.create_connection(("127.0.0.1", port))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answer = memoryview(bytearray(1))
        while True:
            if words[ASKED] == served:
                continue
            served, pieces, size = words[ASKED], words[PIECES], words[SIZE]
            if not words[REMOTE]:
                if size <= 4 * MIB:
                    copy_piece(stream, gpu + (1 << 30), gpu, size, counter, flag, served)
                else:
                    driver.copy(gpu + (1 << 30), gpu, size, stream)
                    driver.write_word(stream, flag, served)
                self._retire()
                continue
            for at in range(0, pieces * size, size):
                driver.copy(host + 64 + at, gpu + 2 * at, size, stream)
            _HEADER.pack_into(MEMORY, host + 64 - _HEADER.size, pieces, size)
            self._retire()
            sock.sendall(MEMORY[host + 64 - _HEADER.size : host + 64 + pieces * size])
            _receive(sock, answer)
            words[DONE] = served

    def answer(self) -> None:
        sock, host = self._listener.accept()[0], self._host
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        header = memoryview(bytearray(_HEADER.size))
        while True:
            pieces, size = _HEADER.unpack(_receive(sock, header))
            _receive(sock, MEMORY[host : host + pieces * size])
            for at in range(0, pieces * size, size):
                self._driver.copy(self._gpu + 2 * at, host + at, size, self._stream)
            self._retire()
            sock.send(b"\1")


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
        number, began = words[ASKED] + 1, time.perf_counter()
        check()
        words[ASKED] = number
        while words[DONE] != number:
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
