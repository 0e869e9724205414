"""What the NIXL adapter reads from other agents. It raises only NIXL's exceptions."""

import json
import pickle
import socket
from contextlib import suppress
from unittest import mock

import numpy as np

from gpuferry._shared.framing import framed
from gpuferry.nixl import descriptors as lists
from gpuferry.nixl import directory as directories
from gpuferry.nixl import listener as listeners
from gpuferry.nixl import metadata as metadatas
from gpuferry.nixl.errors import NixlError
from gpuferry.nixl.memory import Memory
from gpuferry.nixl.notifications import Inbox, fragments
from gpuferry.nixl.peers import Peer, Peers
from tests.fuzz.parsers import frames_in

DRAM = lists.nixl_mem_t.DRAM_SEG


def new_peers():
    client = mock.NonCallableMock(["open"])
    return Peers(client, Peer(client, Memory("us"), "", ""))


def check_places(peer):
    """Whatever is found lies within a descriptor that the peer has named."""
    table = np.array([(4096, 8, 0), (4100, 1, 0)] * 9)
    with suppress(NixlError):
        spans = peer.memory.locate(DRAM, table)
        for row in 0, 1:
            assert spans.one(row).offset >= 0


def metadata(data):
    with suppress(NixlError):
        peers = new_peers()
        if peer := peers.find(peers.add(data)):
            check_places(peer)


def directory(data):
    """It takes the pointer, a null, and the edition."""
    pointer, _, edition = data.partition(b"\0")
    peers = new_peers()
    peer = peers.named(peers.add(_METADATA))

    def read(_, token):
        return pointer if token == "directory" else edition

    with mock.patch.object(directories, "_read", read), suppress(NixlError):
        peer.follow_moves([], set())


def descriptors(data):
    """A list is no longer than its bytes could say."""
    with suppress(NixlError):
        found = lists.deserialize(data)
        if isinstance(found, lists.DescriptorList):
            assert found.descCount() <= len(data)


def notifications(data):
    """Junk spoils no notification that follows it."""
    note = b"them\0" + b"n" * 70_000
    client = mock.NonCallableMock(notifications=lambda: [*frames_in(data), *fragments(note)])
    assert Inbox(client).take()["them"][-1] == note[5:]


def listener(data):
    peers, answering = new_peers(), object.__new__(listeners.Listener)
    answering._network = mock.NonCallableMock(peers=peers, describe=lambda: b"ours")
    ours, theirs = socket.socketpair()
    with theirs, mock.patch.object(listeners, "log"):
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        answering._answer(ours)
    assert ours.fileno() == -1


_ENTRIES = [["t", 0, [[4096, 64, 0], [8192, 1, 0]]], ["u", 1, [[4096, 9, 1]], [3]]]
_METADATA = metadatas.describe(
    "them", "mailbox", "directory", 3, [json.dumps(it).encode() for it in _ENTRIES]
)
_LISTS = [
    lists.nixlXferDList(DRAM, [(1, 2, 3)]),
    lists.nixlRegDList(lists.nixl_mem_t.FILE_SEG, [(1, 2, 3, "name")]),
]
_COUNTED = b"cgpuferry.nixl.descriptors\nnixlRegDList\n(I0\nI999\ntR."
#: Each of these has once got past a parser, in place of the first entry's descriptors.
_WRONG_ROWS = b"7", b"[" * 1500, b"[[Infinity, 1, 0]]", b"[[4096, 64, %d]]" % 2**70, b"[[-1, 1, 0]]"
_ROWS, _EDITION = json.dumps(_ENTRIES[0][2]).encode(), b"token\0" + json.dumps(_ENTRIES).encode()
TARGETS = {
    "metadata": (metadata, json, [_METADATA.replace(_ROWS, it) for it in (_ROWS, *_WRONG_ROWS)]),
    "directory": (
        directory,
        json,
        [b"\xff\0", *(_EDITION.replace(_ROWS, it) for it in (_ROWS, *_WRONG_ROWS))],
    ),
    "descriptors": (
        descriptors,
        None,
        [*map(lists.serialize, _LISTS), pickle.dumps(_LISTS, 2), _COUNTED],
    ),
    "notifications": (
        notifications,
        None,
        [framed(b"them\0hello") + framed(b"\0nonce123\1\0a") + framed(b"\0nonce123\0\1b")],
    ),
    "listener": (
        listener,
        None,
        [
            listeners._HEAD.pack(b"gfmd", letter, len(body)) + body
            for letter, body in ((b"L", _METADATA), (b"F", b""), (b"I", b"them"))
        ],
    ),
}
