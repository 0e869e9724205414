"""A thread that keeps streams and transfers going while the application is not calling us."""

import queue
import time
from functools import partial

from gpuferry._session.connection import Connection
from gpuferry._session.protocol import Pending
from gpuferry._session.threads import start_thread
from gpuferry._streams import signals
from gpuferry._streams.signals import Signal
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request, SignalEndRequest

_LONGEST_PAUSE = 0.008


class ProgressThread:
    """Started by the first need, asleep unless something is pending, and ended by `stop`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._waiting_to_start: dict[Pending, list[Signal]] = {}
        self._signals_to_give: set[Signal] = set()
        # Not a `threading.Event`, which an interruption can leave locked.
        self._work: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._started = False

    def start(self) -> None:
        """Call before either step below."""
        if not self._started:
            start_thread("gpuferry-progress", self._run)
            self._started = True

    def signal_end(self, transfer: Pending, signal: Signal, daemon_too: bool) -> None:
        """A step. Give a signal when a transfer ends, even if that is because the daemon dies."""
        self._signals_to_give.add(signal)
        transfer.on_end(partial(self._give, signal))
        self._wake()
        if daemon_too:  # It gives it sooner, and also while this process's GIL is taken.
            asked = SignalEndRequest(id=transfer.number, signal=pb.Signal(**signal._asdict()))
            self._connection.protocol.send_after(transfer, Request(signal_end=asked))

    def _give(self, signal: Signal) -> None:
        signals.page().give(signal)
        self._signals_to_give.discard(signal)

    def start_after(self, transfer: Pending, ready: list[Signal]) -> None:
        """A step. Watch signals on behalf of a daemon that cannot see the page."""
        self._waiting_to_start[transfer] = ready
        self._wake()

    def _wake(self) -> None:
        if self._work.empty():
            self._work.put(None)

    def stop(self) -> None:
        """Call once the connection is closed."""
        self._wake()

    def _run(self) -> None:
        connection = self._connection
        while not connection.protocol.lost:
            self._work.get()
            pause = 0.00005
            while self._waiting_to_start:
                time.sleep(pause)
                pause = min(1.2 * pause, _LONGEST_PAUSE)
                connection.run(self._start_ready, wake=False)
            connection.wait_until(lambda: self._waiting_to_start or not self._signals_to_give, None)
        self._wake()  # Two threads may have found it unstarted at once.

    def _start_ready(self) -> None:
        self._connection.pump()
        for transfer, ready in list(self._waiting_to_start.items()):
            if transfer.ended or all(map(signals.page().given, ready)):
                del self._waiting_to_start[transfer]
                start = Request(start=pb.StartRequest(id=transfer.number))
                self._connection.protocol.send_after(transfer, start)
