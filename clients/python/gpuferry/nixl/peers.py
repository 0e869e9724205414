"""Other agents: their metadata, and notifications to and from them."""

import json
from collections.abc import Sequence

import gpuferry
from gpuferry.nixl.descriptors import nixl_mem_t, table_of
from gpuferry.nixl.errors import nixlMismatchError, translated
from gpuferry.nixl.memory import Memory, Registration

_MAGIC = b"gpuferry-nixl-1\n"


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


def sender_and_note(payload: bytes) -> tuple[str, bytes]:
    name, _, note = payload.partition(b"\0")
    return name.decode(errors="replace"), note


class Peer:
    """An agent that transfers can reach, which may be our own."""

    def __init__(
        self, client: gpuferry.Client, us: str, outbox: gpuferry.Region, memory: Memory, token: str
    ) -> None:
        self._client, self._signature, self._outbox = client, us.encode() + b"\0", outbox
        self.memory, self.token, self._mailbox = memory, token, client.open(token)
        self._last: gpuferry.Transfer | None = None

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
        payload = self.addressed(note)
        return self._client.put(self._outbox, self._mailbox, notify=payload, after=earlier)

    def notify(self, note: bytes) -> None:
        """In order, and without waiting. So a failure is raised by the next call."""
        last, self._last = self._last, None
        with translated(with_peer=True):
            if last and last.done():
                last.wait()
            self._last = self.notify_after([last] if last else [], note)
