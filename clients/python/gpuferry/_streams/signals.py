"""The process's signal page: words by which its GPU streams and daemons wait for each other."""

import ctypes
import itertools
import os
import threading
from collections import deque
from typing import NamedTuple

from gpuferry._memory.allocations import ShareableBuffer
from gpuferry._shared.gpu import driver as drivers
from gpuferry.errors import LimitExceeded

_SLOTS = 65_536
# A slot rests for this many signals, since we and the daemon may both be giving its last one.
_REUSE_DISTANCE = 256


class Signal(NamedTuple):
    slot: int
    value: int


class SignalPage:
    """Never freed: a stream may reach one of its words long after the client has closed."""

    def __init__(self) -> None:
        self.buffer = ShareableBuffer(8 * _SLOTS, None)
        self._words = (ctypes.c_uint64 * _SLOTS).from_address(self.buffer.address)
        self._issued: deque[Signal] = deque()
        self._addresses: dict[int, int] = {}
        self._slots = itertools.count()
        # Reentrant, since a signal handler may close a client while this thread holds it.
        self._lock = threading.RLock()

    def issue(self) -> Signal:
        """A slot is reused only once its last signal is given, so words never go down."""
        with self._lock:
            issued = self._issued
            for _ in range(
                4 if len(issued) >= _REUSE_DISTANCE else 0
            ):  # A few looks keep the page compact.
                if signal := self._reuse_oldest():
                    return signal
            if (slot := next(self._slots)) < _SLOTS:
                issued.append(signal := Signal(slot, 1))
                return signal
            for _ in range(len(issued)):
                if signal := self._reuse_oldest():
                    return signal
            raise LimitExceeded(f"{_SLOTS} waits between streams and transfers are pending")

    def _reuse_oldest(self) -> Signal | None:
        old = self._issued.popleft()
        new = Signal(old.slot, old.value + 1) if self.given(old) else None
        self._issued.append(new or old)
        return new

    def given(self, signal: Signal) -> bool:
        return bool(self._words[signal.slot] >= signal.value)

    def give(self, signal: Signal) -> None:
        with self._lock:
            if not self.given(signal):
                self._words[signal.slot] = signal.value

    def address_on(self, gpu: int) -> int:
        if gpu not in self._addresses:
            driver, buffer = drivers.load(), self.buffer
            with self._lock, drivers.on_gpu(driver, gpu):
                # Asked of the driver, since an interruption may have come just after pinning.
                pinned = driver.pinned_by(buffer.address) is not None
                self._addresses[gpu] = (
                    driver.pinned_address(buffer.address)
                    if pinned
                    else driver.pin(buffer.address, buffer.size)
                )
        return self._addresses[gpu]


_PAGES: dict[str, SignalPage] = {}
os.register_at_fork(after_in_child=_PAGES.clear)


def page() -> SignalPage:
    return _PAGES.get("ours") or _PAGES.setdefault("ours", SignalPage())
