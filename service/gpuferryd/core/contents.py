"""Read and write a region's bytes on behalf of a client that cannot map it."""

import ctypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gpuferry.errors import LimitExceeded
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.clients import Client
from gpuferryd.core.device import Buffer, Host, Mapping, check_writable
from gpuferryd.core.layout import Cut
from gpuferryd.core.owner import Served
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
        async with self._buffer(client, request.region, part.mapping, size, True) as (
            transfer,
            buffer,
        ):
            await self._move(
                transfer, part.mapping, Cut(part.address + request.offset, size), buffer, True
            )
            data = ctypes.string_at(buffer.address, size)
        return pb.ReadResponse(data=data, remaining=length - size)

    async def write(self, client: Client, request: pb.WriteRequest) -> pb.WriteResponse:
        data = request.data
        size = len(data)
        if size >= _BUFFER:
            raise LimitExceeded(f"data: a chunk must be under 4 MiB, not {size} bytes")
        part = checked_part(client.region(request.region), request.part, request.offset, size)
        if part.mapping and size:
            check_writable([part.mapping])
            cut = Cut(part.address + request.offset, size)
            async with self._buffer(client, request.region, part.mapping, size, False) as (
                transfer,
                buffer,
            ):
                ctypes.memmove(buffer.address, data, size)
                await self._move(transfer, part.mapping, cut, buffer, False)
        return pb.WriteResponse(nbytes=size)

    async def _move(
        self, transfer: Transfer, mapping: Mapping, cut: Cut, buffer: Mapping, outward: bool
    ) -> None:
        if isinstance(mapping.device, Served):
            return await mapping.device.pack(transfer, cut, buffer, outward)
        theirs, ours = (mapping, cut.address), (buffer, buffer.address)
        source, destination = (theirs, ours) if outward else (ours, theirs)
        return await self._transport.run(transfer, piece_plan(*source, *destination, cut.size))

    @asynccontextmanager
    async def _buffer(
        self, client: Client, region: int, mapping: Mapping, size: int, outward: bool
    ) -> AsyncIterator[tuple[Transfer, Mapping]]:
        """A buffer, and a transfer that keeps the region from being unmapped meanwhile."""
        transfer, access = Transfer(client.flows), client.region(region).own
        access.transfers.add(transfer)
        # An owner may stall, so it is awaited only in a slot of its own.
        pool = (
            mapping.device.owner.slots(outward)
            if isinstance(mapping.device, Served)
            else self._buffers
        )
        try:
            with client.budgets.queued_bytes.held(size):
                async with pool.lend(transfer, size) as buffer:
                    yield transfer, await buffer.mapping()
        finally:
            access.transfers.discard(transfer)
            transfer.announce(Outcome(None, size, 0.0, Route("local", "copy")))
