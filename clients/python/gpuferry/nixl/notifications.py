"""Send and receive notifications of any length, in order."""

import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import gpuferry
from gpuferry.nixl.errors import translate, translated

#: The daemon's default max_notification_bytes. vLLM's heartbeats and block lists can be longer, and
#: are then sent in fragments.
LONGEST = 65_536
#: A fragment's header: a null byte, the message's nonce, whether it is the first, and whether the
#: last. A whole notification begins with its sender's name, and so never with a null.
_FRAGMENT = struct.Struct("x8s??")
_PATIENCE_SECONDS, _PAUSE_SECONDS = 60, 0.002


def fragments(payload: bytes) -> list[bytes]:
    if len(payload) <= LONGEST:
        return [payload]
    nonce, starts = os.urandom(8), range(0, len(payload), LONGEST - _FRAGMENT.size)
    return [
        _FRAGMENT.pack(nonce, at == 0, at == starts[-1]) + payload[at : at + starts.step]
        for at in starts
    ]


def is_full(error: Exception) -> bool:
    """Whether a notification was refused because its receiver has too many unread ones."""
    return isinstance(error, gpuferry.LimitExceeded) and "unread" in str(error)


def once_there_is_room(start: Callable[[], gpuferry.Transfer]) -> gpuferry.Receipt:
    """Run a transfer, and again while its receiver's progress thread has yet to make room."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return start().wait()
        except gpuferry.LimitExceeded as error:
            if not is_full(error) or time.monotonic() > deadline:
                raise
        time.sleep(_PAUSE_SECONDS)


class Inbox:
    """Holds an agent's notifications until they are taken. As in NIXL, there is no limit."""

    def __init__(self, client: gpuferry.Client) -> None:
        self._client, self._lock = client, threading.RLock()
        self._news: dict[str, list[bytes]] = {}
        self._begun: dict[bytes, list[bytes]] = {}

    def collect(self) -> bool:
        """Take what has arrived from the client, which makes room. Returns whether any had."""
        with self._lock:
            payloads = self._client.notifications()
            for payload in filter(None, map(self._whole, payloads)):
                name, _, note = payload.partition(b"\0")
                self._news.setdefault(name.decode(errors="replace"), []).append(note)
        return bool(payloads)

    def take(self) -> dict[str, list[bytes]]:
        """The notifications that have arrived whole since the last call, by their sender's name."""
        with self._lock:
            try:
                self.collect()
            except gpuferry.Error as error:
                if not self._news:
                    raise translate(error) from error
            news, self._news = self._news, {}
        return news

    def _whole(self, payload: bytes) -> bytes | None:
        """The notification that this payload is or completes, or None if fragments are missing."""
        if len(payload) < _FRAGMENT.size or payload[0]:
            return payload
        nonce, first, last = _FRAGMENT.unpack_from(payload)
        if first:
            self._begun[nonce] = []
        self._begun.get(nonce, []).append(payload[_FRAGMENT.size :])
        return b"".join(self._begun.pop(nonce, [])) if last else None


class _Queue:
    """The notifications to one mailbox that are not yet known to have arrived."""

    def __init__(self) -> None:
        self.payloads: deque[bytes] = deque()
        #: One for each payload, each to start after the one before. None are left once one fails.
        self.transfers: deque[gpuferry.Transfer] = deque()
        #: After a failure, this sends the payloads one at a time.
        self.resending: threading.Thread | None = None


class Outbox:
    """Sends an agent's notifications. Those to a peer still go once the peer has been removed."""

    def __init__(self, client: gpuferry.Client, name: str, mailbox: gpuferry.Region) -> None:
        self._client, self._mailbox, self._lock = client, mailbox, threading.RLock()
        #: A notification has this in front, which tells the receiver who sent it.
        self.signature = name.encode() + b"\0"
        #: Both by the token of the receiver's mailbox.
        self._queues: dict[str, _Queue] = {}
        self.failures: dict[str, gpuferry.Error] = {}

    def start(
        self, token: str, payload: bytes, after: Sequence[gpuferry.Transfer] = ()
    ) -> gpuferry.Transfer:
        # Both regions are empty, so this put carries only the notification. Unlike `notify`, a put
        # does not wait, needs no opened token, and can be ordered after other transfers.
        return self._client.put(self._mailbox, token, notify=payload, after=after)

    def send(self, token: str, note: bytes) -> None:
        """`enqueue`, which also raises the failure of an earlier note."""
        with translated(with_peer=True):
            self.enqueue(token, note)
        # Callers do not retry, so raising first would lose this note too.
        if failure := self.failures.pop(token, None):
            raise translate(failure, with_peer=True)

    def enqueue(self, token: str, note: bytes) -> None:
        """Send a note after all earlier ones, without waiting."""
        with self._lock:
            self._advance(token)
            queue = self._queues.setdefault(token, _Queue())
            for payload in fragments(self.signature + note):
                if not queue.resending:
                    last = [queue.transfers[-1]] if queue.transfers else []
                    queue.transfers.append(self.start(token, payload, last))
                queue.payloads.append(payload)

    def is_sending_to(self, token: str) -> bool:
        """Whether an earlier note may have yet to arrive there."""
        if token in self._queues:
            with self._lock:
                self._advance(token)
        return token in self._queues

    def advance(self) -> bool:
        """Note what has arrived, and resend what has failed. Returns whether any is under way."""
        with self._lock:
            for token in list(self._queues):
                self._advance(token)
            return bool(self._queues)

    def _advance(self, token: str) -> None:
        if not (queue := self._queues.get(token)) or queue.resending:
            return
        while queue.transfers and queue.transfers[0].done():
            try:
                queue.transfers.popleft().wait()
                queue.payloads.popleft()
            except gpuferry.Error as error:
                # The later ones are cancelled by this failure, and so none of them has arrived.
                queue.transfers.clear()
                self._failed(token, queue, error)
        if not queue.payloads:
            del self._queues[token]
        elif not queue.transfers:
            queue.resending = threading.Thread(
                target=self._resend, args=(token, queue), name="gpuferry-nixl-notify", daemon=True
            )
            try:
                queue.resending.start()
            except RuntimeError:  # Python starts no thread once it has begun to exit.
                self._resend(token, queue)

    def _failed(self, token: str, queue: _Queue, error: gpuferry.Error, retry: bool = True) -> None:
        """Give up the first payload unless it only needs room, or all if the peer has gone."""
        if not (retry and is_full(error)):
            self.failures[token] = type(error)(str(error))
            queue.payloads.popleft()
            if is_full(error) or isinstance(error, gpuferry.Unavailable | gpuferry.NotFound):
                queue.payloads.clear()

    def _resend(self, token: str, queue: _Queue) -> None:
        while True:
            with self._lock:
                if not queue.payloads:
                    del self._queues[token]
                    return
            try:
                once_there_is_room(lambda: self.start(token, queue.payloads[0]))
                queue.payloads.popleft()
            except gpuferry.Error as error:
                with self._lock:
                    self._failed(token, queue, error, retry=False)
