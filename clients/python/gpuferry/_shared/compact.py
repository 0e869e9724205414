"""Lay out compact frames: a one-piece transfer with no options, and its success, in fixed fields.

Protobuf would take a third of such a transfer's time. `protos/gpuferry/v1/local.proto` gives the
layout. `REQUEST` and `SUCCESS` begin with the frame's length, for writing. The `_BODY` structs
leave that out, for reading a frame whose length has been stripped.
"""

import struct
from collections.abc import Sequence

from gpuferry.v1 import memory_pb2 as pb

#: Length, a zero byte, 1 for a put or 0 for a get, id, then `Piece` in field order. A token
#: follows.
REQUEST = struct.Struct("<IxBQQQIQQIQ")
REQUEST_BODY = struct.Struct("<xBQQQIQQIQ")
#: Length, a zero byte, position in `ROUTES`, id, nbytes, seconds.
SUCCESS = struct.Struct("<IxBQQd")
SUCCESS_BODY = struct.Struct("<xBQQd")
EAGER_ROUTE = "tcp", "eager", True, "it is small enough to travel with its request"
#: The receipts that a compact frame can stand for: transport, path, staged and reason.
ROUTES = ("local", "copy", False, ""), ("local", "memcpy", False, ""), EAGER_ROUTE


def write_piece(message: pb.Piece, piece: Sequence[int], token: str) -> None:
    """Put the same fields into a protobuf `Piece`, for when a compact frame cannot be used."""
    message.length, message.region, message.part, message.offset = piece[:4]
    message.other_region, message.other_part, message.other_offset = piece[4:]
    if token:
        message.token = token
