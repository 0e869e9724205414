"""Write and read an agent's metadata.

It is JSON: the agent's name, its mailbox's token, and entries of [token, kind, descriptors]. Agents
of release 0.1 read and write that much, so all that is newer hides in the first entry. That has
the directory's token and one empty descriptor, on a device that does not exist, whose address is
the metadata's version.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpuferry.nixl.descriptors import nixl_mem_t
from gpuferry.nixl.errors import nixlMismatchError
from gpuferry.nixl.memory import Key, Registration, could_exist

_MAGIC = b"gpuferry-nixl-1\n"
_NO_DEVICE = 255
#: What parsing JSON that is not ours, and taking it apart, may raise.
_MALFORMED = ValueError, TypeError, LookupError, OverflowError, RecursionError


class Entry(NamedTuple):
    """One registration in metadata."""

    token: str
    kind: int
    #: The address, length and device of each descriptor.
    rows: list[list[int]]
    #: The part that each row describes. Only partial metadata has this, as it skips some.
    parts: list[int] | None = None

    def keys(self) -> dict[int, Key]:
        """By position, the descriptor of each part."""
        try:
            kind, parts = nixl_mem_t(self.kind), self.parts or range(len(self.rows))
            keys: dict[int, Key] = {
                int(part): (kind, int(device), int(address), int(length))
                for part, (address, length, device) in zip(parts, self.rows, strict=True)
            }
        except _MALFORMED as error:
            raise _foreign(error) from None
        if not all(0 <= part < 1 << 32 and could_exist(*key[1:]) for part, key in keys.items()):
            raise _foreign("a descriptor lies outside any memory")
        return keys


class Metadata(NamedTuple):
    """What an agent tells its peers. Whoever has it can read and write all that is registered."""

    name: str
    #: The token of the region that takes its notifications. It differs for each run of an agent.
    mailbox: str
    #: The token that leads to its directory, or "" from release 0.1.
    directory: str
    #: It grows with each change, so that old metadata never displaces newer.
    version: int
    entries: list[Entry]
    #: In NIXL's terms it has "connection info", without which it can only add to a known peer.
    connects: bool


def entry_of(registration: Registration, parts: list[int] | None = None) -> bytes:
    """A registration's entry, for all of its parts or only some."""
    if parts is None and registration.entry:
        return registration.entry
    keys = [registration.keys[part] for part in parts or registration.keys]
    rows = [(address, length, device) for _, device, address, length in keys]
    if parts:
        return json.dumps([registration.token, keys[0][0], rows, parts]).encode()
    registration.entry = json.dumps([registration.token, keys[0][0], rows]).encode()
    return registration.entry


def describe(
    name: str,
    mailbox: str,
    directory: str,
    version: int,
    entries: Iterable[bytes],
    connects: bool = True,
) -> bytes:
    """An agent's metadata, which `read_metadata` parses."""
    first = json.dumps([directory, 0, [(version, 0, _NO_DEVICE)]]).encode()
    names = json.dumps([name, mailbox]).encode()[1:-1]
    ending = b"" if connects else b",false"
    return b"%s[%s,[%s]%s]" % (_MAGIC, names, b",".join([first, *entries]), ending)


def read_metadata(metadata: bytes) -> Metadata:
    try:
        if not metadata.startswith(_MAGIC):
            raise ValueError("it does not begin as ours does")
        name, mailbox, listed, *rest = json.loads(metadata[len(_MAGIC) :])
        entries, directory, version = _entries(listed), "", 0
        if entries and [row[1:] for row in entries[0].rows[:2]] == [[0, _NO_DEVICE]]:
            directory, _, ((version, *_),), _ = entries.pop(0)
        if not all(isinstance(it, str) for it in (name, mailbox)):
            raise ValueError("a name or a token is no string")
        return Metadata(name, mailbox, str(directory), int(version), entries, all(rest))
    except _MALFORMED as error:
        raise _foreign(error) from None


def read_entries(text: bytes) -> list[Entry]:
    """From a list of what `entry_of` gives."""
    try:
        return _entries(json.loads(text))
    except _MALFORMED as error:
        raise _foreign(error) from None


def _entries(listed: Any) -> list[Entry]:
    entries = [Entry(*it) for it in listed]
    if not all(type(it.token) is str and type(it.rows) is list for it in entries):
        raise ValueError("an entry lacks its token or its descriptors")
    return entries


def _foreign(cause: Any) -> nixlMismatchError:
    return nixlMismatchError(
        f"this is not the metadata of an agent on gpuferry ({cause}); "
        "both sides must use the adapter"
    )
