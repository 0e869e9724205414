"""The interface between a connection and whatever carries its messages to the daemon."""

import socket
from collections.abc import Callable, Sequence
from typing import Protocol

from gpuferry import errors
from gpuferry._session.carriers.ring import Ring
from gpuferry._shared.compact import Bytes
from gpuferry.errors import Unavailable
from gpuferry.v1.ferry_pb2 import AttachResponse
from gpuferry.v1.local_pb2 import Request, Response

#: The calls that must not be made again if they may have had their effect.
AT_MOST_ONCE = "notify", "drop"
#: Why a client has ended after `Carrier.abort`.
ABORTED = "the client ended, since it was interrupted inside a message"


def farewell(reason: str, exiting: bool = False) -> Response:
    """What a carrier reports in place of the daemon's own last word."""
    error = errors.encode(Unavailable(reason))
    return Response(news=AttachResponse(farewell=error, exiting=exiting))


class Carrier(Protocol):
    """Carries one client's requests to the daemon, and its responses back.

    A carrier owns its socket or channel until `close`. Sending and receiving never block on a
    living daemon, and calls take effect there in the order in which they were sent.

    The attributes state what a carrier can do. Code above it tests the one that it depends on,
    and never the carrier's class.
    """

    #: `send` can pass file descriptors, which is how host memory and chunked GPU memory are shared.
    passes_descriptors: bool
    #: `send_compact` works, so a plain transfer need not be encoded as a protobuf message.
    takes_compact_frames: bool
    #: The daemon maps this process's signal page, so it can wait for signals and give them itself.
    #: Otherwise the client's progress thread does both on its behalf.
    shares_signal_page: bool
    #: A waiting thread may poll `fileno` in a busy loop for a moment before it sleeps. False if
    #: responses are delivered by other Python threads, which that loop would keep from the GIL.
    allows_spinning: bool
    #: `dial` works, so a serving thread can copy memory that has no handle for the daemon.
    supports_serving: bool
    #: The daemon is on this machine, so it can open the IPC handles of this process's GPU memory.
    same_machine: bool
    #: The ring that it uses beside its socket, once the session has given it one. Answers then
    #: make `fileno` readable only after `Ring.about_to_sleep`.
    ring: Ring | None

    def fileno(self) -> int:
        """A descriptor that is readable when `receive` has something to return."""

    def has_unsent(self) -> bool:
        """Whether bytes are waiting to be sent.

        If so, also call `receive` when `fileno` becomes writable, since `receive` sends them.
        """

    def send(self, request: Request, descriptors: Sequence[int]) -> None:
        """Send a request, or queue it. The caller still owns the descriptors."""

    def send_compact(self, frame: bytes, rest: Sequence[Bytes] = ()) -> bool:
        """Send a compact frame, less its length, or queue it. Only if `takes_compact_frames`.

        Returns False, having done nothing, for a long one that there is no room for.
        """

    def use_ring(self, ring: Ring) -> None:
        """Take over a ring that the daemon has mapped. Only if `takes_compact_frames`."""

    def receive(self) -> Sequence[Response | bytes]:
        """The responses that have arrived, each parsed or still as the bytes of its frame.

        Losing the daemon raises nothing. It is reported as a farewell, the message with which the
        daemon itself ends a client.
        """

    def dial(self, timeout: float) -> socket.socket:
        """Open another connection to the daemon, for the caller to own.

        Only if `supports_serving`.
        """

    def departure(self) -> Callable[[], object]:
        """What sleeps until the daemon begins to exit, dies, or ends this client.

        Only once, for a client that has attached with an identity. Call the result once too, on
        any thread: it needs no lock, and takes nothing from `receive`.
        """

    def abort(self) -> None:
        """Have the daemon end the client, because a message may have been half sent or dropped.

        `receive` reports a farewell once the daemon has stopped touching the client's memory.
        """

    def call_out_of_band(self, request: Request, secret: str, timeout: float) -> bytes:
        """Make one blocking call on a new connection, as the client that `secret` identifies.

        This touches none of the carrier's state, so it is safe in a signal handler or a finalizer
        that has interrupted another of the carrier's methods.
        """

    def confirm_ended(self) -> bool:
        """Whether the daemon has ended this client, and so no longer touches its memory.

        Call it after `call_out_of_band` has raised `Unavailable`, which alone does not prove that.
        It may block for a few seconds.
        """

    def close(self) -> None:
        """Close the connection. Calling this again is harmless."""

    def close_after_fork(self) -> None:
        """In a forked child, drop the inherited connection without disturbing the parent's use."""
