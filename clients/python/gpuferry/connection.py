"""Drive the protocol over a carrier from any number of threads.

Whoever waits reads the carrier, so an answer is never handed from one thread to another.
"""

import math
import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from types import TracebackType

from gpuferry.carriers.carrier import Carrier
from gpuferry.errors import Error, Unavailable
from gpuferry.protocol import Pending, Piece, Protocol
from gpuferry.spinning import YIELD_EVERY

# Sleeping and waking take longer than a small transfer does, so short waits poll.
_SPIN_SECONDS = 0.002
_LONGEST_SLEEP = 86_400

# Also keeps registered arrays alive while a daemon may reach them, even if the client is dropped.
_OPEN: set["Connection"] = set()


class Connection:
    """`with connection as protocol:` is the way to the protocol."""

    def __init__(self, carrier: Carrier) -> None:
        self.carrier, self._fd = carrier, carrier.fileno()
        self.protocol = Protocol(carrier.send, carrier.send_short)
        #: What must stay alive while the daemon can reach it, by region.
        self.kept: dict[int, object] = {}
        self.closed = False
        self.lock = threading.Lock()
        self._changed = threading.Condition(self.lock)
        self._polling = False
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        _OPEN.add(self)

    def __enter__(self) -> Protocol:
        self.lock.acquire()
        return self.protocol

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        try:
            if kind and not issubclass(kind, Error):
                self.carrier.give_up()
            if self._polling:
                os.eventfd_write(self._wake, 1)
        finally:
            self.lock.release()

    def pump(self, everything: bool = False) -> None:
        """Take in what has arrived. The caller holds the lock."""
        protocol = self.protocol
        try:
            while not protocol.lost and (responses := self.carrier.receive()):
                for response in responses:
                    protocol.feed(response)
                if self._polling:
                    os.eventfd_write(self._wake, 1)
                if len(responses) == 1 and not everything:
                    break
        except BaseException:
            # Ctrl-C can land between reading an outcome and noting it. Better an end than a hang.
            self.carrier.give_up()
            raise

    def submit_short(self, transfer: Pending, putting: bool, piece: Piece, token: bytes) -> bool:
        with self.lock:
            try:
                sent = self.protocol.submit_short(transfer, putting, piece, token)
            except BaseException:
                self.carrier.give_up()
                raise
            if self._polling and self.carrier.backed_up():
                os.eventfd_write(self._wake, 1)
        return sent

    def wait_for(self, pending: Pending, timeout: float | None) -> bool:
        """Whether it ended in time."""
        began, carrier = perf_counter(), self.carrier
        # The other carrier's threads need the GIL.
        if carrier.passes_descriptors and not self.closed:
            until = began + (_SPIN_SECONDS if timeout is None else min(timeout, _SPIN_SECONDS))
            poll, yield_at = select.poll(), began + YIELD_EVERY
            poll.register(self._fd, select.POLLIN)
            while (now := perf_counter()) < until:
                if poll.poll(0):
                    with self.lock:
                        self.pump()
                elif now > yield_at:
                    yield_at = now + YIELD_EVERY
                    os.sched_yield()  # The daemon may be waiting for this core.
                if pending.ended:
                    return True
        left = None if timeout is None else timeout - (perf_counter() - began)
        return self.wait_until(lambda: pending.ended, left)

    def wait_until(self, ready: Callable[[], object], timeout: float | None) -> bool:
        """Sleep until `ready`, which is called with the lock held."""
        deadline = math.inf if timeout is None else perf_counter() + timeout
        with self.lock:
            while True:
                self.pump()
                if ready():
                    return True
                left = deadline - perf_counter()
                if not left > 0 or self.protocol.lost:
                    return False
                if self._polling:
                    self._changed.wait(min(left, _LONGEST_SLEEP))
                else:
                    self._poll(min(left, _LONGEST_SLEEP))

    def _poll(self, seconds: float) -> None:
        poll = select.poll()
        writable = select.POLLOUT if self.carrier.backed_up() else 0
        poll.register(self._fd, select.POLLIN | writable)
        poll.register(self._wake, select.POLLIN)
        self._polling = True
        self.lock.release()
        try:
            poll.poll(1000 * seconds)
        finally:
            self.lock.acquire()
            self._polling = False
            with suppress(BlockingIOError):
                os.eventfd_read(self._wake)
            self._changed.notify_all()

    def close(self, reason: Error) -> None:
        with self.lock:
            if self.closed:
                return
            self.closed = True
            self.protocol.lose(reason)
            self.protocol.lost = reason
            while self._polling:
                os.eventfd_write(self._wake, 1)
                self._changed.wait()
            self.carrier.close()
            os.close(self._wake)
        self.kept.clear()
        _OPEN.discard(self)

    def _abandon(self) -> None:
        self.lock = threading.Lock()
        self._changed = threading.Condition(self.lock)
        self._polling, self.closed = False, True
        # Endings belong to the parent: they would write its signal page and wake its loops.
        self.protocol.forget_endings()
        self.protocol.lose(Unavailable("this client belongs to the parent process; connect anew"))
        self.carrier.abandon()
        os.close(self._wake)


def _after_fork() -> None:
    while _OPEN:
        _OPEN.pop()._abandon()


os.register_at_fork(after_in_child=_after_fork)
