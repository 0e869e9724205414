"""Decide who gets a scarce thing, such as a stream, a buffer or a thread, for the next window.

A window holds a staging buffer, a socket or another owner's slot while it waits for another
process. If a pool of those jams, it recalls such windows. Stopping a window fences it as stopping
its transfer would, and the window is tried again later. So however many processes stall, a healthy
one waits only for a moment.
"""

import asyncio
import heapq
import itertools
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from time import perf_counter
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from gpuferry.errors import Cancelled
from gpuferryd.core.transfers.about import Wait
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.failures import drop_frames

T = TypeVar("T")

#: Those that have asked a pool within this time count as sharing it.
SHARING_SECONDS = 0.05
#: A pool that has had nothing back for this long recalls what stalled windows hold.
STALL_SECONDS = 0.25
_LONGEST_PAUSE = 2.0
_TURN = Wait("turn", "its turn behind other transfers on this node")


class FairShare:
    """A tenant, as a pool sees it."""

    def __init__(self, weight: float) -> None:
        self.weight = weight


class Flow:
    """The transfers of one client at one priority. They queue as one, however many they are."""

    def __init__(self, weight: int, share: FairShare) -> None:
        self.weight, self.share = weight, share


class Loan(NamedTuple):
    """An item whose holder is waiting for another process."""

    holder_waits_for: object
    since: float
    #: Gives the seconds for which no byte has moved.
    silence: Callable[[], float]
    #: Makes the holder give the item back.
    recall: Callable[[], None]


class _Queue(Generic[T]):
    """One tenant's waiting windows, in fair order among its flows."""

    def __init__(self) -> None:
        #: A heap of virtual finish times, each with its order of arrival, size and future.
        self.waiting: list[tuple[float, int, int, asyncio.Future[T]]] = []
        #: Bytes that the tenant has had, over its weight.
        self.used = 0.0
        #: The virtual finish time of the last window served, and of each flow's last one queued.
        self.clock = 0.0
        self.finishes: WeakKeyDictionary[Flow, float] = WeakKeyDictionary()

    def head(self) -> int | None:
        """The size of the next window."""
        while self.waiting and self.waiting[0][3].done():
            heapq.heappop(self.waiting)
        return self.waiting[0][2] if self.waiting else None


class Pool(Generic[T]):
    """Lends items by weighted fair queueing: among tenants, and within one among its flows.

    It owns the items that are free. Whoever takes one gives it back once its memory is quiet.
    """

    def __init__(self, items: Iterable[T], shared: int | None = None) -> None:
        """While tenants compete, at most `shared` items are lent at once.

        A GPU runs whatever it is given in its own order, so weights only take effect on windows
        that are kept waiting here.
        """
        # The last one returned is lent first, so items that are made on first use stay few.
        self._free = list(items)[::-1]
        self.size = len(self._free)
        self._reserve = max(0, self.size - shared) if shared else 0
        self._queues: dict[FairShare, _Queue[T]] = {}
        self._arrivals = itertools.count()
        self._clock = 0.0
        self._last: FairShare | None = None
        self._asked_at = self._shared_until = self._given_at = 0.0
        #: The loans that can be recalled.
        self.at_risk: set[Loan] = set()
        #: How many windows wait here, by the process that each will then wait for.
        self._waiting_for: Counter[object] = Counter()
        self._watching = False

    @property
    def lent(self) -> int:
        return self.size - len(self._free)

    def try_take(self, transfer: Transfer) -> T | None:
        """For the fast path: an item, unless that would mean waiting."""
        return self._free.pop() if self._open_to(transfer.flow().share) else None

    def next_free(self) -> T | None:
        """What `try_take` is sure to give to any transfer."""
        return self._free[-1] if len(self._free) > self._reserve else None

    def take_spare(self) -> T | None:
        """An item for no transfer in particular, provided that half of them remain for those."""
        return self._free.pop() if self.lent < self.size // 2 else None

    def _open_to(self, share: FairShare) -> bool:
        """Whether a tenant may have an item now. It also notices when tenants begin to compete."""
        if self._reserve:
            now = perf_counter()
            if share is not self._last and now < self._asked_at + SHARING_SECONDS:
                self._shared_until = now + SHARING_SECONDS
            self._last, self._asked_at = share, now
        return len(self._free) > self._reserve or self._has_room()

    def _has_room(self) -> bool:
        free = len(self._free)
        return free > self._reserve or (free > 0 and perf_counter() > self._shared_until)

    async def take(self, transfer: Transfer, nbytes: int) -> T:
        """Raises the transfer's failure if it is stopped first."""
        transfer.raise_if_stopped()
        flow = transfer.flow()
        item = self._free.pop() if self._open_to(flow.share) else await self._wait(transfer, nbytes)
        transfer.note_turn()
        return item

    async def _wait(self, transfer: Transfer, nbytes: int) -> T:
        turn = self.join_queue(transfer, nbytes)
        try:
            with transfer.waiting(_TURN):
                return await transfer.unless_stopped(turn)
        finally:
            self.leave_queue(transfer, nbytes, served=not turn.cancelled())

    def join_queue(self, transfer: Transfer, nbytes: int) -> "asyncio.Future[T]":
        """After `try_take` has failed. Call `leave_queue` once the result is done or cancelled."""
        flow = transfer.flow()
        queue = self._queues.get(flow.share) or self._queues.setdefault(flow.share, _Queue())
        if not queue.waiting:
            queue.used = max(queue.used, self._clock)  # A tenant cannot save up turns.
        finish = max(queue.clock, queue.finishes.get(flow, 0.0)) + nbytes / flow.weight
        queue.finishes[flow] = finish
        turn: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        heapq.heappush(queue.waiting, (finish, next(self._arrivals), nbytes, turn))
        self._waiting_for[transfer.waits_for] += 1
        self._watch()
        return turn

    def leave_queue(self, transfer: Transfer, nbytes: int, served: bool) -> None:
        if not served:  # The flow is not charged for it.
            flow = transfer.flow()
            self._queues[flow.share].finishes[flow] -= nbytes / flow.weight
        self._waiting_for[transfer.waits_for] -= 1
        if not self._waiting_for[transfer.waits_for]:
            del self._waiting_for[transfer.waits_for]

    def _watch(self) -> None:
        if self._waiting_for and not self._watching:
            self._watching = True
            asyncio.get_running_loop().call_later(STALL_SECONDS / 4, self._recall_if_jammed)

    def _recall_if_jammed(self) -> None:
        self._watching, long_ago = False, perf_counter() - STALL_SECONDS
        for loan in list(self.at_risk) if self._given_at < long_ago else ():
            # A recall only helps if some window here waits for a different process.
            wanted = len(self._waiting_for) > (loan.holder_waits_for in self._waiting_for)
            if wanted and loan.since < long_ago and loan.silence() > STALL_SECONDS:
                loan.recall()
        self._watch()

    def give(self, item: T) -> None:
        self._given_at = perf_counter()
        self._free.append(item)
        while self._queues and self._has_room():
            ready = [
                (queue.used + nbytes / share.weight, queue)
                for share, queue in self._queues.items()
                if (nbytes := queue.head()) is not None
            ]
            if not ready:
                return
            if len(ready) > 1:
                self._shared_until = perf_counter() + SHARING_SECONDS
            used, queue = min(ready, key=lambda candidate: candidate[0])
            self._clock = min(other.used for _, other in ready)
            queue.used, (queue.clock, _, _, turn) = used, heapq.heappop(queue.waiting)
            turn.set_result(self._free.pop())

    @asynccontextmanager
    async def lend(self, transfer: Transfer, nbytes: int) -> AsyncIterator[T]:
        item = await self.take(transfer, nbytes)
        try:
            yield item
        finally:
            self.give(item)


class _Recalled(Cancelled):
    """Ends one attempt at a window. No client ever sees it."""


class StallTracker:
    """Whether one process that windows wait for, here or on a peer, seems stalled.

    After a recall it gets one window at a time, with growing pauses, until it has answered.
    """

    def __init__(self, process: Wait = _TURN) -> None:
        self.process = process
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
                    with transfer.waiting(self.process):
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
    """One try at one window. It stops with its transfer, but can also be stopped alone.

    Pools, devices and channels are given it in the transfer's place. They may stop it, wait through
    it, read `direct`, and call the methods below. Its other fields keep their defaults,
    so a new keyword that a window needs must be copied here.
    """

    waits_for: StallTracker

    def __init__(self, transfer: Transfer, tracker: StallTracker) -> None:
        super().__init__({})
        self._transfer, self.waits_for, self.direct = transfer, tracker, transfer.direct
        #: It is the one window that a suspected process may have.
        self._probing = tracker.suspected

    def flow(self) -> Flow:
        return self._transfer.flow()

    def regions(self) -> Iterable[int]:
        return self._transfer.regions()

    def note_turn(self) -> None:
        self._transfer.note_turn()

    def waiting(self, reason: Wait) -> Any:
        return self._transfer.waiting(reason)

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
            stack.enter_context(self.waiting(self.waits_for.process))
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
