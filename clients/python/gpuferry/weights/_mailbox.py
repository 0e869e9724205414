"""Carry messages between publishers and subscribers, as notifications."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

import gpuferry
from gpuferry import Client, Error, InvalidRequest, Transfer, Unsupported
from gpuferry.weights._buffers import LABEL

Key = TypeVar("Key", bound=Hashable)

#: How long to wait for the successor of a daemon that has gone.
RECONNECT_SECONDS = 60
_SEND_SECONDS = 10


def own_client(ferry: object, role: str) -> Client:
    """With a client of its own, this layer takes none of its caller's notifications."""
    if not isinstance(target := getattr(ferry, "target", None), str):
        raise InvalidRequest(f"ferry: must be a Client, not {type(ferry).__name__}")
    if "://" in target:
        raise Unsupported(
            "weights lie in memory that is shared by descriptor, which gRPC cannot carry; "
            "connect to the daemon's run directory instead"
        )
    return gpuferry.connect(target, reconnect=RECONNECT_SECONDS, name=f"weights {role}")


class Mailbox(Generic[Key]):
    """It lasts as long as its client. Sending never waits, so a frozen receiver holds up nobody."""

    def __init__(self, ferry: Client) -> None:
        self._ferry, self._inbox, self._byte = ferry, ferry.allocate(1), ferry.allocate(1)
        self.token = self._inbox.share(read=False, write=True)
        #: The latest message to each receiver, until it is known to have arrived or failed.
        self.sending: dict[Key, Transfer] = {}

    def send(self, key: Key, token: str, message: bytes) -> None:
        self.sending[key] = self._ferry.put(
            self._byte, token, notify=message, timeout=_SEND_SECONDS, priority="high", label=LABEL
        )

    def failures(self) -> dict[Key, Error]:
        failed = {}
        for key in [key for key, transfer in self.sending.items() if transfer.done()]:
            try:
                self.sending.pop(key).wait()
            except Error as error:
                failed[key] = error
        return failed

    def finish_sending(self, seconds: float) -> None:
        with suppress(Error, TimeoutError):
            self._ferry.flush(seconds)

    def wake(self) -> None:
        """Make `receive` return."""
        with suppress(Error):
            self._ferry.put(self._byte, self._inbox, notify=b"wake", label=LABEL)

    def receive(self, timeout: float | None) -> list[bytes]:
        """All the messages that have arrived, once there is one. Raises if the client has ended."""
        try:
            messages = [self._inbox.receive(timeout), *self._ferry.notifications()]
        except TimeoutError:
            return []
        return [it for it in messages if it != b"wake"]
