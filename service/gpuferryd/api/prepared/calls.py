"""Prepare and Release, and a Put or a Get that names a prepared transfer."""

import asyncio
import struct
from collections.abc import Awaitable
from dataclasses import replace

from gpuferry._shared import compact
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.api.frame_kinds import Decoded
from gpuferryd.api.transfers import TransferCalls, options_in
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.prepared.prepared import PreparedTable
from gpuferryd.core.prepared.transfers import PreparedTransfers
from gpuferryd.core.transfers.about import checked_label
from gpuferryd.core.transfers.request import Options
from gpuferryd.core.transfers.transfer import Transfer

_NO_VALUES = struct.Struct("")


class PreparedCalls:
    """As `Dispatch` wants them. It owns no state."""

    def __init__(self, node: Node, prepared: PreparedTransfers, calls: TransferCalls) -> None:
        self._node, self._transfers = node, node.transfers
        self._prepared, self._decoding = prepared, calls.decoding

    def prepare(
        self, client: Client, request: pb.PrepareRequest
    ) -> pb.PrepareResponse | Awaitable[pb.PrepareResponse]:
        self._transfers.check_open()
        if request.prepared:
            return self._restore(client, request)
        # Threads and hardware take part in it, so it goes on even if its caller hangs up.
        return asyncio.shield(self._node.poller.spawn(self._prepare(client, request)))

    def _restore(self, client: Client, request: pb.PrepareRequest) -> pb.PrepareResponse:
        """Too small a budget ends the client, whose starts would otherwise fail with no cause."""
        number, message = request.prepared, request.transfer
        try:
            what = request.put, _options_to_keep(message), self._decoding(message, request.put)
            self._prepared.restore(client, number, *what, request.ByteSize())
        except LimitExceeded as error:
            reason = LimitExceeded(f"its prepared transfers cannot be brought back: {error}")
            self._node.detach(client, reason)
            raise
        return pb.PrepareResponse(prepared=number)

    async def _prepare(self, client: Client, request: pb.PrepareRequest) -> pb.PrepareResponse:
        options = _options_to_keep(message := request.transfer)
        with client.budgets.queued_bytes.held(request.ByteSize()):
            number = await self._prepared.prepare(
                client, request.put, options, self._decoding(message, request.put)
            )
        return pb.PrepareResponse(prepared=number)

    @staticmethod
    def release(client: Client, request: pb.ReleaseRequest) -> None:
        client.state(PreparedTable).release(request.prepared)

    def start(self, transfer: Transfer, message: pb.Transfer, putting: bool) -> None:
        if message.sources or message.destinations or message.HasField("piece"):
            raise InvalidRequest("prepared: cannot be combined with selections or a piece")
        prepared = transfer.client.state(PreparedTable).find(message.prepared)
        if prepared.putting != putting:
            raise InvalidRequest(f"prepared: it was made for {'Get' if putting else 'Put'}")
        given, kept = options_in(message), prepared.options
        timeout = given.timeout if message.HasField("timeout") else kept.timeout
        options = given._replace(
            timeout=timeout, priority=kept.priority, direct=kept.direct, transport=kept.transport
        )
        label = transfer.about.label
        transfer.about = replace(prepared.about, label=label) if label else prepared.about
        self._transfers.apply(transfer, options)
        self._prepared.start(transfer, prepared)

    def decode_frame(self, client: Client, description: bytes, size: int) -> Decoded:
        """A `FrameKind`."""
        if size:
            raise struct.error("it has values")
        number = compact.PREPARED_FIELDS.unpack_from(description)[1]
        return _NO_VALUES.unpack_from, self._prepared.template(client, number)


def _options_to_keep(message: pb.Transfer) -> Options:
    if message.HasField("piece") or message.prepared:
        raise InvalidRequest("transfer: Prepare takes sources and destinations")
    label = checked_label(message.label)
    return options_in(message)._replace(
        notification=None, after=(), ready=(), held=False, label=label
    )
