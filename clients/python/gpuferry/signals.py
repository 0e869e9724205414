"""The process's signal page: words by which its GPU streams and daemons wait for each other."""

import ctypes
import os
import threading
from collections import deque
from typing import NamedTuple

from gpuferry.blocks import Block
from gpuferry.errors import LimitExceeded
from gpuferry.gpu import driver as drivers

_SLOTS = 65_536
# A slot rests for this many signals, since we and the daemon may both be giving its last one.
_REST = 256


class Signal(NamedTuple):
    slot: int
    value: int


class Page:
    """Never freed: a stream may reach one of its words long after the client has closed."""

    def __init__(self) -> None:
        self.block = Block(8 * _SLOTS, None)
        self._words = (ctypes.c_uint64 * _SLOTS).from_address(self.block.address)
        self._issued: deque[Signal] = deque()
        self._addresses: dict[int, int] = {}
        self._lock = threading.Lock()

    def issue(self) -> Signal:
        """A slot is reused only once its last signal is given, so words never go down."""
        with self._lock:
            issued = self._issued
            # Looking at a few is enough to keep the page compact, until it is full.
            looks = len(issued) if len(issued) == _SLOTS else 4
            for _ in range(looks if len(issued) >= _REST else 0):
                old = issued.popleft()
                reusable = self.given(old)
                issued.append(Signal(old.slot, old.value + 1) if reusable else old)
                if reusable:
                    return issued[-1]
            if len(issued) == _SLOTS:
                raise LimitExceeded(f"{_SLOTS} waits between streams and transfers are pending")
            issued.append(Signal(len(issued), 1))
            return issued[-1]

    def given(self, signal: Signal) -> bool:
        return bool(self._words[signal.slot] >= signal.value)

    def give(self, signal: Signal) -> None:
        with self._lock:
            if not self.given(signal):
                self._words[signal.slot] = signal.value

    def address_on(self, gpu: int) -> int:
        if gpu not in self._addresses:
            driver, block = drivers.load(), self.block
            with self._lock, drivers.on_gpu(driver, gpu):
                self._addresses[gpu] = (
                    driver.pinned_address(block.address)
                    if self._addresses
                    else driver.pin(block.address, block.size)
                )
        return self._addresses[gpu]


_PAGES: dict[str, Page] = {}
os.register_at_fork(after_in_child=_PAGES.clear)


def page() -> Page:
    return _PAGES.get("ours") or _PAGES.setdefault("ours", Page())
