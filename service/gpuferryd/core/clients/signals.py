"""A client's signal page: words that its GPU streams and the daemon write for each other."""

import asyncio
import ctypes
from functools import partial

import numpy as np

from gpuferry.errors import InvalidRequest
from gpuferryd.core.memory.device import Mapping
from gpuferryd.runtime.poller import Poller

MAX_PAGE_BYTES = 1 << 20
# The loop's timers count whole milliseconds.
_SHORTEST, _LONGEST = 0.001, 0.008


class Signals:
    """Watches one client's page, and owns the futures that wait on it, until `close`.

    A signal is given once the word in its slot has grown to its value. The loop polls for that,
    with back-off, and only while a transfer waits. Making one of our streams wait for the word
    instead would let a client block a stream that others share.
    """

    def __init__(self, page: Mapping, poller: Poller) -> None:
        self._address, self._poller = page.address, poller
        self._words = (ctypes.c_uint64 * (page.size // 8)).from_address(page.address)
        #: By slot, each waiter with the value that it waits for.
        self._waiting: dict[int, dict[asyncio.Future[None], int]] = {}
        #: The page as it was last seen, up to the highest slot that anyone has waited on.
        self._seen = b""
        self._changed = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def check_slot(self, slot: int) -> None:
        if slot >= len(self._words):
            raise InvalidRequest(f"signal: slot {slot} is outside the signal page")

    def give(self, slot: int, value: int) -> None:
        if self._words[slot] < value:
            self._words[slot] = value

    def given(self, slot: int, value: int) -> "asyncio.Future[None]":
        future = self._poller.loop.create_future()
        if self._words[slot] >= value:
            future.set_result(None)
            return future
        self._waiting.setdefault(slot, {})[future] = value
        future.add_done_callback(partial(self._forget, slot))
        self._seen = self._seen.ljust(8 * (slot + 1), b"\0")
        self._changed = self._poller.loop.time()
        self._poller.watch(self)
        return future

    def _forget(self, slot: int, future: "asyncio.Future[None]") -> None:
        del self._waiting[slot][future]
        if not self._waiting[slot]:
            del self._waiting[slot]

    def poll(self) -> bool:
        if not self._waiting:
            return False
        # Comparing whole pages finds the words that changed with no look at each waiter.
        page = ctypes.string_at(self._address, len(self._seen))
        if page != self._seen:
            now, before = np.frombuffer(page, np.uint64), np.frombuffer(self._seen, np.uint64)
            self._seen, self._changed = page, self._poller.loop.time()
            for slot in np.flatnonzero(now != before).tolist():
                for future, value in self._waiting.get(slot, {}).items():
                    if not future.done() and int(now[slot]) >= value:
                        future.set_result(None)
                        self._poller.expect_events()
        return True

    def arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        waited = self._poller.loop.time() - self._changed
        delay = min(max(waited / 16, _SHORTEST), _LONGEST)
        self._timer = self._poller.loop.call_later(delay, self._poller.look)

    def close(self) -> None:
        for waiters in self._waiting.values():
            for future in waiters:
                future.cancel()
        self._seen = b""
