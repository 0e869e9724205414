"""A region's unread notifications, and the limits on them."""

import asyncio
from collections import deque
from collections.abc import Callable

from gpuferry.errors import Error, LimitExceeded, again
from gpuferryd.config.settings import Settings
from gpuferryd.runtime.budgets import Budget

# What an entry costs beside its payload, so that empty ones count too.
_OVERHEAD = 128


class Sender:
    """Whoever sends notifications. Limits apply to each, so one cannot shut out the rest."""

    unread = unread_bytes = 0


class Mailbox:
    """Owns one region's unread notifications, and their charge to a budget, until `close`."""

    def __init__(
        self, limits: Settings, budget: Budget, push: Callable[[bytes], None] | None
    ) -> None:
        """With `push`, payloads go out at once and count as unread until acknowledged."""
        self._limits, self._budget, self._push = limits, budget, push
        self._unread: deque[tuple[Sender, bytes]] = deque()
        self._arrived, self._receiving = asyncio.Event(), asyncio.Lock()
        self._closed: Error | None = None

    def reserve(self, sender: Sender, payload: bytes) -> None:
        """Make sure that `deliver` will work, before any byte moves."""
        size, count = self._limits.max_notification_bytes, self._limits.max_unread
        if len(payload) > size:
            raise LimitExceeded(
                f"notify: {len(payload)} bytes exceed max_notification_bytes ({size})"
            )
        if sender.unread >= count:
            raise LimitExceeded(f"notify: the owner has max_unread ({count}) unread notifications")
        setting, limit = self._budget.tightest()
        if sender.unread_bytes + len(payload) + _OVERHEAD * sender.unread > limit // 4:
            raise LimitExceeded(f"notify: this token has a quarter of {setting} unread")
        self._budget.take(len(payload) + _OVERHEAD)
        sender.unread_bytes += len(payload)
        sender.unread += 1

    def release(self, sender: Sender, payload: bytes) -> None:
        self._budget.give(len(payload) + _OVERHEAD)
        sender.unread_bytes -= len(payload)
        sender.unread -= 1

    def deliver(self, sender: Sender, payload: bytes) -> None:
        if self._closed:
            self.release(sender, payload)
            return
        self._unread.append((sender, payload))
        if self._push:
            self._push(payload)
        self._arrived.set()

    def acknowledge(self, count: int) -> None:
        for _ in range(min(count, len(self._unread))):
            self.release(*self._unread.popleft())

    async def receive(self) -> bytes:
        if not self._unread:
            # Receivers take turns, or each notification would wake them all.
            async with self._receiving:
                while not self._unread:
                    if self._closed:
                        raise again(self._closed)
                    self._arrived.clear()
                    await self._arrived.wait()
        payload = self._unread[0][1]
        self.acknowledge(1)
        return payload

    def close(self, error: Error) -> None:
        self._closed = error
        self.acknowledge(len(self._unread))
        self._arrived.set()
