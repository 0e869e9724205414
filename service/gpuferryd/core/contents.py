"""Read and write a region's bytes on behalf of a client that cannot map it."""

import ctypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.clients import Client
from gpuferryd.core.device import Buffer, Host, Mapping
from gpuferryd.core.layout import Layout
from gpuferryd.core.plan import Leg, Plan
from gpuferryd.core.regions import Part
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
        length = request.length if request.HasField("length") else None
        part, length = _checked(client, request.region, request.part, request.offset, length)
        size = min(length, READ_CHUNK)
        if not part.mapping or not size:
            return pb.ReadResponse()
        async with self._buffer(client, request.region, size) as (transfer, buffer):
            plan = _plan(part.mapping, part.address + request.offset, buffer, buffer.address, size)
            await self._transport.run(transfer, plan)
            data = ctypes.string_at(buffer.address, size)
        return pb.ReadResponse(data=data, remaining=length - size)

    async def write(self, client: Client, request: pb.WriteRequest) -> pb.WriteResponse:
        data = request.data
        size = len(data)
        if size >= _BUFFER:
            raise LimitExceeded(f"data: a chunk must be under 4 MiB, not {size} bytes")
        part, _ = _checked(client, request.region, request.part, request.offset, size)
        if part.mapping and size:
            async with self._buffer(client, request.region, size) as (transfer, buffer):
                ctypes.memmove(buffer.address, data, size)
                address = part.address + request.offset
                plan = _plan(buffer, buffer.address, part.mapping, address, size)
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
            for ending in transfer.endings:
                ending(Outcome(None, size, 0.0, Route("local", "copy")))


def _checked(
    client: Client, region: int, position: int, offset: int, length: int | None
) -> tuple[Part, int]:
    parts = client.region(region).parts
    if position >= len(parts):
        raise InvalidRequest(f"part: no part {position} among {len(parts)}")
    part = parts[position]
    size = part.form.nbytes
    if not part.form.contiguous:
        raise InvalidRequest(f"{part} is not contiguous")
    if offset + (length or 0) > size:
        raise InvalidRequest(
            f"offset {offset} and length {length} are outside the {size} bytes of {part}"
        )
    return part, size - offset if length is None else length


def _plan(source: Mapping, read_at: int, destination: Mapping, write_at: int, size: int) -> Plan:
    leg = Leg(0, size, source.device, destination.device)
    return Plan(Layout.of(read_at, size), Layout.of(write_at, size), [leg], {source}, {destination})
