"""Keep streams and transfers moving while the application makes no calls to the client."""

import queue
import time
from functools import partial

from gpuferry._session.connection import Connection
from gpuferry._session.protocol import Pending
from gpuferry._streams import signals
from gpuferry._streams.signals import Signal
from gpuferry._threads import start_thread
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request, SignalEndRequest

_LONGEST_PAUSE = 0.008


class ProgressThread:
    """A thread that reads the connection and watches signals when nobody else may be doing so.

    It has two jobs. It gives the signal for which a stream is waiting when a transfer ends. And if
    the daemon cannot see the signal page, it tells the daemon when a transfer's signals have been
    given.

    The thread is started on first need and sleeps while it has no job. It exits once the client has
    ended and `stop` has been called.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        #: Transfers that the daemon holds back until we send Start, each with its signals.
        self._waiting_to_start: dict[Pending, list[Signal]] = {}
        #: Signals for which streams are waiting, and whose transfers have not ended.
        self._signals_to_give: set[Signal] = set()
        # Wakes the thread. It is not a `threading.Event`, which an interruption can leave locked.
        self._work: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._started = False

    def start(self) -> None:
        """Start the thread if need be. Call it before `signal_end` or `start_after`.

        Call it outside a step, since it may fail, and an exception in a step ends the client.
        """
        if not self._started:
            start_thread("gpuferry-progress", self._run)
            self._started = True

    def signal_end(self, transfer: Pending, signal: Signal, daemon_too: bool) -> None:
        """Give a signal when a transfer ends, even if the daemon dies. Runs inside a step.

        With `daemon_too`, the daemon is asked to give it as well. The daemon does so sooner, and
        does not need this process's GIL.
        """
        self._signals_to_give.add(signal)
        transfer.on_end(partial(self._give, signal))
        self._wake()
        if daemon_too:
            asked = SignalEndRequest(id=transfer.number, signal=pb.Signal(**signal._asdict()))
            self._connection.protocol.send_after(transfer, Request(signal_end=asked))

    def _give(self, signal: Signal) -> None:
        signals.page().give(signal)
        self._signals_to_give.discard(signal)

    def start_after(self, transfer: Pending, ready: list[Signal]) -> None:
        """Send Start for a held transfer once these signals are given. Runs inside a step."""
        self._waiting_to_start[transfer] = ready
        self._wake()

    def _wake(self) -> None:
        if self._work.empty():
            self._work.put(None)

    def stop(self) -> None:
        """Wake the thread so that it exits. Call this once the connection is closed."""
        self._wake()

    def _run(self) -> None:
        connection = self._connection
        while not connection.protocol.lost:
            self._work.get()
            pause = 0.00005
            # A GPU's write to the signal page wakes nobody, so poll, ever more slowly.
            while self._waiting_to_start:
                time.sleep(pause)
                pause = min(1.2 * pause, _LONGEST_PAUSE)
                connection.run(self._start_ready, wake=False)
            connection.wait_until(lambda: self._waiting_to_start or not self._signals_to_give, None)
        # Two callers of `start` may each have started a thread, so pass the wake-up on.
        self._wake()

    def _start_ready(self) -> None:
        self._connection.pump()
        for transfer, ready in list(self._waiting_to_start.items()):
            if transfer.ended or all(map(signals.page().given, ready)):
                del self._waiting_to_start[transfer]
                start = Request(start=pb.StartRequest(id=transfer.number))
                self._connection.protocol.send_after(transfer, start)
