"""Lay out the compact frames between daemons: an eager offer with no keywords, and its success.

Protobuf would take longer than a small transfer's copies. `peer.proto` gives the layout.
"""

import struct

from gpuferry._shared.compact import EAGER_ROUTE, INDEXED, PIECE, PREPARED, pack_form
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.clients.client import Client
from gpuferryd.core.planning.plan import RemotePlan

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


def offer(number: int, client: Client, plan: RemotePlan) -> bytes:
    """For a plan whose other side is one piece, has an index array, or is kept there."""
    putting, ours, indexed = plan.putting, plan.ours, plan.indexed
    names = f"{plan.token}\0{client.tenant.remote_name}".encode()
    if not indexed:
        kind = PREPARED if plan.steps else PIECE
        where = (0, plan.number) if plan.steps else (plan.part, plan.offset)
        return OFFER.pack(kind + putting, number, client.number, ours.nbytes, *where) + names
    form, indices = pack_form(indexed.form), indexed.indices
    sizes = ours.nbytes, len(form), len(indices)
    head = OFFER.pack(INDEXED + putting, number, client.number, *sizes)
    return b"".join((head, indexed.width.to_bytes(), form, indices, names))
