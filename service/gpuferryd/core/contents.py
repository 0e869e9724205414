"""Read and write a region's bytes on behalf of a client that cannot map it."""

import ctypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gpuferry.errors import LimitExceeded
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.clients import Client
from gpuferryd.core.device import Buffer, Host, Mapping
from gpuferryd.core.piece import checked_part, piece_plan
from gpuferryd.core.scheduling import Pool
from gpuferryd.core.transfer import Outcome, Route, Transfer
from gpuferryd.core.transport import Transport

READ_CHUNK = 2 << 20
_BUFFER = 4 << 20


class Contents:
    def __init__(self, host: Host, transport: Transport) -> None:
        self._transport = transport
        self._buffers = Pool(Buffer(host, _BUFFER) for _ in range(2))

    async def read(self, client: Client, request: pb.ReadRequest) -> pb.ReadResponse:
        region, length = client.region(request.region), request.length
        part = checked_part(region, request.part, request.offset, length)
        if not request.HasField("length"):
            length = part.form.nbytes - request.offset
        size = min(length, READ_CHUNK)
        if not part.mapping or not size:
            return pb.ReadResponse()
        async with self._buffer(client, request.region, size) as (transfer, buffer):
            plan = piece_plan(
                part.mapping, part.address + request.offset, buffer, buffer.address, size
            )
            await self._transport.run(transfer, plan)
            data = ctypes.string_at(buffer.address, size)
        return pb.ReadResponse(data=data, remaining=length - size)

    async def write(self, client: Client, request: pb.WriteRequest) -> pb.WriteResponse:
        data = request.data
        size = len(data)
        if size >= _BUFFER:
            raise LimitExceeded(f"data: a chunk must be under 4 MiB, not {size} bytes")
        part = checked_part(client.region(request.region), request.part, request.offset, size)
        if part.mapping and size:
            async with self._buffer(client, request.region, size) as (transfer, buffer):
                ctypes.memmove(buffer.address, data, size)
                address = part.address + request.offset
                plan = piece_plan(buffer, buffer.address, part.mapping, address, size)
                await self._transport.run(transfer, plan)
        return pb.WriteResponse(nbytes=size)

    @asynccontextmanager
    async def _buffer(
        self, client: Client, region: int, size: int
    ) -> AsyncIterator[tuple[Transfer, Mapping]]:
        """A buffer, and a transfer that keeps the region from being unmapped meanwhile."""
        transfer, access = Transfer(client.flows), client.region(region).own
        access.transfers.add(transfer)
        try:
            with client.budgets.queued_bytes.held(size):
                async with self._buffers.lend(transfer, size) as buffer:
                    yield transfer, await buffer.mapping()
        finally:
            access.transfers.discard(transfer)
            transfer.announce(Outcome(None, size, 0.0, Route("local", "copy")))
