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
        piece = compact.read_piece(description, compact.BOTH_PIECES.unpack(values))
        compact.write_piece(message.piece, *piece)
    else:
        if description[0] >= compact.NOTIFYING:
            arrays, message.notify = compact.split_note(values)
            values = bytes(arrays)
        ours, theirs = compact.read_indexed(description)
        split = len(values) // (ours.width + theirs.width) * ours.width
        sides = _selection(ours, values[:split]), _selection(theirs, values[split:])
        source, destination = sides if putting else sides[::-1]
        message.sources.append(source)
        message.destinations.append(destination)
    return request, message


def _selection(side: compact.IndexedDescription, indices: bytes) -> memory_pb2.Selection:
    message, (part, *terms) = memory_pb2.Selection(region=side.region), side.form
    if side.token:
        message.token = side.token
    if part >= 0:
        message.part = part
    for term in terms:
        if term >= 0:
            message.index.add(at=term)
        else:
            message.index.add(slice=memory_pb2.Slice())
    setattr(message.index.add().array, f"packed{8 * side.width}", indices)
    return message
