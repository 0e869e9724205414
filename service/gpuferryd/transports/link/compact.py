"""Lay out the compact frames between daemons: an eager offer with no keywords, and its success.

Protobuf would take longer than a small transfer's copies. `peer.proto` gives the layout.
"""

import struct

from gpuferry._shared.compact import EAGER_ROUTE, HEAD
from gpuferry.v1 import peer_pb2 as pb

#: The fabric that the eager socket belongs to.
FABRIC = EAGER_ROUTE[0]
#: A frame's second byte, if it is no offer.
SUCCEEDED = 8
#: What such a frame stands for. It must never be changed.
SUCCESS = pb.PeerMessage(verdict=pb.Verdict())

#: The `HEAD` of a client's frames, which is the whole of a success, then the client and the
#: transfer's size. The last two fields are a piece's part and offset, or 0 and a kept plan's
#: number, or the sizes of an index's form and array. An index goes on with its width, its form and
#: its array.
OFFER = struct.Struct("<xBQQQIQ")


def succeeded(frame: bytes) -> int:
    """The number of the offer whose success a frame reports, or 0 if it is anything else."""
    kind, number = HEAD.unpack(frame) if len(frame) == HEAD.size else (0, 0)
    return number if kind == SUCCEEDED else 0
