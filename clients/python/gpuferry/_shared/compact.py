"""Fixed-width frames for a one-piece transfer with no options, and for its success.

Protobuf would take a third of such a transfer's time. `protos/gpuferry/v1/local.proto` gives
the layout. Each struct begins with the frame's length.
"""

import struct
from collections.abc import Sequence

from gpuferry.v1 import memory_pb2 as pb

#: Length, 0, 1 for a put, id, then `Piece` in field order; the token follows.
REQUEST = struct.Struct("<IxBQQQIQQIQ")
REQUEST_BODY = struct.Struct("<xBQQQIQQIQ")
#: Length, 0, position in `ROUTES`, id, nbytes, seconds.
SUCCESS = struct.Struct("<IxBQQd")
SUCCESS_BODY = struct.Struct("<xBQQd")
#: Transport, path, staged and reason.
ROUTES = (
    ("local", "copy", False, ""),
    ("local", "memcpy", False, ""),
    ("tcp", "eager", True, "it is small enough to travel with its request"),
)


def write_piece(message: pb.Piece, piece: Sequence[int], token: str) -> None:
    """The long form of the same fields."""
    message.length, message.region, message.part, message.offset = piece[:4]
    message.other_region, message.other_part, message.other_offset = piece[4:]
    if token:
        message.token = token
