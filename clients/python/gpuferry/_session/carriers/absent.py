"""Stand in for the carrier while a client waits for a new daemon."""

import os
import socket
from collections.abc import Callable, Sequence

from gpuferry._session.carriers.carrier import ABORTED, Carrier, farewell
from gpuferry._session.carriers.ring import Ring
from gpuferry._shared.compact import Bytes
from gpuferry.errors import Unavailable
from gpuferry.v1.local_pb2 import Request, Response

RESTARTING = "the daemon is restarting"


class AbsentCarrier:
    """A `Carrier` that drops what it is sent, and receives nothing unless it is aborted.

    It owns an eventfd, for waiting threads to sleep on, until `close`.
    """

    allows_spinning = False
    ring: Ring | None = None

    def __init__(self, like: Carrier) -> None:
        """It claims to do what `like` does, since the next daemon's carrier will."""
        self.passes_descriptors = like.passes_descriptors
        self.takes_compact_frames = like.takes_compact_frames
        self.shares_signal_page = like.shares_signal_page
        self.supports_serving, self.same_machine = like.supports_serving, like.same_machine
        self._eventfd, self._aborted = os.eventfd(0, os.EFD_CLOEXEC), False

    def fileno(self) -> int:
        return self._eventfd

    def has_unsent(self) -> bool:
        return False

    def send(self, request: Request, descriptors: Sequence[int]) -> None:
        pass

    def send_compact(self, frame: bytes, rest: Sequence[Bytes] = ()) -> bool:
        return False

    def use_ring(self, ring: Ring) -> None:
        raise Unavailable(RESTARTING)

    def receive(self) -> list[Response]:
        return [farewell(ABORTED)] if self._aborted else []

    def dial(self, timeout: float) -> socket.socket:
        raise Unavailable(RESTARTING)

    def departure(self) -> Callable[[], object]:
        return lambda: None

    def abort(self) -> None:
        self._aborted = True
        if self._eventfd >= 0:
            os.eventfd_write(self._eventfd, 1)

    def call_out_of_band(self, request: Request, secret: str, timeout: float) -> bytes:
        raise Unavailable(RESTARTING)

    def confirm_ended(self) -> bool:
        return True

    def close(self) -> None:
        eventfd, self._eventfd = self._eventfd, -1
        if eventfd >= 0:
            os.close(eventfd)

    close_after_fork = close
