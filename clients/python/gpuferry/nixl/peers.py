"""Keep what other agents' metadata has said, and open their tokens when they are first needed."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakValueDictionary

import gpuferry
from gpuferry.nixl.directory import read_directory
from gpuferry.nixl.errors import TOKEN_ENDED, nixlInvalidParamError, nixlNotFoundError
from gpuferry.nixl.memory import Key, Memory, Registration
from gpuferry.nixl.metadata import Metadata
from gpuferry.nixl.metadata import describe as describe
from gpuferry.nixl.metadata import read_metadata as read_metadata
from gpuferry.nixl.notifications import Inbox as Inbox

#: Half of the daemon's default max_pieces, which also keeps a request within max_message_bytes.
_MOST_DESCRIPTORS = 1 << 20


class Peer:
    """An agent at the other end of transfers and notifications, which may be our own.

    It holds the regions opened from that agent's tokens. They need no closing, so a peer ends when
    it is dropped.
    """

    def __init__(
        self, client: gpuferry.Client, memory: Memory, mailbox: str, directory: str
    ) -> None:
        self._client, self.memory, self.name = client, memory, memory.name
        self.mailbox, self._directory = mailbox, directory
        #: Set once it is no longer a peer, which makes lists and handles over it fail.
        self.removed = False
        #: The most descriptors to send in one transfer. It falls if a daemon refuses that many.
        self.most_descriptors = _MOST_DESCRIPTORS
        self._by_token: WeakValueDictionary[str, Registration] = WeakValueDictionary()
        self._lock = threading.RLock()

    def load(self, metadata: Metadata) -> None:
        """Add the descriptors in some metadata. As in NIXL, those known already stay known."""
        with self._lock:
            for entry in metadata.entries:
                registration = self._registration(entry.token)
                registration.version = max(registration.version, metadata.version)
                if entry.parts or len(registration.keys) < len(entry.rows):
                    for part, key in entry.keys().items():
                        known = self.memory.places.get(key)
                        if not known or known[0].closed or known[0].version <= registration.version:
                            self._put(key, registration, part)

    def _registration(self, token: str) -> Registration:
        return self._by_token.get(token) or self._by_token.setdefault(
            token, Registration(None, token)
        )

    def _put(self, key: Key, registration: Registration, part: int) -> None:
        registration.keys[part] = key
        self.memory.put(key, (registration, part))

    def open(self, registrations: Iterable[Registration]) -> None:
        """Open any of these that has not been opened. This may wait for the peer's node."""
        for registration in registrations:
            if not registration.region:
                registration.region = self._client.open(registration.token)

    def open_soon(self, registrations: Iterable[Registration]) -> None:
        """Start opening them, so that their first transfer need not. That reports any failure."""

        def open_them() -> None:
            with suppress(gpuferry.Error, TimeoutError):
                self.open(unopened)

        if unopened := [it for it in registrations if not it.region]:
            threading.Thread(target=open_them, name="gpuferry-nixl-open", daemon=True).start()

    def follow_moves(self, registrations: Iterable[Registration], dead: set[str]) -> bool:
        """Find which of these have ended, and where their descriptors have gone, if anywhere.

        Returns whether any had ended. It waits for the peer's node, and raises if the peer is gone.
        Their tokens are added to `dead`, which keeps a caller from following any of them twice.
        """
        ended = []
        for registration in registrations:
            try:
                self._client.open(registration.token)
            except TOKEN_ENDED:
                ended.append(registration)
        # Release 0.1 has no directory, but its newer metadata may have covered the same bytes.
        directory = read_directory(self._client, self._directory) if self._directory else []
        dead.update(it.token for it in ended)
        moved = {
            key: (entry.token, part)
            for entry in directory
            if entry.token not in dead
            for part, key in entry.keys().items()
        }
        with self._lock:
            for old in ended:
                for key in old.keys.values():
                    if key in moved and self.memory.places[key][0] is old:
                        new = self._registration(moved[key][0])
                        new.version = max(new.version, old.version + 1)
                        self._put(key, new, moved[key][1])
                old.closed = True
                self._by_token.pop(old.token, None)
            self.memory.changed()
        return bool(ended)


class Peers:
    """The agents that ours has added, by name. Adding one asks nobody, and so never waits."""

    def __init__(self, client: gpuferry.Client, own: Peer) -> None:
        self._client, self.own, self._lock = client, own, threading.RLock()
        self._by_name = {own.name: own}

    def find(self, name: str) -> Peer | None:
        return self._by_name.get(name)

    def named(self, name: str) -> Peer:
        if (peer := self._by_name.get(name)) is None:
            raise nixlNotFoundError(f"no agent {name!r} has been added")
        return peer

    def add(self, data: bytes) -> str:
        """Load an agent's metadata, and return its name."""
        metadata = read_metadata(data)
        if (name := metadata.name) == self.own.name:
            raise nixlInvalidParamError("an agent cannot add itself")
        with self._lock:
            known = peer = self._by_name.get(name)
            # With another mailbox, it is a new run of that agent.
            if peer is None or peer.mailbox != metadata.mailbox:
                if not metadata.connects:
                    if not metadata.entries:
                        return name
                    raise nixlNotFoundError(f"agent {name!r}: add its connection info first")
                peer = Peer(self._client, Memory(name), metadata.mailbox, metadata.directory)
            peer.load(metadata)
            if peer.removed:  # By a finalizer, just now.
                return self.add(data)
            if known and known is not peer:
                self.remove(known)
            self._by_name[name] = peer
        return name

    def remove(self, peer: Peer) -> None:
        with self._lock:
            if peer is not self.own and not peer.removed:
                peer.removed = True
                self._by_name.pop(peer.name, None)
