"""Lay out compact frames: a transfer with no options, and its success, in fixed fields.

Protobuf would take longer than such a transfer's copy. `protos/gpuferry/v1/local.proto` gives the
layout. `REQUEST` and `SUCCESS` begin with the frame's length. The other structs leave that out.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gpuferry._shared.array_spec import INDEX_DTYPES, MOST_TERMS
from gpuferry.errors import InvalidRequest
from gpuferry.v1 import memory_pb2 as pb

Bytes = bytes | memoryview
#: A receipt's transport, path, staged and reason.
Route = tuple[str, str, bool, str]

#: What a description or an offer is of. Except to PREPARED, 1 is added if it is a put.
#: UNOPENED is for all that a token reaches, whose shape the sender does not know.
#: NOTIFYING is INDEXED with a notification.
PIECE, PREPARED, INDEXED, UNOPENED, NOTIFYING = 0, 2, 4, 6, 8
#: A request's second byte, unless it is a piece from a client of release 0.1.
DESCRIBED = 2
#: A whole frame, which only wakes its reader.
DOORBELL = b"\0\xff"

#: That older request: length, a zero byte, 1 for a put or 0 for a get, id, then `Piece` in field
#: order. A token follows.
REQUEST = struct.Struct("<IxBQQQIQQIQ")
REQUEST_BODY = struct.Struct("<xBQQQIQQIQ")
#: Every request begins with a zero byte, its kind and an id.
HEAD = struct.Struct("<xBQ")
#: Today's goes on with the size of a description, that description, and each side's values. The
#: description is what stays the same from one transfer to the next, so that both ends can keep
#: what they have worked out from it.
DESCRIBED_HEAD = struct.Struct("<xBQH")
LONGEST_DESCRIPTION = 1024
#: A description begins with what it is of. For a piece, each side's region and part follow.
PIECE_FIELDS = struct.Struct("<BQIQI")
PREPARED_FIELDS = struct.Struct("<BQ")
#: Both regions, and for each side its form's size and an index's. The two forms follow.
INDEXED_FIELDS = struct.Struct("<BQQHBHB")
#: The caller's region, its form's size and an index's, and the token's size. The form follows.
#: The values are the caller's indices and then the token, which is a new one each time.
UNOPENED_FIELDS = struct.Struct("<BQHBH")
#: A notification follows both index arrays, and this, its size, follows it.
NOTE_SIZE, LONGEST_NOTE = struct.Struct("<H"), 4096
#: One side's values for a piece are its offset and its size. For indices they are the array.
PIECE_VALUES = struct.Struct("<QQ")
BOTH_PIECES = struct.Struct("<4Q")
#: The sizes that an index may have, by the field of `pb.Integers` that holds such an array.
PACKED_WIDTHS = {"packed16": 2, "packed32": 4, "packed64": 8}
PACKED_DTYPES = {field: INDEX_DTYPES[width] for field, width in PACKED_WIDTHS.items()}
WIDTHS = frozenset(INDEX_DTYPES)

#: Length, a zero byte, position in `ROUTES`, id, nbytes, seconds.
SUCCESS = struct.Struct("<IxBQQd")
SUCCESS_BODY = struct.Struct("<xBQQd")
EAGER_ROUTE = "tcp", "eager", True, "it is small enough to travel with its request"
#: The receipts that a compact frame can stand for. A ring can name more.
ROUTES: tuple[Route, ...] = (
    ("local", "copy", False, ""),
    ("local", "memcpy", False, ""),
    EAGER_ROUTE,
    ("local", "kernel", False, ""),
)


def description(fields: bytes, token: bytes = b"") -> bytes:
    """What follows `HEAD`: the size, the fields and the token.

    It is padded so that the values are aligned in a ring, where a GPU may read them.
    """
    padding = bytes(-(DESCRIBED_HEAD.size + len(fields) + len(token)) % 8)
    whole = fields + token + padding
    return len(whole).to_bytes(2, "little") + whole


def prepared_description(number: int) -> bytes:
    return description(PREPARED_FIELDS.pack(PREPARED, number))


def pack_form(form: Sequence[int]) -> bytes:
    """A part's position, then the terms before an index array. Each is -1 for "all"."""
    return struct.pack(f"<{len(form)}i", *form)


@lru_cache(maxsize=1024)
def unpack_form(packed: bytes) -> tuple[int, ...]:
    """Raises `struct.error` unless `pack_form` could have made it."""
    form = struct.unpack(f"<{min(len(packed) // 4, 1 + MOST_TERMS) or 1}i", packed)
    if min(form) < -1:
        raise struct.error("a form has no negative positions")
    return form


def _token(description: bytes, at: int) -> str:
    return description[at:].rstrip(b"\0").decode()


def read_piece(description: bytes, values: Sequence[int]) -> tuple[Sequence[int], str]:
    """The numbers of a `pb.Piece` and its token, from both sides' offsets and sizes."""
    _, region, part, other_region, other_part = PIECE_FIELDS.unpack_from(description)
    offset, size, other_offset, other_size = values
    if size != other_size:
        raise InvalidRequest(f"one side selects {size} bytes, the other {other_size}")
    piece = size, region, part, offset, other_region, other_part, other_offset
    return piece, _token(description, PIECE_FIELDS.size)


class IndexedDescription(NamedTuple):
    """One side of a description of index arrays."""

    region: int
    token: str
    form: tuple[int, ...]
    #: The size of an index.
    width: int


@lru_cache(maxsize=1024)
def read_indexed(description: bytes) -> tuple[IndexedDescription, IndexedDescription]:
    """The caller's side and the other. Raises `struct.error` or `UnicodeError` if it is garbage."""
    _, region, other, size, width, other_size, other_width = INDEXED_FIELDS.unpack_from(description)
    if not (width in WIDTHS and other_width in WIDTHS):
        raise struct.error("an index has no such size")
    forms_at = INDEXED_FIELDS.size
    middle, token_at = forms_at + size, forms_at + size + other_size
    forms = unpack_form(description[forms_at:middle]), unpack_form(description[middle:token_at])
    return (
        IndexedDescription(region, "", forms[0], width),
        IndexedDescription(other, _token(description, token_at), forms[1], other_width),
    )


def split_note(values: Bytes) -> tuple[Bytes, bytes]:
    """The index arrays and the notification. Raises `struct.error` if they are garbage."""
    end = len(values) - NOTE_SIZE.size
    (size,) = NOTE_SIZE.unpack(values[max(0, end) :])
    if size > min(end, LONGEST_NOTE):
        raise struct.error("its notification does not fit")
    return values[: end - size], bytes(values[end - size : end])


def read_unopened(description: bytes) -> tuple[IndexedDescription, int]:
    """The caller's side, and the size of the token. Raises `struct.error` if it is garbage."""
    _, region, size, width, token_size = UNOPENED_FIELDS.unpack_from(description)
    if width not in WIDTHS or not token_size:
        raise struct.error("an index or a token has no such size")
    form = unpack_form(description[UNOPENED_FIELDS.size : UNOPENED_FIELDS.size + size])
    return IndexedDescription(region, "", form, width), token_size


def write_piece(message: pb.Piece, piece: Sequence[int], token: str) -> None:
    """Put the same fields into a protobuf `Piece`, for when a compact frame cannot be used."""
    message.length, message.region, message.part, message.offset = piece[:4]
    message.other_region, message.other_part, message.other_offset = piece[4:]
    if token:
        message.token = token
