"""Other agents: their metadata, and notifications to and from them."""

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
#: The daemon's default max_notification_bytes. vLLM's heartbeats and block lists can be longer.
_LONGEST = 65_536
#: A null, which begins no agent's name; the sender's nonce; whether first; whether last.
_FRAGMENT = struct.Struct("x8s??")


def describe(memory: Memory, token: str) -> bytes:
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
    """An agent's notifications, with the long ones put together again."""

    def __init__(self, client: gpuferry.Client) -> None:
        self._client, self._lock = client, threading.Lock()
        self._begun: dict[bytes, list[bytes]] = {}

    def take(self) -> dict[str, list[bytes]]:
        news: dict[str, list[bytes]] = {}
        with self._lock, translated():
            for payload in filter(None, map(self._whole, self._client.notifications())):
                name, _, note = payload.partition(b"\0")
                news.setdefault(name.decode(errors="replace"), []).append(note)
        return news

    def _whole(self, payload: bytes) -> bytes | None:
        if len(payload) < _FRAGMENT.size or payload[0]:
            return payload
        nonce, first, last = _FRAGMENT.unpack_from(payload)
        if first:
            self._begun[nonce] = []
        self._begun.get(nonce, []).append(payload[_FRAGMENT.size :])
        return b"".join(self._begun.pop(nonce, [])) if last else None


class Peer:
    """An agent that transfers can reach, which may be our own."""

    def __init__(
        self, client: gpuferry.Client, us: str, outbox: gpuferry.Region, memory: Memory, token: str
    ) -> None:
        self._client, self._signature, self._outbox = client, us.encode() + b"\0", outbox
        self.memory, self.token, self._mailbox = memory, token, client.open(token)
        self._last: gpuferry.Transfer | None = None
        self._nonce = os.urandom(8)

    def load(self, regions: Sequence[tuple[str, nixl_mem_t, object]]) -> None:
        known, loaded = {it.token: it for it in self.memory.registrations}, []
        for token, kind, rows in regions:
            try:
                region = known[token].region if token in known else self._client.open(token)
            except gpuferry.NotFound:
                continue  # Deregistered since the metadata was made.
            loaded.append(Registration(region, token, kind, table_of(rows, 3)))
        self.memory.registrations = tuple(loaded)

    def addressed(self, note: bytes) -> bytes:
        return self._signature + note

    def notify_after(self, earlier: Sequence[gpuferry.Transfer], note: bytes) -> gpuferry.Transfer:
        return self._send(earlier, self.addressed(note))

    def _send(self, earlier: Sequence[gpuferry.Transfer], payload: bytes) -> gpuferry.Transfer:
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
        """In order, and without waiting. So a failure is raised by the next call."""
        ended = None
        if self._last and self._last.done():
            ended, self._last = self._last, None
        with translated(with_peer=True):
            for payload in self._fragments(self.addressed(note)):
                self._last = self._send([self._last] if self._last else [], payload)
            # Only now, since callers do not send again: one loss must not cause another.
            if ended:
                ended.wait()
