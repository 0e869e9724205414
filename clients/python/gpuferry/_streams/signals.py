"""Keep the process's signal page, through which GPU streams and daemons wait for each other.

The page is shared memory made of 64-bit words, called slots. A *signal* is a slot and a value, and
is *given* once the slot holds at least that value. A stream, a daemon or a thread of the client can
give a signal or wait for one.
"""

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
# No slot is reused until this many are in use, and then the oldest goes first. The client and the
# daemon may both be giving a slot's last signal, and a late write must not undo a newer one.
_REUSE_DISTANCE = 256


class Signal(NamedTuple):
    """A condition on the signal page: the word in `slot` is at least `value`."""

    slot: int
    value: int


class SignalPage:
    """Owns the page's memory, and hands out signals in it.

    There is one for the whole process, and it is never freed, since a stream may reach one of its
    words long after the client that queued that work has closed.
    """

    def __init__(self) -> None:
        self.buffer = ShareableBuffer(8 * _SLOTS, None)
        self._words = (ctypes.c_uint64 * _SLOTS).from_address(self.buffer.address)
        #: The latest signal of each slot in use, oldest first.
        self._issued: deque[Signal] = deque()
        self._addresses: dict[int, int] = {}
        self._slots = itertools.count()
        # Reentrant, since a signal handler may close a client while this thread holds it.
        self._lock = threading.RLock()

    def issue(self) -> Signal:
        """A new signal that has not been given.

        A slot is reused only once its last signal has been given, and then with a higher value, so
        words never go down.
        """
        with self._lock:
            issued = self._issued
            # Try a few old slots before a new one, so that little of the page is ever touched.
            for _ in range(4 if len(issued) >= _REUSE_DISTANCE else 0):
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
        """Issue a signal in the oldest slot, if that is free. Either way it goes to the back."""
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
        """The page's address as a GPU sees it. The first call pins the page, which is slow."""
        if gpu not in self._addresses:
            driver, buffer = drivers.load(), self.buffer
            with self._lock, drivers.on_gpu(driver, gpu):
                # Ask the driver instead of remembering, since an earlier call may have been
                # interrupted just after it pinned the page.
                pinned = driver.pinned_by(buffer.address) is not None
                self._addresses[gpu] = (
                    driver.pinned_address(buffer.address)
                    if pinned
                    else driver.pin(buffer.address, buffer.size)
                )
        return self._addresses[gpu]


# Holds at most one page. It is a dict because `setdefault` lets racing threads agree with no lock.
# A forked child makes its own page, or it would give its parent's signals.
_PAGES: dict[str, SignalPage] = {}
os.register_at_fork(after_in_child=_PAGES.clear)


def page() -> SignalPage:
    """This process's signal page, which is made on first use."""
    return _PAGES.get("ours") or _PAGES.setdefault("ours", SignalPage())
