"""Let an event loop read a session's carrier, and wait for its answers."""

import asyncio
import math
import select
import threading
from collections.abc import Callable
from contextlib import suppress

from gpuferry._session.carriers.carrier import Carrier
from gpuferry._session.protocol import Pending
from gpuferry._session.session import Session
from gpuferry.v1.local_pb2 import Request


class LoopSession(Session):
    """A session whose carrier an event loop reads, from `join_loop` until `leave_loop`."""

    polls_ring = False
    #: The descriptor that the loop watches, and its carrier.
    _fd = -1
    _watched: Carrier | None = None
    _joined = False

    def join_loop(self) -> None:
        self.loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._joined = True
        self._watch_carrier()

    def _watch_carrier(self) -> None:
        """Watch the carrier that the connection has now. While the daemon is away there is none."""
        self.leave_loop()
        with self.connection.lock:
            if self.connection.protocol.lost or (self.reconnecting and self.reconnecting.away):
                return
            self._watched = self.connection.carrier
        self._fd, self._hang_up = self._watched.fileno(), select.poll()
        self._hang_up.register(self._fd, select.POLLHUP)
        self.loop.add_reader(self._fd, self._pump)
        self.keep_sending()

    def retire(self, carrier: Carrier) -> None:
        def close() -> None:  # The loop must let go of a descriptor before that is closed.
            self._watch_carrier()
            carrier.close()

        if not self._on_loop(close):
            carrier.close()

    def continue_as(self, successor: Session) -> None:
        super().continue_as(successor)
        self._on_loop(self._watch_carrier)

    def _on_loop(self, work: Callable[[], None]) -> bool:
        """Have the loop do some work soon. Returns False if there is no loop to do it."""
        if self._joined:
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(work)
                return True
        return False

    def leave_loop(self) -> None:
        if self._fd >= 0:
            self.loop.remove_reader(self._fd)
            self.loop.remove_writer(self._fd)
            self._fd, self._watched = -1, None

    def _pump(self) -> None:
        connection = self.connection
        connection.run(connection.pump, wake=False)
        # A daemon that dies with requests unread leaves an error on the socket. uvloop then calls
        # its reader only once, so this call must read on past the last answers to the end.
        while self._is_current() and self._hang_up.poll(0):
            connection.run(connection.pump, wake=False)
        if not self._is_current():
            self.leave_loop()
        elif not self.keep_sending():
            self.loop.remove_writer(self._fd)

    def _is_current(self) -> bool:
        return self._watched is self.connection.carrier and not self.connection.protocol.lost

    def keep_sending(self) -> bool:
        """If bytes are waiting to be sent, have the loop send them. Returns whether any are."""
        if has_unsent := self._fd >= 0 and self.connection.carrier.has_unsent():
            self.loop.add_writer(self._fd, self._pump)
        return has_unsent

    async def ended(self, pending: Pending, timeout: float) -> bool:
        """Wait for a call or a transfer, and return whether it ended in time."""
        if pending.ended or not timeout:
            return pending.ended
        event = asyncio.Event()

        def wake() -> None:
            # This runs on whichever thread read the answer, which need not be the loop's.
            if threading.get_ident() == self._thread:
                event.set()
            else:
                with suppress(RuntimeError):  # The loop has closed.
                    self.loop.call_soon_threadsafe(event.set)

        self.connection.run(pending.on_end, wake, wake=False)
        self.keep_sending()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout if timeout < math.inf else None):
                    await event.wait()
        finally:
            self.connection.run(pending.forget, wake, wake=False)
        return pending.ended

    async def answer(self, asked: Request | Pending) -> bytes:
        """Wait for the serialized answer to a call, sending the request first if given one."""
        pending = self.call(asked) if isinstance(asked, Request) else asked
        left = self.timeout
        while not await self.ended(pending, left):
            left = self.extra_time()
        result: bytes = pending.unwrap()
        return result
