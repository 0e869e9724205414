"""Who gets a scarce thing (a stream, a buffer, a thread) for the next window."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from gpuferryd.core.transfer import Flow, Transfer

T = TypeVar("T")


class Pool(Generic[T]):
    """Lends items by weighted fair queueing over flows: priorities count, and nobody starves."""

    def __init__(self, items: Iterable[T]) -> None:
        # The last one returned is lent first, so items that are made on first use stay few.
        self._free = list(items)[::-1]
        self._waiting: list[tuple[float, int, asyncio.Future[T]]] = []
        self._arrivals = itertools.count()
        self._clock = 0.0
        self._finishes: WeakKeyDictionary[Flow, float] = WeakKeyDictionary()

    def try_take(self) -> T | None:
        return self._free.pop() if self._free else None

    async def take(self, transfer: Transfer, nbytes: int) -> T:
        """Raises the transfer's failure if it is stopped first."""
        transfer.check()
        if self._free:
            return self._free.pop()
        flow = transfer.flow()
        finish = max(self._clock, self._finishes.get(flow, 0.0)) + nbytes / flow.weight
        self._finishes[flow] = finish
        turn: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (finish, next(self._arrivals), turn))
        return await transfer.unless_stopped(turn)

    def give(self, item: T) -> None:
        while self._waiting:
            finish, _, turn = heapq.heappop(self._waiting)
            if not turn.done():
                self._clock = finish
                turn.set_result(item)
                return
        self._free.append(item)

    @asynccontextmanager
    async def lend(self, transfer: Transfer, nbytes: int) -> AsyncIterator[T]:
        item = await self.take(transfer, nbytes)
        try:
            yield item
        finally:
            self.give(item)
