"""Lay out the compact frames between daemons: an eager offer with no keywords, and its success.

Protobuf would take longer than a small transfer's copies. `peer.proto` gives the layout.
"""

import struct
from typing import Any

from gpuferry._shared.compact import (
    EAGER_ROUTE,
    HEAD,
    INDEXED,
    PIECE,
    PREPARED,
    UNOPENED,
    pack_form,
)
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.clients.client import Client
from gpuferryd.core.planning.plan import RemotePlan
from gpuferryd.transports.link.eager_socket import HEADER

#: The fabric that the eager socket belongs to.
FABRIC = EAGER_ROUTE[0]
#: A frame's second byte, if it is no offer.
SUCCEEDED = 8
#: What such a frame stands for. It must never be changed.
SUCCESS = pb.PeerMessage(verdict=pb.Verdict())

#: The `HEAD` of a client's frames, which is the whole of a success, then the client and the
#: transfer's size. The last two fields are a piece's part and offset, or 0 and a kept plan's
#: number, or the sizes of an index's form and array, or 0 and the size of what is expected. An
#: index goes on with its width, its form and its array.
OFFER = struct.Struct("<xBQQQIQ")
_pack_with_header = struct.Struct(HEADER.format + OFFER.format[1:]).pack
_pack_success = struct.Struct(HEADER.format + HEAD.format[1:]).pack
# The other node's GPU takes a payload sooner if that is aligned where it arrives.
_PAYLOAD_ALIGNMENT = 64


class OfferLayout:
    """All that stays the same in one client's compact offers for plans like one."""

    def __init__(self, like: RemotePlan, client: Client) -> None:
        self._putting, self._client, self._form = like.putting, client.number, b""
        indices, expected = 0, b""
        if indexed := like.indexed:
            self._form = indexed.width.to_bytes() + pack_form(indexed.form)
            indices = len(indexed.indices)
            self._fields = INDEXED + like.putting, len(self._form) - 1, indices
        elif like.is_unopened:
            self._fields, expected = (UNOPENED + like.putting, 0, len(like.steps)), like.steps
        elif like.steps:
            self._fields = PREPARED + like.putting, 0, like.number
        else:
            self._fields = PIECE + like.putting, like.part, 0
        self._is_piece = not (indexed or like.steps)
        names = f"{like.token}\0{client.tenant.remote_name}".encode()
        size = OFFER.size + len(self._form) + indices + len(expected) + len(names)
        padding = -(HEADER.size + size) % _PAYLOAD_ALIGNMENT
        self._end, self._size = expected + names + bytes(padding), size + padding

    def with_header(self, number: int, nbytes: int, where: Any) -> bytes:
        """An offer, after the eager socket's header. `where` is a piece's offset, or indices."""
        kind, first, second = self._fields
        fields = kind, number, self._client, nbytes, first, where if self._is_piece else second
        start = _pack_with_header(self._size, nbytes * self._putting, *fields)
        return start + self._form + where + self._end if self._form else start + self._end


def success_of_put(number: int) -> bytes:
    """All the bytes of the frame that reports it, from the eager socket's header on."""
    return _pack_success(HEAD.size, 0, SUCCEEDED, number)


def succeeded(frame: bytes) -> int:
    """The number of the offer whose success a frame reports, or 0 if it is anything else."""
    kind, number = HEAD.unpack(frame) if len(frame) == HEAD.size else (0, 0)
    return number if kind == SUCCEEDED else 0
