"""Decode the compact frame whose values are an index array and a lease's token."""

import struct
from collections.abc import Sequence

from gpuferry._shared import compact
from gpuferry._shared.array_spec import MOST_INDICES
from gpuferryd.api.frame_kinds import Decoded
from gpuferryd.core.clients.client import Client
from gpuferryd.core.leases.handoffs import Handoffs
from gpuferryd.core.planning.indexed import Indexed
from gpuferryd.core.transfers.about import About
from gpuferryd.core.transfers.transfer import Transfer


def decode_handoff(handoffs: Handoffs, _: Client, description: bytes, size: int) -> Decoded:
    """A `FrameKind`, once it has `handoffs`."""
    (region, _token, form, width), token_size = compact.read_unopened(description)
    count, extra = divmod(size - token_size, width)
    if extra or not 0 <= count <= MOST_INDICES:
        raise struct.error("its index array does not fit")
    putting = description[0] != compact.UNOPENED

    def start(transfer: Transfer, values: Sequence[bytes]) -> bool:
        transfer.about = About(putting)  # Each lease may be on another node.
        ours = Indexed(region, "", form, values[0], width)
        handoffs.start(transfer, putting, ours, values[1].decode())
        return True

    return struct.Struct(f"{count * width}s{token_size}s").unpack_from, start
