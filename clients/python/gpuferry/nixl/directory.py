"""Tell peers where descriptors are now, if the region that they knew them in has been closed.

NIXL deregisters descriptors one by one, but a region can only be closed whole. Those that stay
registered then move to another region, with another token. A peer that finds a token dead reads
the owner's *directory*, which lists the regions that descriptors have moved to. The directory's
size varies, so each edition is a region of its own, and a small *pointer* region holds its token.
"""

from collections.abc import Iterable

import gpuferry
from gpuferry.nixl.metadata import Entry, read_entries

_POINTER_BYTES = 1024


class Directory:
    """An agent's own directory. Its regions end with the client."""

    def __init__(self, client: gpuferry.Client) -> None:
        self._client, self._pointer = client, client.allocate(_POINTER_BYTES)
        self._edition: gpuferry.Region | None = None
        self.token = self._pointer.share()

    def publish(self, entries: Iterable[bytes]) -> None:
        text = b"[%s]" % b",".join(entries)
        edition = self._client.allocate(len(text))
        edition.write(text)
        self._pointer.write(edition.share().encode().ljust(_POINTER_BYTES))
        old, self._edition = self._edition, edition
        if old:
            old.close()


def read_directory(client: gpuferry.Client, token: str) -> list[Entry]:
    """A peer's directory. This waits for the peer's daemon, and raises if the peer has gone."""
    pointer = _read(client, token)
    while pointer.strip(b"\0"):
        try:
            return read_entries(_read(client, pointer.decode(errors="replace")))
        except (gpuferry.NotFound, gpuferry.InvalidRequest, gpuferry.AccessDenied):
            # The owner may have published again while we were reading.
            before, pointer = pointer, _read(client, token)
            if pointer == before:
                raise
    return []


def _read(client: gpuferry.Client, token: str) -> bytes:
    theirs = client.open(token)
    with client.allocate_like(theirs) as copy:
        client.get(theirs, copy).wait()
        return copy.read()
