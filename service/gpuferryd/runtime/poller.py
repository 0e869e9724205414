"""How the loop waits for what has no descriptor: it polls GPUs, and has threads block for it."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from time import perf_counter
from typing import Any, Protocol, TypeVar

from gpuferry._shared.spinning import YIELD_EVERY
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.workers import Workers

T = TypeVar("T")

_HURRY_SECONDS = 0.00002
# A client that starts one transfer after another seldom takes longer from a flag to its request.
_SPARE_SECONDS = 0.00005
# Long enough for a round trip between nodes, and about as long as a sleeping loop takes to wake.
_ALONE_SECONDS = 0.0002


class Pollable(Protocol):
    """Something to be asked until it is done, such as a GPU stream."""

    def poll(self) -> bool:
        """Resolve what has finished. Returns whether anything is pending, new work included."""

    def arm(self) -> None:
        """Arrange for `Poller.look` to be called when something may have finished."""


class Spin:
    """One input's time to poll. It owns nothing.

    Waking up takes ten times as long as a small transfer. So an input that has just slept through a
    short pause, such as an engine's step, is polled through the next. A long pause undoes that.
    """

    def __init__(self, shortest: float, longest: float) -> None:
        self._seconds = self._shortest = shortest
        # With few cores, or with spinning turned off, a longer spin would cost more than it saves.
        self._longest = longest if YIELD_EVERY and shortest else 0.0
        #: When polling is to stop, by `perf_counter`.
        self.until = self._heard = 0.0

    def renew(self) -> float:
        """There has been news. Returns the new `until`."""
        now = perf_counter()
        if now > self.until:
            pause = now - self._heard
            longer = min(2 * pause, self._longest) if pause < self._longest else 0.0
            self._seconds = max(self._shortest, longer)
        self._heard, self.until = now, now + self._seconds
        return self.until


class Poller:
    """Polls its sources between turns of the loop, and arms them before the loop sleeps.

    It also owns the daemon's background tasks and its threads for blocking calls. All of that lasts
    until the process exits.
    """

    def __init__(self, spin_seconds: float) -> None:
        self.loop = asyncio.get_running_loop()
        self._spin, self._spare = spin_seconds, min(spin_seconds, _SPARE_SECONDS)
        self._alone = min(spin_seconds, _ALONE_SECONDS)
        self._until = self._yield_at = self._events_until = self._inputs_until = 0.0
        self._scheduled = self._lull = False
        self._threads = 0
        self._tasks: set[asyncio.Task[Any]] = set()
        self._sources: dict[Pollable, None] = {}
        #: Clients' rings and links' eager sockets, which bring new work rather than finish old.
        self._inputs: dict[Pollable, None] = {}
        self._deferred: list[Callable[[], None]] = []
        # Mapping and pinning many gigabytes takes seconds, so there are threads to spare.
        self._workers = Workers("blocking", min(32, len(os.sched_getaffinity(0)) + 4))

    def watch(self, source: Pollable) -> None:
        """Poll a source until it has nothing pending."""
        self._sources[source] = None
        self.stay_awake()

    def watch_input(self, source: Pollable, until: float) -> None:
        """Poll a ring or a socket until it goes to sleep, and keep the loop awake `until` then."""
        self._inputs[source] = None
        if until > self._inputs_until:
            self._inputs_until = until
        if not self._scheduled:
            self.look()

    def time_to_spare(self) -> float:
        """How long a ring may spin for its client's next request. 0 if another input is busy."""
        return self._spare if len(self._inputs) == 1 else 0.0

    def time_alone(self) -> float:
        """How long a ring may go on without the loop, through several transfers or a round trip.

        0 unless the daemon has no other work of any kind.
        """
        busy = len(self._inputs) != 1 or self._sources or self._threads or self._deferred
        return 0.0 if busy or perf_counter() < self._events_until else self._alone

    def expect_events(self) -> None:
        """A socket or a task is likely to need the loop soon, so give it a turn after each pass."""
        self._events_until = perf_counter() + self._spin

    def expect_lull(self) -> None:
        """Nothing is likely for a network's round trip, so a turn of the loop delays nobody now."""
        self._lull = True

    def stay_awake(self) -> None:
        """Keep spinning for `spin_seconds`, since more work is likely and waking up is slow."""
        now = perf_counter()
        self._until, self._yield_at = now + self._spin, now + YIELD_EVERY
        if not self._scheduled:
            self.look()

    def hurry(self) -> None:
        """Poll at once for as long as a small copy takes, which is only a few turns of the loop."""
        if len(self._sources) == 1 and not self._threads:
            (source,) = self._sources
            until = perf_counter() + min(self._spin, _HURRY_SECONDS)
            while source.poll():
                if perf_counter() > until:
                    break
            else:
                del self._sources[source]
        self.expect_events()
        self.stay_awake()

    def look(self) -> None:
        """Make one more pass, without spinning for it."""
        if not self._scheduled:
            self._scheduled = True
            self.loop.call_soon(self._pass)

    def defer(self, callback: Callable[[], None]) -> None:
        """Call back at the end of the next pass, so that many results leave in one write."""
        self._deferred.append(callback)
        self.look()

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """A task that runs to its end even if nobody is left to await it."""
        self._tasks.add(task := self.loop.create_task(work))
        task.add_done_callback(self._forget)
        self.expect_events()
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if error := None if task.cancelled() else task.exception():
            as_error(error)  # This logs it if it is a bug, since nobody may be awaiting the task.

    def in_thread(
        self, work: Callable[[], T], workers: Workers | None = None
    ) -> "asyncio.Future[T]":
        """Run blocking work. The loop does not spin meanwhile, or the thread would lack the GIL."""
        future = (workers or self._workers).run(work)
        self._threads += 1
        future.add_done_callback(self._thread_done)
        return future

    def _thread_done(self, _: object) -> None:
        self._threads -= 1

    def _pass(self) -> None:
        try:
            self._poll()
            if not self._deferred and perf_counter() > self._yield_at:
                os.sched_yield()  # The client that we wait for may share this core.
                self._yield_at = perf_counter() + YIELD_EVERY
            while self._deferred:
                self._deferred.pop()()
        finally:
            awake = perf_counter() < max(self._until, self._inputs_until if self._inputs else 0.0)
            if (awake and not self._threads) or self._deferred:
                self.loop.call_soon(self._pass)
            else:
                self._scheduled = False
                inputs, self._inputs = self._inputs, {}
                for source in *inputs, *self._sources:
                    source.arm()

    def _poll(self) -> None:
        """Poll everything once, or for a moment if only inputs and GPUs have been busy lately.

        A turn of the loop makes a system call, which would be a good part of a small transfer.
        """
        sources, inputs, began = self._sources, self._inputs, perf_counter()
        until, latest, heard = began + YIELD_EVERY, began + 2 * YIELD_EVERY, self._inputs_until
        self._lull = False  # If there was one, the loop has just had its turn.
        while True:
            for source in tuple(inputs):
                if not source.poll():
                    del inputs[source]
            if sources:
                for source in tuple(sources):
                    if not source.poll():
                        del sources[source]
                        heard = 0.0
            now = perf_counter()
            if heard != self._inputs_until:
                # Something has ended or been served, and whoever waited is about to ask for more.
                heard, until = self._inputs_until, min(latest, max(until, now + _HURRY_SECONDS))
                if self._lull:
                    self._lull, until = False, began + YIELD_EVERY / 2
            if not (inputs and self._events_until < now < until):
                return
            if self._deferred or self._threads:
                return
