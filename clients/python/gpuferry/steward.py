"""A thread that keeps streams and transfers going while the application is not calling us."""

import threading
import time
from functools import partial

from gpuferry import signals
from gpuferry.connection import Connection
from gpuferry.protocol import Pending
from gpuferry.signals import Signal
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request, SignalEndRequest

_LONGEST_PAUSE = 0.008


class Steward:
    """Started by the first need, and asleep unless something is pending."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._held: dict[Pending, list[Signal]] = {}
        self._watched = 0
        self._work = threading.Event()
        self._thread: threading.Thread | None = None

    def signal_end(self, transfer: Pending, signal: Signal) -> None:
        """Give a signal when a transfer ends, even if that is because the daemon dies."""
        with self._connection as protocol:
            if self._connection.carrier.passes_descriptors and not protocol.server:
                # The daemon gives it sooner, and also while this process's GIL is taken. But it
                # does not know when our own thread has stopped copying.
                asked = SignalEndRequest(id=transfer.number, signal=pb.Signal(**signal._asdict()))
                protocol.follow(transfer, Request(signal_end=asked))
            self._watched += 1
            transfer.on_end(partial(self._ended, signal))
            self._wake()

    def _ended(self, signal: Signal) -> None:
        signals.page().give(signal)
        self._watched -= 1

    def start_after(self, transfer: Pending, ready: list[Signal]) -> None:
        """Watch signals on behalf of a daemon that cannot see the page."""
        with self._connection:
            self._held[transfer] = ready
            self._wake()

    def _wake(self) -> None:
        self._work.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="gpuferry-steward", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """Call once the connection is closed."""
        self._work.set()

    def _run(self) -> None:
        connection = self._connection
        while not connection.protocol.lost:
            self._work.wait()
            self._work.clear()
            pause = 0.00005
            while self._held:
                time.sleep(pause)
                pause = min(1.2 * pause, _LONGEST_PAUSE)
                self._start_ready()
            connection.wait_until(lambda: self._held or not self._watched, None)

    def _start_ready(self) -> None:
        with self._connection as protocol:
            self._connection.pump()
            for transfer, ready in list(self._held.items()):
                if transfer.ended or all(map(signals.page().given, ready)):
                    del self._held[transfer]
                    protocol.follow(transfer, Request(start=pb.StartRequest(id=transfer.number)))
