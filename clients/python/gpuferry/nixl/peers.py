"""Exchange metadata and notifications with other agents."""

import json
import os
import struct
import threading
from collections.abc import Sequence

import gpuferry
from gpuferry.nixl.descriptors import nixl_mem_t, table_of
from gpuferry.nixl.errors import nixlMismatchError, translated
from gpuferry.nixl.memory import Memory, Registration

_MAGIC = b"gpuferry-nixl-1\n"
#: The daemon's default max_notification_bytes. vLLM's heartbeats and block lists can be longer, and
#: are then sent in fragments.
_LONGEST = 65_536
#: A fragment's header: a null byte, the sender's nonce, whether it is the first, and whether the
#: last. A whole notification begins with its sender's name, and so never with a null.
_FRAGMENT = struct.Struct("x8s??")


def describe(memory: Memory, token: str) -> bytes:
    """An agent's metadata, which `read_metadata` parses. `token` is that of its mailbox."""
    regions = [(it.token, it.kind, it.table.tolist()) for it in memory.registrations]
    return _MAGIC + json.dumps([memory.name, token, regions]).encode()


def read_metadata(metadata: bytes) -> tuple[str, str, list[tuple[str, nixl_mem_t, object]]]:
    """An agent's name, its mailbox's token, and its registrations."""
    try:
        if metadata[: len(_MAGIC)] != _MAGIC:
            raise ValueError("it does not begin as ours does")
        name, token, regions = json.loads(metadata[len(_MAGIC) :])
        return str(name), token, [(key, nixl_mem_t(kind), rows) for key, kind, rows in regions]
    except (ValueError, TypeError) as error:
        raise nixlMismatchError(
            f"this is not the metadata of an agent on gpuferry ({error}); "
            "both sides must use the adapter"
        ) from None


class Inbox:
    """Takes an agent's notifications from its client, and holds fragments until each is whole."""

    def __init__(self, client: gpuferry.Client) -> None:
        self._client, self._lock = client, threading.Lock()
        self._begun: dict[bytes, list[bytes]] = {}

    def take(self) -> dict[str, list[bytes]]:
        """The notifications that have arrived whole since the last call, by their sender's name."""
        news: dict[str, list[bytes]] = {}
        with self._lock, translated():
            for payload in filter(None, map(self._whole, self._client.notifications())):
                name, _, note = payload.partition(b"\0")
                news.setdefault(name.decode(errors="replace"), []).append(note)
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


class Peer:
    """An agent at the other end of transfers and notifications, which may be our own.

    It holds the regions opened from that agent's tokens. They need no closing, so a peer ends when
    it is dropped.
    """

    def __init__(
        self,
        client: gpuferry.Client,
        us: str,
        outbox: gpuferry.Region,
        memory: Memory,
        token: str,
        last_notes: dict[str, gpuferry.Transfer],
    ) -> None:
        """It keeps its latest notification in `last_notes`, under its token."""
        self._last_notes = last_notes
        self._client, self._signature, self._outbox = client, us.encode() + b"\0", outbox
        self.memory, self.token, self._mailbox = memory, token, client.open(token)
        self._last: gpuferry.Transfer | None = None
        self._nonce = os.urandom(8)

    def load(self, regions: Sequence[tuple[str, nixl_mem_t, object]]) -> None:
        """Replace the peer's registrations with those in its metadata, opening any new tokens."""
        known, loaded = {it.token: it for it in self.memory.registrations}, []
        for token, kind, rows in regions:
            try:
                region = known[token].region if token in known else self._client.open(token)
            except gpuferry.NotFound:
                continue  # The peer has deregistered it since it made the metadata.
            loaded.append(Registration(region, token, kind, table_of(rows, 3)))
        self.memory.registrations = tuple(loaded)

    def addressed(self, note: bytes) -> bytes:
        """A note with our agent's name in front, which tells the receiver who sent it."""
        return self._signature + note

    def notify_after(self, earlier: Sequence[gpuferry.Transfer], note: bytes) -> gpuferry.Transfer:
        """Send a note once the `earlier` transfers have all succeeded."""
        return self._send(earlier, self.addressed(note))

    def _send(self, earlier: Sequence[gpuferry.Transfer], payload: bytes) -> gpuferry.Transfer:
        # Both regions are empty, so this put carries only the notification. Unlike `notify`, a put
        # does not wait, and can be ordered after other transfers.
        return self._client.put(self._outbox, self._mailbox, notify=payload, after=earlier)

    def _fragments(self, payload: bytes) -> list[bytes]:
        if len(payload) <= _LONGEST:
            return [payload]
        starts = range(0, len(payload), _LONGEST - _FRAGMENT.size)
        return [
            _FRAGMENT.pack(self._nonce, at == 0, at == starts[-1]) + payload[at : at + starts.step]
            for at in starts
        ]

    def notify(self, note: bytes) -> None:
        """Send a note after all earlier ones, without waiting. The next call raises any failure."""
        ended = None
        if self._last and self._last.done():
            ended, self._last = self._last, None
        with translated(with_peer=True):
            for payload in self._fragments(self.addressed(note)):
                self._last = self._send([self._last] if self._last else [], payload)
                self._last_notes[self.token] = self._last
            # Raise the earlier note's failure only after sending this one. Callers do not retry, so
            # raising first would lose this note too.
            if ended:
                ended.wait()
