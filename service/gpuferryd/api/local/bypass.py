"""Let a feature carry a connection's frames and successes by another way than its socket."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from gpuferry.errors import Error
from gpuferryd.api.frame_kinds import Unpack
from gpuferryd.core.transfers.about import About
from gpuferryd.core.transfers.shortcuts import Template
from gpuferryd.core.transfers.transfer import Route, Transfer


class Reader(NamedTuple):
    """What a bypass needs from its connection."""

    #: Each takes one frame. An exception from either goes to `end`.
    serve_compact: Callable[[Any], None]
    serve_protobuf: Callable[[bytes], None]
    #: Calls `Bypass.serve_next` for as long as is fair to other clients, and then `Bypass.wake`.
    serve_turn: Callable[[], None]
    #: Wakes the client through the socket.
    ring_doorbell: Callable[[], None]
    end: Callable[[Error], None]


class Bypass(Protocol):
    """A connection has at most one. Its requests and the socket's take effect in the order sent."""

    #: The low 32 bits of the number of frames that have been served from the socket. None while
    #: the connection is paused, when the bypass must serve nothing by itself.
    socket_frames: int | None
    #: A `Transfer.flag` for a client that waits for each transfer, or 0.
    flag: int

    def serve_next(self) -> bool:
        """Serve the next request, unless there is none or it must follow a frame on the socket."""

    def report_last(self) -> None:
        """Do any bookkeeping that has been put off, since a frame on the socket may need it."""

    def wake(self) -> None:
        """The client has been heard from, and may soon be again."""

    def launched(self, transfer: Transfer) -> None:
        """A compact frame's transfer is running."""

    def keep_frame(self, transfer: Transfer) -> None:
        """Leave the frame that is being served where it is, until its transfer ends."""

    def answer(self, route: Route, number: int, nbytes: int, seconds: float, waited: float) -> bool:
        """Report a transfer's success, or return False if that has to go by the socket."""

    def note_socket_write(self) -> None:
        """The client has something to read there."""

    def add_template(
        self, description: bytes, size: int, unpack: Unpack, template: Template, about: About
    ) -> None:
        """Frames of this description and size now have a template, which it may start itself."""

    def remove_template(self, description: bytes, size: int, template: Template) -> None: ...

    def close(self) -> None: ...
