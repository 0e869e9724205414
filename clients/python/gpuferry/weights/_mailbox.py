"""Carry messages between publishers and subscribers, as notifications."""

import threading
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import gpuferry
from gpuferry import Client, Error, InvalidRequest, Transfer, Unsupported
from gpuferry._shared.defaults import RECONNECT_SECONDS
from gpuferry.weights._buffers import LABEL
from gpuferry.weights._workers import Workers

Key = TypeVar("Key", bound=Hashable)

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
    """Owns a thread, until `close`. Sending waits neither for a receiver nor for a restart."""

    def __init__(self, ferry: Client) -> None:
        self._ferry, self._inbox, self._byte = ferry, ferry.allocate(1), ferry.allocate(1)
        self.token = self._inbox.share(read=False, write=True)
        # A put blocks while the daemon is away, so it is made on this thread.
        self._sender, self._lock = Workers("gpuferry-mailbox", 1), threading.Condition()
        #: Each message is its sender's whole state, so it replaces an earlier one that is unsent.
        self._unsent: dict[Key | None, tuple[str, bytes]] = {}
        #: The latest message to each receiver, until it is known to have arrived or failed.
        self._sent: dict[Key, Transfer | Error] = {}
        self._is_putting = False

    def send(self, key: Key | None, token: str, message: bytes) -> None:
        """`failures` names it by its key, if it has one."""
        with self._lock:
            self._unsent[key] = token, message
            if not self._is_putting:
                self._sender.submit(self._put_all)
                self._is_putting = True

    def _put_all(self) -> None:
        put = partial(self._ferry.put, timeout=_SEND_SECONDS, priority="high", label=LABEL)
        while unsent := self._take_unsent():
            for key, (token, message) in unsent.items():
                sent: Transfer | Error
                try:
                    sent = put(self._byte, token, notify=message)
                except Error as error:
                    sent = type(error)(str(error))
                if key is not None:
                    with self._lock:
                        self._sent[key] = sent

    def _take_unsent(self) -> dict[Key | None, tuple[str, bytes]]:
        with self._lock:
            unsent, self._unsent, self._is_putting = self._unsent, {}, bool(self._unsent)
            self._lock.notify_all()
            return unsent

    @property
    def is_sending(self) -> bool:
        return self._is_putting or bool(self._sent)

    def failures(self) -> dict[Key, Error]:
        failed = {}
        with self._lock:
            for key, sent in list(self._sent.items()):
                if isinstance(sent, Error):
                    failed[key] = sent
                elif not sent.done():
                    continue
                else:
                    try:
                        sent.wait()
                    except Error as error:
                        failed[key] = error
                del self._sent[key]
        return failed

    def finish_sending(self, seconds: float) -> None:
        with self._lock:
            is_sent = self._lock.wait_for(lambda: not self._is_putting, seconds)
        with suppress(Error, TimeoutError):
            self._ferry.flush(seconds * is_sent)

    def wake(self) -> None:
        """Make `receive` return."""
        self.send(None, self.token, b"wake")

    def close(self) -> None:
        """Close the client first, which ends any put."""
        self._sender.stop()

    def receive(self, timeout: float | None) -> list[bytes]:
        """All the messages that have arrived, once there is one. Raises if the client has ended."""
        try:
            messages = [self._inbox.receive(timeout), *self._ferry.notifications()]
        except TimeoutError:
            return []
        return [it for it in messages if it != b"wake"]
