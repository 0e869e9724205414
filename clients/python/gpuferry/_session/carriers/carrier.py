"""What a connection needs from a carrier."""

from collections.abc import Sequence
from typing import Protocol

from gpuferry.v1.local_pb2 import Request, Response


class Carrier(Protocol):
    """Never waits for a living daemon. Calls take effect there in the order of sending."""

    passes_descriptors: bool
    #: The daemon is on this machine, so it can open handles.
    same_machine: bool

    def fileno(self) -> int:
        """Readable when `receive` has something."""

    def has_unsent(self) -> bool:
        """Whether `receive` should also be called when the descriptor becomes writable."""

    def send(self, request: Request, descriptors: Sequence[int]) -> None: ...
    def send_compact(self, frame: bytes) -> None:
        """Only a carrier that passes descriptors takes these."""

    def receive(self) -> Sequence[Response | bytes]:
        """What has arrived, perhaps still serialized. A lost daemon arrives as a farewell."""

    def abort(self) -> None:
        """A message may have been torn or dropped. Have the daemon end the client."""

    def call_out_of_band(self, request: Request, secret: str, timeout: float) -> bytes:
        """Make one call on a new connection, touching none of this carrier's state."""

    def confirm_ended(self) -> bool:
        """After a call aside was `Unavailable`: whether the client's memory is quiet."""

    def close(self) -> None:
        """May be repeated."""

    def close_after_fork(self) -> None:
        """Let go of a connection inherited by fork, without a word to the daemon."""
