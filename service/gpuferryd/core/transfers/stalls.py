"""Take shared things back from windows that wait for a stalled peer or owner.

A window holds a staging buffer, a socket or another owner's slot while it waits for another
process. If a pool of those jams, it recalls such windows. Stopping a window fences it as stopping
its transfer would, and the window is tried again later. So however many processes stall, a healthy
one waits only for a moment.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any, TypeVar

from gpuferry.errors import Cancelled
from gpuferryd.core.transfers.outcome import Route
from gpuferryd.core.transfers.pools import STALL_SECONDS, Flow, Loan, Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import drop_frames

T = TypeVar("T")

_LONGEST_PAUSE = 2.0


class _Recalled(Cancelled):
    """Ends one attempt at a window. No client ever sees it."""


class StallTracker:
    """Whether one process that windows wait for, here or on a peer, seems stalled.

    After a recall it gets one window at a time, with growing pauses, until it has answered.
    """

    def __init__(self) -> None:
        self._pause = self._retry_at = 0.0
        self._turn = Pool([None])

    @property
    def suspected(self) -> bool:
        return bool(self._pause)

    def answered(self) -> None:
        self._pause = self._retry_at = 0.0

    def suspect(self) -> None:
        # Windows that are recalled together count once.
        if (now := perf_counter()) > self._retry_at:
            self._pause = min(2 * self._pause or STALL_SECONDS, _LONGEST_PAUSE)
            self._retry_at = now + self._pause

    async def attempt(self, transfer: Transfer, work: Callable[["Attempt"], Awaitable[T]]) -> T:
        """Run one window's work, again and again until it is not recalled."""
        while True:
            with ExitStack() as held:
                if self.suspected:
                    await self._turn.take(transfer, 1)
                    held.callback(self._turn.give, None)
                    if self.suspected:
                        await _sleep(transfer, self._retry_at - perf_counter())
                    if not self.suspected:
                        held.close()
                attempt = held.enter_context(transfer.containing(Attempt(transfer, self)))
                try:
                    return await work(attempt)
                except _Recalled as recall:
                    drop_frames(recall)


class Attempt(Transfer):
    """One try at one window. It stops with its transfer, but can also be stopped alone."""

    waits_for: StallTracker

    def __init__(self, transfer: Transfer, tracker: StallTracker) -> None:
        self._transfer, self.waits_for, self.direct = transfer, tracker, transfer.direct
        #: It is the one window that a suspected process may have.
        self._probing = tracker.suspected

    def flow(self) -> Flow:
        return self._transfer.flow()

    def regions(self) -> Iterable[int]:
        return self._transfer.regions()

    def note_turn(self) -> None:
        self._transfer.note_turn()

    def took(self, route: Route) -> None:
        self._transfer.took(route)

    @contextmanager
    def holding(
        self, pools: Iterable[Pool[Any]], silence: Callable[[], float] = lambda: math.inf
    ) -> Iterator[None]:
        """Wait for the other process while holding an item of each of these pools.

        `silence` gives the seconds for which no byte has moved, where that can be known.
        """
        if self.waits_for.suspected and not self._probing:
            raise _Recalled("the other process stalled while this waited for its turn")
        loan = Loan(self.waits_for, perf_counter(), silence, self._recall)
        with ExitStack() as stack:
            for pool in pools:
                pool.at_risk.add(loan)
                stack.callback(pool.at_risk.discard, loan)
            yield

    def _recall(self) -> None:
        self.waits_for.suspect()
        self.stop(_Recalled("others need what it holds"))


async def _sleep(transfer: Transfer, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    rested: asyncio.Future[None] = loop.create_future()
    timer = loop.call_later(max(0, seconds), rested.set_result, None)
    try:
        await transfer.follow(rested)
    finally:
        timer.cancel()
