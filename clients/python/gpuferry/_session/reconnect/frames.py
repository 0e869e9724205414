"""Turn a compact frame back into the protobuf request that it stood for.

Only such a request can wait in the client's queue, have its timeout shortened, or go to a daemon
whose ring is full.
"""

from gpuferry._session.reconnect.record import Record
from gpuferry._shared import compact
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import memory_pb2
from gpuferry.v1.local_pb2 import Request


def request_for(frame: bytes, record: Record) -> tuple[Request, pb.Transfer]:
    """`frame` is all that followed the head. Returns the request, and the transfer inside it."""
    values_at = 2 + int.from_bytes(frame[:2], "little")
    description, values, request = frame[2:values_at], frame[values_at:], Request()
    if description[0] == compact.PREPARED:
        number = compact.PREPARED_FIELDS.unpack_from(description)[1]
        made = record.request_of(number) or pb.PrepareRequest(transfer=pb.Transfer(prepared=number))
        message = request.put.transfer if made.put else request.get.transfer
        message.CopyFrom(made.transfer)
        return request, message
    putting = description[0] & 1
    message = request.put.transfer if putting else request.get.transfer
    if description[0] < compact.PREPARED:
        _write_piece(message.piece, description, values)
    else:
        sides = message.sources.add(), message.destinations.add()
        ours, theirs = sides if putting else sides[::-1]
        _write_indexed(ours, theirs, description, values)
    return request, message


def _token(description: bytes, at: int) -> str:
    return description[at:].rstrip(b"\0").decode()


def _write_piece(message: memory_pb2.Piece, description: bytes, values: bytes) -> None:
    _, region, part, other_region, other_part = compact.PIECE_FIELDS.unpack_from(description)
    (offset, size), (other_offset, _) = compact.PIECE_VALUES.iter_unpack(values)
    piece = size, region, part, offset, other_region, other_part, other_offset
    compact.write_piece(message, piece, _token(description, compact.PIECE_FIELDS.size))


def _write_indexed(
    ours: memory_pb2.Selection, theirs: memory_pb2.Selection, description: bytes, values: bytes
) -> None:
    fields, forms_at = compact.INDEXED_FIELDS.unpack_from(description), compact.INDEXED_FIELDS.size
    _, ours.region, theirs.region, size, width, other_size, other_width = fields
    middle, token_at = forms_at + size, forms_at + size + other_size
    if token := _token(description, token_at):
        theirs.token = token
    split = len(values) // (width + other_width) * width
    _write_index(ours, description[forms_at:middle], values[:split], width)
    _write_index(theirs, description[middle:token_at], values[split:], other_width)


def _write_index(message: memory_pb2.Selection, form: bytes, indices: bytes, width: int) -> None:
    part, *terms = compact.unpack_form(form)
    if part >= 0:
        message.part = part
    for term in terms:
        if term >= 0:
            message.index.add(at=term)
        else:
            message.index.add(slice=memory_pb2.Slice())
    setattr(message.index.add().array, f"packed{8 * width}", indices)
