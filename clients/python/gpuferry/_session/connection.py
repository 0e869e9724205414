"""Drive the protocol over a carrier, from any number of threads and at any interruption.

Whoever waits reads the carrier, so an answer is never handed from one thread to another.

Python can raise an exception (Ctrl-C), or run a signal handler or a finalizer, between any two
calls. So the protocol changes only in short steps, under a lock that is written in C, and nobody
sleeps inside one. An exception in a step ends the client cleanly. A handler that arrives in a step
cannot start another, and gets `Reentered`. Anywhere else, both are harmless.
"""

import io
import math
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from gpuferry._memory.held import HeldArrays
from gpuferry._session.carriers.carrier import Carrier
from gpuferry._session.protocol import Pending, Protocol
from gpuferry._shared.spinning import YIELD_EVERY
from gpuferry.errors import Error, Unavailable, Unsupported

T = TypeVar("T")

# Sleeping and waking take longer than a small transfer does, so short waits poll.
_SPIN_SECONDS = 0.002
_LONGEST_SLEEP = 86_400
# For a thread that could not have an eventfd, and so cannot be woken.
_SHORT_SLEEP = 0.01
_WAKE = (1).to_bytes(8, sys.byteorder)

# Also keeps registered arrays alive while a daemon may reach them, even if the client is dropped.
_OPEN: set["Connection"] = set()


class Reentered(Unsupported):
    """A signal handler or a finalizer has called the client from inside the client's own code."""


class Connection:
    """Owns a carrier and its protocol until `close`. Use the protocol only through `run`."""

    def __init__(self, carrier: Carrier) -> None:
        self.carrier, self._fd = carrier, carrier.fileno()
        self.protocol = Protocol(carrier.send, carrier.send_compact)
        #: What must stay alive while the daemon can reach it, by region.
        self.held_arrays: dict[int, HeldArrays] = {}
        self.closed = False
        self._lock = threading.RLock()
        self._in_step = self._interrupted = False
        #: The eventfd of each thread that sleeps.
        self._sleepers: set[io.FileIO] = set()
        self._after_step: deque[Callable[[], object]] = deque()
        _OPEN.add(self)

    def run(self, step: Callable[..., T], *arguments: Any, wake: bool = True) -> T:
        """Run one step. With `wake`, threads that sleep then look again at what they wait for."""
        # Steps wait for the serving thread's copies, so a finalizer there may not wait for a step.
        if (serving := self.protocol.serving_thread) and serving.ident == threading.get_ident():
            raise _reentered()
        try:
            with self._lock:
                if self._in_step:
                    raise _reentered()
                try:
                    self._in_step = True
                    if self._interrupted:  # The attempt below may have been interrupted too.
                        self.carrier.abort()
                    result = step(*arguments)
                    if self._sleepers and wake:
                        self._wake_sleepers()
                    return result
                except BaseException:
                    # A message may be half sent or half noted. Better an end than a hang.
                    self._interrupted = True
                    self.carrier.abort()
                    raise
                finally:
                    self._in_step = False
        finally:
            while self._after_step and not self._in_step:
                try:
                    work = self._after_step.popleft()
                except IndexError:  # Another thread was quicker.
                    break
                work()

    def submit_compact(self, *arguments: Any) -> bool:
        """A step. Sleepers need to know of it only if they must help to send it."""
        sent = self.protocol.submit_compact(*arguments)
        if self._sleepers and self.carrier.has_unsent():
            self._wake_sleepers()
        return sent

    def after_this_step(self, work: Callable[[], object]) -> None:
        """For a caller that got `Reentered`."""
        self._after_step.append(work)

    def _wake_sleepers(self) -> None:
        for sleeper in tuple(self._sleepers):
            sleeper.write(_WAKE)
        self._sleepers.clear()

    def pump(self, everything: bool = False) -> None:
        """A step that takes in what has arrived."""
        protocol = self.protocol
        while not protocol.lost and (responses := self.carrier.receive()):
            for response in responses:
                protocol.feed(response)
            if self._sleepers:
                self._wake_sleepers()
            if len(responses) == 1 and not everything:
                return
        if protocol.lost and self._interrupted:
            protocol.end_all(protocol.lost)  # That, too, may have been cut short.

    def wait_for(self, pending: Pending, timeout: float | None) -> bool:
        """Whether it ended in time."""
        began, carrier = perf_counter(), self.carrier
        if carrier.allows_spinning and not self.closed:
            until = began + (_SPIN_SECONDS if timeout is None else min(timeout, _SPIN_SECONDS))
            poll, yield_at = select.poll(), began + YIELD_EVERY
            poll.register(self._fd, select.POLLIN)
            while (now := perf_counter()) < until:
                if poll.poll(0):
                    self.run(self.pump, wake=False)
                elif now > yield_at:
                    yield_at = now + YIELD_EVERY
                    os.sched_yield()  # The daemon may be waiting for this core.
                if pending.ended:
                    return True
        left = None if timeout is None else timeout - (perf_counter() - began)
        return self.wait_until(lambda: pending.ended, left)

    def wait_until(self, ready: Callable[[], object], timeout: float | None) -> bool:
        """Sleep until `ready`, which is called inside a step."""
        deadline = math.inf if timeout is None else perf_counter() + timeout
        if self.run(self._pump_and_check, ready, wake=False):
            return True
        while not self.protocol.lost and (left := deadline - perf_counter()) > 0:
            if self._sleep(ready, left):
                return True
        return self.run(self._pump_and_check, ready, wake=False)

    def _pump_and_check(
        self, ready: Callable[[], object], sleeper: io.FileIO | None = None
    ) -> bool:
        self.pump()
        if ready():
            return True
        if sleeper:
            self._sleepers.add(sleeper)
        return False

    def _sleep(self, ready: Callable[[], object], seconds: float) -> bool:
        """Unless `ready` already, sleep until the carrier or another thread has news."""
        poll = select.poll()
        try:
            eventfd = io.FileIO(os.eventfd(0, os.EFD_CLOEXEC), "w")
            poll.register(eventfd, select.POLLIN)
        except OSError:
            eventfd, seconds = None, min(seconds, _SHORT_SLEEP)
        try:
            if self.run(self._pump_and_check, ready, eventfd, wake=False):
                return True
            if not self.protocol.lost:
                writable = select.POLLOUT if self.carrier.has_unsent() else 0
                poll.register(self._fd, select.POLLIN | writable)
                poll.poll(1000 * min(seconds, _LONGEST_SLEEP))
            return False
        finally:
            if eventfd:
                with self._lock:
                    self._sleepers.discard(eventfd)
                    eventfd.close()

    def close(self, reason: Error) -> None:
        self.run(self._close, reason)
        for held in list(self.held_arrays.values()):
            held.release()
        self.held_arrays.clear()
        _OPEN.discard(self)

    def _close(self, reason: Error) -> None:
        self.protocol.end_all(reason)
        self.protocol.lost, self.closed = reason, True
        self.carrier.close()

    def _close_after_fork(self) -> None:
        self._lock, self._sleepers = threading.RLock(), set()
        self._in_step, self.closed, self.protocol.serving_thread = False, True, None
        # Endings belong to the parent: they would write its signal page and wake its loops.
        self.protocol.drop_callbacks()
        self.protocol.end_all(
            Unavailable("this client belongs to the parent process; connect anew")
        )
        self.carrier.close_after_fork()


def _reentered() -> Reentered:
    return Reentered(
        "this call comes from a signal handler or a finalizer that has interrupted the client; "
        "there it can close, revoke and cancel, but not register, start or wait"
    )


def _after_fork() -> None:
    while _OPEN:
        _OPEN.pop()._close_after_fork()


os.register_at_fork(after_in_child=_after_fork)
