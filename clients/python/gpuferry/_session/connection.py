"""Drive the protocol over a carrier, from any number of threads and at any interruption.

There is no reader thread. Whichever thread is waiting reads the carrier itself, so in the usual
case an answer costs no switch between threads.

Python can raise an exception (Ctrl-C), or run a signal handler or a finalizer, between any two
calls. So the protocol changes only in *steps*: short functions that `Connection.run` calls under a
lock. That lock is written in C, so an interruption cannot leave it half taken. No step waits for
an answer. What an interruption does depends on where it lands:

- An exception inside a step may leave a message half sent, so it ends the client cleanly.
- A handler or a finalizer that runs inside a step cannot start another, and gets `Reentered`.
- Anywhere else, both are harmless.
"""

import ctypes
import io
import math
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

from gpuferry._memory.held import HeldArrays
from gpuferry._session.carriers.carrier import Carrier
from gpuferry._session.carriers.ring import Ring
from gpuferry._session.protocol import Pending, Protocol
from gpuferry._shared import compact
from gpuferry._shared.ring import (
    ANSWERS_WRITTEN,
    AWAITED,
    FINISHED,
    LAUNCHED,
    LAUNCHED_BYTES,
    LAUNCHED_ROUTE,
    LAUNCHED_VALUE,
    SOCKET_WRITES,
)
from gpuferry._shared.spinning import YIELD_EVERY
from gpuferry.errors import Error, Unavailable, Unsupported

T = TypeVar("T")

# Sleeping and waking take longer than a small transfer does, so short waits poll.
_SPIN_SECONDS = 0.002
# A hundred looks take some 4 us, which is too long if the daemon may be waiting for this core.
_LOOKS_AT_FLAG = range(100 if YIELD_EVERY else 1)
# `poll` cannot take a huge timeout, so a longer wait sleeps a day at a time.
_LONGEST_SLEEP = 86_400
# A thread that cannot open an eventfd cannot be woken by other threads, so it looks this often.
_SHORT_SLEEP = 0.01
# This lets go of the GIL, which Python 3.11's `os.sched_yield` does not.
_yield = ctypes.CDLL(None).sched_yield
_WAKE = (1).to_bytes(8, sys.byteorder)

# Every open connection, so that a forked child can close them. This also keeps registered arrays
# alive while a daemon may reach them, even if the application drops its client without closing it.
_OPEN: set["Connection"] = set()


class Reentered(Unsupported):
    """A signal handler or a finalizer has called the client from inside the client's own code."""


class Connection:
    """Lets many threads share one carrier and its protocol, and wait for what arrives.

    It owns both, and keeps registered arrays alive, until `close`. Change the protocol only in a
    step, which means through `run`.
    """

    def __init__(self, carrier: Carrier, kind: type[Protocol] = Protocol) -> None:
        self.carrier, self._fd = carrier, carrier.fileno()
        self.protocol = kind(carrier.send, carrier.send_compact)
        #: By region number: the arrays that must stay alive while the daemon can reach them.
        self.held_arrays: dict[int, HeldArrays] = {}
        self.closed = False
        #: This, `in_step`, `interrupted` and `put_off` are public only for `quick_send`.
        self.lock = threading.RLock()
        # `interrupted` is set for good once any step has raised an exception.
        self.in_step = self.interrupted = False
        #: The eventfd of each thread that sleeps.
        self._sleepers: set[io.FileIO] = set()
        self.put_off: deque[Callable[[], object]] = deque()
        _OPEN.add(self)

    def use_ring(self, ring: Ring) -> None:
        """Before the first transfer. The ring is held until `close`."""
        self.carrier.use_ring(ring)
        self.protocol.send_compact = ring.send

    def replace_carrier(self, carrier: Carrier) -> Carrier:
        """Returns the old one, which the caller now owns. Runs inside a step."""
        old, self.carrier, self._fd = self.carrier, carrier, carrier.fileno()
        self.protocol.send = carrier.send
        self.protocol.send_compact = carrier.ring.send if carrier.ring else carrier.send_compact
        self._wake_sleepers()
        return old

    def _release_ring(self) -> None:
        """Drop the protocol's reference, or a closed client would keep the ring mapped."""
        self.protocol.send_compact = self.carrier.send_compact

    def run(self, step: Callable[..., T], *arguments: Any, wake: bool = True) -> T:
        """Call `step(*arguments)` under the lock, and return its result.

        With `wake`, sleeping threads then check again what they are waiting for. Pass False if the
        step cannot change that, or wakes them itself.
        """
        # A step may wait for the serving thread to finish a copy. If a finalizer on that thread
        # waited for the lock in turn, the two would deadlock.
        if (serving := self.protocol.serving_thread) and serving.ident == threading.get_ident():
            raise _reentered()
        try:
            with self.lock:
                if self.in_step:
                    raise _reentered()
                try:
                    self.in_step = True
                    # Repeat the `abort` below, which may itself have been interrupted.
                    if self.interrupted:
                        self.carrier.abort()
                    result = step(*arguments)
                    if self._sleepers and wake:
                        self._wake_sleepers()
                    return result
                except BaseException:
                    # A message may be half sent, or missing from the protocol's tables. Somebody
                    # could then wait for ever, so end the client instead.
                    self.interrupted = True
                    self.carrier.abort()
                    raise
                finally:
                    self.in_step = False
        finally:
            if self.put_off:
                self.do_what_was_put_off()

    def do_what_was_put_off(self) -> None:
        while self.put_off and not self.in_step:
            try:
                work = self.put_off.popleft()
            except IndexError:  # Another thread has taken the last item.
                break
            work()

    def after_this_step(self, work: Callable[[], object]) -> None:
        """Call `work` once the current step has ended. For a caller that has got `Reentered`."""
        self.put_off.append(work)

    def _wake_sleepers(self) -> None:
        for sleeper in tuple(self._sleepers):
            sleeper.write(_WAKE)
        self._sleepers.clear()

    def pump(self, everything: bool = False) -> None:
        """Feed the protocol what has arrived, without blocking. Runs inside a step.

        A read that yields a single response has usually emptied the carrier, so this stops there
        and saves a system call. With `everything`, it reads until nothing is left.
        """
        protocol = self.protocol
        while not protocol.lost and (responses := self.carrier.receive()):
            for response in responses:
                protocol.feed(response)
            if self._sleepers:
                self._wake_sleepers()
            if len(responses) == 1 and not everything:
                return
        if protocol.lost and self.interrupted:
            # The first `end_all` may have been interrupted, leaving some waits unfinished.
            protocol.end_all(protocol.lost)

    def has_ended(self, pending: Pending) -> bool:
        """Read what has arrived, and say so. Never waits for the daemon."""
        with suppress(Reentered):
            self.run(self.pump, True, wake=False)
        return pending.ended

    def wait_for(self, pending: Pending, timeout: float | None) -> bool:
        """Wait for a call or a transfer, and return whether it ended in time.

        If the carrier allows it, this polls for a moment before it sleeps.
        """
        began, carrier = perf_counter(), self.carrier
        until = began + (_SPIN_SECONDS if timeout is None else min(timeout, _SPIN_SECONDS))
        if ring := carrier.ring:
            self._spin_on_ring(ring, pending, began, until)
        elif carrier.allows_spinning and not self.closed:
            self._spin_on_socket(pending, began, until)
        if pending.ended:
            return True
        left = None if timeout is None else timeout - (perf_counter() - began)
        return self.wait_until(lambda: pending.ended, left)

    def _spin_on_socket(self, pending: Pending, now: float, until: float) -> None:
        poll, yield_at = select.poll(), now + YIELD_EVERY
        poll.register(self._fd, select.POLLIN)
        while not pending.ended and (now := perf_counter()) < until:
            if poll.poll(0):
                self.run(self.pump, wake=False)
            elif now > yield_at:
                yield_at = now + YIELD_EVERY
                os.sched_yield()  # The daemon may be waiting for this core.

    def _spin_on_ring(self, ring: Ring, pending: Pending, now: float, until: float) -> None:
        """Reading answers takes a step, so it is left for the start of a wait, which has time."""
        words, number, protocol = ring.words, pending.number or -1, self.protocol
        # Callbacks need a step, so a transfer that has any must wait for its answer.
        words[AWAITED] = 0 if pending.callbacks else pending.number
        if words[ANSWERS_WRITTEN] != ring.answers_read:
            self.run(self._pump_ring, wake=False)
        # Reading the ring keeps the GIL, which a serving thread needs all the time.
        pause = 0.0 if protocol.serving_thread else YIELD_EVERY
        yield_at, seen, routes = now + pause, ring.answers_read, protocol.routes
        while not pending.ended and (now := perf_counter()) < until:
            if words[LAUNCHED] == number and _watch_flag(words, pending, routes):
                return
            if words[ANSWERS_WRITTEN] > seen:
                path, answered, nbytes, seconds, waited = ring.peek(seen)
                seen += 1
                if protocol.queued or pending.callbacks or path >= len(routes):
                    self.run(self._pump_ring, wake=False)
                elif answered == number:
                    pending.waited = waited
                    _finish_early(pending, nbytes, seconds, routes[path])
            elif words[SOCKET_WRITES] != ring.socket_writes:
                self.run(self.pump, wake=False)
            elif now > yield_at:
                # Nothing in the ring tells of the rest of a large answer, or of the daemon's death.
                # A transfer that has been launched can leave those until the spin is over.
                if words[LAUNCHED] != number and self._readable():
                    self.run(self.pump, wake=False)
                _yield()  # The daemon may be waiting for this core, or a thread for the GIL.
                yield_at = now + pause
        if not pending.ended:
            words[AWAITED] = 0

    def _readable(self) -> bool:
        poll = select.poll()
        poll.register(self._fd, select.POLLIN)
        return bool(poll.poll(0))

    def _pump_ring(self) -> None:
        """`pump` with no look at the socket. Runs inside a step."""
        if (ring := self.carrier.ring) and not self.protocol.lost:
            for response in ring.read():
                self.protocol.feed(response)
            if self._sleepers:
                self._wake_sleepers()

    def wait_until(self, ready: Callable[[], object], timeout: float | None) -> bool:
        """Sleep until `ready()` is true, and return whether it is. `ready` runs inside a step.

        The wait also ends when the timeout passes or the client ends.
        """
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
        """Read the carrier and return `ready()`. Runs inside a step.

        `sleeper` is signed up for waking first. So no news can slip in between the check and the
        sleep, and if this read uses up the daemon's one doorbell, the sleep ends at once.
        """
        if sleeper:
            self._sleepers.add(sleeper)
            if ring := self.carrier.ring:
                ring.about_to_sleep()
        self.pump()
        return bool(ready())

    def _sleep(self, ready: Callable[[], object], seconds: float) -> bool:
        """Return True if `ready()` already. Otherwise sleep until there may be news."""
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
                with self.lock:
                    self._sleepers.discard(eventfd)
                    eventfd.close()

    def close(self, reason: Error) -> None:
        """Fail all that is pending with `reason`, close the carrier and release the arrays."""
        self.run(self._close, reason)
        for held in list(self.held_arrays.values()):
            held.release()
        self.held_arrays.clear()
        _OPEN.discard(self)

    def _close(self, reason: Error) -> None:
        self.protocol.end_all(reason)
        self.protocol.lost, self.closed = reason, True
        self._release_ring()
        self.carrier.close()

    def _close_after_fork(self) -> None:
        """In a forked child, end the inherited client without disturbing the parent's."""
        # Only the forking thread exists here, so a lock that another one held would never be free.
        self.lock, self._sleepers = threading.RLock(), set()
        self.in_step, self.closed, self.protocol.serving_thread = False, True, None
        # The callbacks are the parent's: they would write its signal page and wake its event loops.
        self.protocol.drop_callbacks()
        self.protocol.end_all(
            Unavailable("this client belongs to the parent process; connect anew")
        )
        self._release_ring()
        self.carrier.close_after_fork()


def _watch_flag(words: memoryview, transfer: Pending, routes: list[compact.Route]) -> bool:
    """Whether the flag reports a transfer's success within a moment."""
    value, nbytes, path = words[LAUNCHED_VALUE], words[LAUNCHED_BYTES], words[LAUNCHED_ROUTE]
    # If the daemon has gone on to another transfer, those figures may be that one's.
    if not value or words[LAUNCHED] != transfer.number or path >= len(routes) or transfer.callbacks:
        return False
    (transport, way, staged, reason), sent = routes[path], transfer.sent
    for _ in _LOOKS_AT_FLAG:
        if words[FINISHED] == value:
            receipt = nbytes, perf_counter() - sent, transport, staged, reason, way
            if not transfer.ended:  # As in `_finish_early`, whose call would show in the latency.
                transfer.value, transfer.ended = receipt, True
            return True
    return False


def _finish_early(transfer: Pending, nbytes: int, seconds: float, route: compact.Route) -> None:
    """Note a transfer's success with no step.

    It stays in the protocol's table until its answer is read, which then changes nothing.
    """
    transport, path, staged, reason = route
    if not transfer.ended:
        transfer.value, transfer.ended = (nbytes, seconds, transport, staged, reason, path), True


def _reentered() -> Reentered:
    return Reentered(
        "this call comes from a signal handler or a finalizer that has interrupted the client; "
        "there it can close, revoke and cancel, but not register, start or wait"
    )


def _after_fork() -> None:
    while _OPEN:
        _OPEN.pop()._close_after_fork()


os.register_at_fork(after_in_child=_after_fork)
