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
from gpuferryd.core.transfers.pools import STALL_SECONDS, Loan, Pool
from gpuferryd.core.transfers.transfer import Flow, Route, Transfer
from gpuferryd.runtime.failures import drop_frames

T = TypeVar("T")

_LONGEST_PAUSE = 2.0


class _Recalled(Cancelled):
    """Ends one attempt at a window. No client ever sees it."""


class StallTracker:
    """Another process that windows wait for: a peer's client or region, or a local owner.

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

    party: StallTracker

    def __init__(self, transfer: Transfer, party: StallTracker) -> None:
        self._transfer, self.party, self.direct = transfer, party, transfer.direct
        #: It is the one window that a suspected party may have.
        self._probing = party.suspected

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
        """Wait for the party while holding an item of each of these pools.

        `silence` gives the seconds for which no byte has moved, where that can be known.
        """
        if self.party.suspected and not self._probing:
            raise _Recalled("its party stalled while it waited for its turn")
        loan = Loan(self.party, perf_counter(), silence, self._recall)
        with ExitStack() as stack:
            for pool in pools:
                pool.at_risk.add(loan)
                stack.callback(pool.at_risk.discard, loan)
            yield

    def _recall(self) -> None:
        self.party.suspect()
        self.stop(_Recalled("others need what it holds"))


async def _sleep(transfer: Transfer, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    rested: asyncio.Future[None] = loop.create_future()
    timer = loop.call_later(max(0, seconds), rested.set_result, None)
    try:
        await transfer.follow(rested)
    finally:
        timer.cancel()
