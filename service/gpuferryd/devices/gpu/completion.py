"""Turn a stream's progress into callbacks and futures on the loop."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import perf_counter

from gpuferry._shared.gpu.driver import Driver, DriverError, Event, Stream
from gpuferry.errors import DeviceError, Error
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import Done
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller
from gpuferryd.runtime.workers import Workers

_SLOW_SECONDS = 0.001
#: Twice as long as the largest copy that the loop waits for takes on a GPU with nothing else to do.
INLINE_SECONDS = 0.00003


class Context:
    """What the streams of one GPU share: its driver context, and a bounded pool of events.

    It lasts until the daemon exits. An error that loses the context ends the daemon.
    """

    #: The context that is current on the loop's thread.
    _current: "Context | None" = None

    def __init__(
        self,
        driver: Driver,
        ordinal: int,
        settings: Settings,
        poller: Poller,
        on_lost: Callable[[DeviceError], None],
    ) -> None:
        self.driver, self.ordinal, self.poller = driver, ordinal, poller
        self.max_poll, self._max_events = settings.max_poll, settings.max_events
        self._on_lost = on_lost
        self.events = 0
        self.streams: list[Completions] = []
        self._free: list[Event] = []
        #: Streams that are waiting for an event, in order.
        self._starved: dict[Completions, None] = {}

    def use(self) -> None:
        if Context._current is not self:
            self.driver.enter(self.ordinal)
            Context._current = self

    def make_event(self) -> None:
        self._free.append(self.driver.create_event(blocking=False))
        self.events += 1

    def take_event(self, taker: "Completions") -> Event | None:
        """None if all are in use; the taker is then told when one comes back."""
        if not self._free and self.events < self._max_events:
            try:
                self.make_event()
            except DriverError as error:
                # We can wait instead: the event that was made with the first stream comes back.
                if error.sticky:
                    raise
        if self._free:
            return self._free.pop()
        self._starved[taker] = None
        return None

    def give_event(self, event: Event) -> None:
        self._free.append(event)
        while self._starved and self._free:
            taker = next(iter(self._starved))
            del self._starved[taker]
            taker.mark()

    def note(self, error: DriverError) -> None:
        if error.sticky:
            self.lose(error)

    def lose(self, cause: DriverError) -> None:
        error = DeviceError(f"GPU {self.ordinal} has failed: {cause}")
        self._on_lost(error)
        for stream in self.streams:
            stream.fail(error)


class Completions:
    """A stream and its FIFO of events. One event stands for all work queued since the last.

    The loop polls the oldest event. Before the loop sleeps, `arm` has a thread wait for the stream
    and then write an eventfd. It owns that thread and that eventfd until the daemon exits.
    """

    def __init__(self, context: Context, stream: Stream) -> None:
        """Makes all that it takes to learn of work's end, so that none can be missing later."""
        self._context, self._driver, self._poller = context, context.driver, context.poller
        self.stream = stream
        #: Set when an event takes as long as a time slice.
        self.was_slow = False
        #: Each recorded event, with its callbacks and the time after which it counts as slow.
        self._marks: deque[tuple[Event, list[Done], float]] = deque()
        #: Callbacks for work that has been queued since the last event.
        self._unmarked: list[Done] = []
        self._armed = self._thread_has_context = False
        context.use()
        if not context.events:
            context.make_event()
        with ExitStack() as undo:
            self._alarm = self._driver.create_event(blocking=True)
            undo.callback(self._driver.destroy_event, self._alarm)
            self._spin_event = self._driver.create_event(blocking=False)
            undo.callback(self._driver.destroy_event, self._spin_event)
            self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            undo.callback(os.close, self._eventfd)
            self._thread = Workers("gpu-wake", 1)
            undo.pop_all()
        self._poller.loop.add_reader(self._eventfd, self._woken)
        context.streams.append(self)

    @property
    def pending(self) -> bool:
        return bool(self._marks or self._unmarked)

    def when_done(self, done: Done) -> None:
        """Call back once everything queued so far has finished."""
        self._unmarked.append(done)
        if not self._marks:
            self.mark()

    def finished(self) -> "asyncio.Future[None]":
        future = self._poller.loop.create_future()

        def resolve(error: Error | None) -> None:
            self._poller.expect_events()
            if error:
                future.set_exception(DeviceError(str(error)))
            else:
                future.set_result(None)

        self.when_done(resolve)
        return future

    def begin_inline_wait(self) -> None:
        """Mark the work that `finishes_within` is to wait for. Its context must be current."""
        self._driver.record(self._spin_event, self.stream)

    def finishes_within(self, seconds: float) -> bool:
        """Spin until that work is done, or the time is up."""
        driver, event = self._driver, self._spin_event
        until = perf_counter() + seconds
        while not driver.event_done(event):
            if perf_counter() > until:
                return False
        return True

    def mark(self) -> None:
        """Record an event behind the work that has none yet."""
        if not self._unmarked:
            return
        context = self._context
        try:
            context.use()
            event = context.take_event(self)
            if event is not None:
                self._driver.record(event, self.stream)
                self._marks.append((event, self._unmarked, perf_counter() + _SLOW_SECONDS))
                self._unmarked = []
                self._poller.watch(self)
        except DriverError as error:
            context.lose(error)  # With no event, nothing can show that the memory is quiet.

    def poll(self) -> bool:
        context, marks = self._context, self._marks
        for _ in range(context.max_poll):
            try:
                if not marks or not self._driver.event_done(marks[0][0]):
                    break
            except DriverError as error:
                context.lose(error)
                break
            event, callbacks, due = marks.popleft()
            if perf_counter() > due:
                self.was_slow = True
            _call_all(callbacks, None)
            context.give_event(event)
            self._poller.stay_awake()
        # Last, since a callback may have queued more work while earlier events were pending.
        if self._unmarked:
            self.mark()
        return bool(marks)

    def fail(self, error: Error) -> None:
        callbacks = [done for _, batch, _ in self._marks for done in batch] + self._unmarked
        self._marks.clear()
        self._unmarked = []
        _call_all(callbacks, error)

    def arm(self) -> None:
        # No wake-up can be lost: on a stream that has just finished, the alarm fires at once.
        if self._armed or not self._marks:
            return
        try:
            self._context.use()
            self._driver.record(self._alarm, self.stream)
        except DriverError as error:
            self._context.lose(error)
        else:
            self._armed = True
            self._thread.start(self._sleep)

    def _sleep(self) -> None:
        with suppress(DriverError):  # The loop meets the same error when it polls.
            if not self._thread_has_context:  # Only once, since each call queues for the GIL.
                self._driver.enter(self._context.ordinal)
                self._thread_has_context = True
            self._driver.sleep_until(self._alarm)
        os.eventfd_write(self._eventfd, 1)

    def _woken(self) -> None:
        os.eventfd_read(self._eventfd)
        self._armed = False
        self._poller.look()


def _call_all(callbacks: list[Done], error: Error | None) -> None:
    for done in callbacks:
        try:
            done(error)
        except Exception as problem:  # Other transfers still need to hear of their end.
            as_error(problem)
