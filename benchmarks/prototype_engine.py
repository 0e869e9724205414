"""The least that a prepared transfer can take in Python, if it goes through a daemon.

There is no gpuferry here but its driver calls: no rights, ids, limits, metrics, threads or event
loop. The client makes sure that its memory has not moved and that its stream is idle, as a
transfer of a tensor must. It then writes a request into shared memory, and spins on a flag.
"""

import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

from prototype_daemon import (
    ASKED,
    FLAG,
    HANDLES,
    MOST_BYTES,
    MOST_PIECES,
    REQUEST,
    REQUEST_AT,
    Daemon,
    open_page,
)
from sweep_cells import Cell

from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.pages import new_sealed_file
from gpuferry.bench.process import Process
from gpuferry.bench.tensors import Rows, Tensor
from gpuferry.errors import Unsupported


def can_move(cell: Cell, tcp: bool) -> bool:
    """Only small or simple transfers, where what a daemon adds to the copy can decide."""
    return cell.pieces <= MOST_PIECES and cell.nbytes <= MOST_BYTES if tcp else cell.pieces == 1


def start_daemons(stack: ExitStack, tcp: bool) -> tuple["Prototype", list[Process]]:
    """The engine and its daemons, which spin until `stack` closes."""
    descriptor = new_sealed_file("prototype", mmap.PAGESIZE)
    stack.callback(os.close, descriptor)
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    daemons = [stack.enter_context(Process(Daemon, path)) for _ in range(2 if tcp else 1)]
    ports = [daemon.call("port") for daemon in daemons]
    if tcp:
        daemons[1].begin("answer")
        daemons[0].begin("initiate", ports[1])
    else:
        daemons[0].begin("copy")
    return Prototype(path), daemons


class Prototype:
    """Moves rows of a single tensor on the first GPU. It owns a page until its process ends."""

    name = "prototype"

    def __init__(self, page_path: str) -> None:
        self._page_path = page_path

    def start(self, sending: bool) -> None:
        _, self._page = open_page(self._page_path)
        self._handle = HANDLES[not sending]

    def register(self, tensors: Sequence[Tensor]) -> None:
        (self._ours,) = tensors
        if self._ours.gpu != 0:
            raise Unsupported("the prototype needs memory on the first GPU")
        driver = drivers.load()
        driver.enter(0)
        self._page[self._handle] = driver.export_ipc(self._ours.address)

    def connect(self, receiver: None) -> None:
        """The receiver has left its handle in the page."""

    def mover(self, sources: Rows | None, destinations: Rows | None) -> Callable[[], str]:
        if sources is None or destinations is None:
            raise Unsupported("the prototype moves only chosen rows")
        size, unused = self._ours.row_bytes, [0] * (MOST_PIECES - len(sources))
        offsets = *(sources * size), *unused, *(destinations * size), *unused
        request = REQUEST.pack(size, len(sources), *offsets)
        words, room = self._page.cast("Q"), self._page[REQUEST_AT : REQUEST_AT + REQUEST.size]
        driver = drivers.load()
        probe, is_idle = driver.buffer_probe(self._ours.address), driver.idle_test(0)
        unmoved = probe()

        def move() -> str:
            if probe() != unmoved or not is_idle(0, False):
                raise Unsupported("the prototype cannot wait for a stream")
            room[:], words[FLAG] = request, 0
            words[ASKED] += 1
            while not words[FLAG]:
                pass
            return "prototype"

        return move

    def release(self) -> None:
        """Its daemon keeps every graph."""

    def pipeline(self, pairs: Iterable[tuple[int, int]], depth: int) -> bool:
        return False
