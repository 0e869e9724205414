"""A client's signal page: words that its GPU streams and the daemon write for each other."""

import asyncio
import ctypes
from collections.abc import Iterable

from gpuferry.errors import InvalidRequest
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.device import Mapping
from gpuferryd.core.polling import Poller

MAX_PAGE_BYTES = 1 << 20
# The loop's timers count whole milliseconds.
_SHORTEST, _LONGEST = 0.001, 0.008


class Signals:
    """Polls with back-off, and only while a transfer waits. No GPU ever waits for a client."""

    def __init__(self, page: Mapping, poller: Poller) -> None:
        self._address, self._poller = page.address, poller
        self._words = (ctypes.c_uint64 * (page.size // 8)).from_address(page.address)
        self._waiting: dict[asyncio.Future[None], tuple[int, int]] = {}
        self._watched = 0
        self._seen = b""
        self._changed = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def checked(self, signals: Iterable[pb.Signal]) -> list[tuple[int, int]]:
        pairs = [(signal.slot, signal.value) for signal in signals]
        for slot, _ in pairs:
            if slot >= len(self._words):
                raise InvalidRequest(f"signal: slot {slot} is outside the signal page")
        return pairs

    def give(self, slot: int, value: int) -> None:
        if self._words[slot] < value:
            self._words[slot] = value

    def given(self, slot: int, value: int) -> "asyncio.Future[None]":
        future = self._poller.loop.create_future()
        self._waiting[future] = slot, value
        future.add_done_callback(self._waiting.pop)
        self._watched, self._seen = max(self._watched, slot + 1), b""
        self._poller.watch(self)
        return future

    def poll(self) -> bool:
        if not self._waiting:
            return False
        # One comparison of the page stands for a look at every waiter's word.
        page = ctypes.string_at(self._address, 8 * self._watched)
        if page != self._seen:
            self._seen, self._changed = page, self._poller.loop.time()
            for future, (slot, value) in self._waiting.items():
                if not future.done() and self._words[slot] >= value:
                    future.set_result(None)
        return True

    def arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        waited = self._poller.loop.time() - self._changed
        delay = min(max(waited / 16, _SHORTEST), _LONGEST)
        self._timer = self._poller.loop.call_later(delay, self._poller.look)

    def close(self) -> None:
        for future in list(self._waiting):
            future.cancel()
        self._watched = 0
