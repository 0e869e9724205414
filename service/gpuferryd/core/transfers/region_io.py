"""Read and write a region's bytes on behalf of a client that cannot map it."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gpuferry.errors import LimitExceeded
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import Buffer, Host, Mapping, check_writable
from gpuferryd.core.memory.regions import Region
from gpuferryd.core.planning.layout import ScatterList
from gpuferryd.core.planning.piece import checked_part, piece_plan
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Outcome, Route, Transfer
from gpuferryd.core.transfers.transport import Transport
from gpuferryd.devices.owner import Served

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
            length = part.spec.nbytes - request.offset
        size = min(length, READ_CHUNK)
        if not part.mapping or not size:
            return pb.ReadResponse()
        scatter_list = ScatterList(part.address + request.offset, size)
        data = await self._move(client, region, part.mapping, scatter_list, None)
        return pb.ReadResponse(data=data, remaining=length - size)

    async def write(self, client: Client, request: pb.WriteRequest) -> pb.WriteResponse:
        data = request.data
        size = len(data)
        if size >= _BUFFER:
            raise LimitExceeded(f"data: a chunk must be under 4 MiB, not {size} bytes")
        region = client.region(request.region)
        part = checked_part(region, request.part, request.offset, size)
        if part.mapping and size:
            check_writable([part.mapping])
            scatter_list = ScatterList(part.address + request.offset, size)
            await self._move(client, region, part.mapping, scatter_list, data)
        return pb.WriteResponse(nbytes=size)

    async def _move(
        self,
        client: Client,
        region: Region,
        mapping: Mapping,
        scatter_list: ScatterList,
        data: bytes | None,
    ) -> bytes:
        """Write `data` over a cut, or with None read it."""
        size, reading = scatter_list.size, data is None
        served = mapping.device if isinstance(mapping.device, Served) else None
        # An owner may stall, so it is awaited only in a slot of its own.
        pool = served.owner.slots(reading) if served else self._buffers
        with _using(client, region) as transfer, client.budgets.queued_bytes.held(size):
            async with pool.lend(transfer, size) as lent:
                buffer = await lent.mapping()
                if data is not None:
                    ctypes.memmove(buffer.address, data, size)
                if served:
                    await served.pack(transfer, scatter_list, buffer, reading)
                else:
                    theirs, ours = (mapping, scatter_list.address), (buffer, buffer.address)
                    source, destination = (theirs, ours) if reading else (ours, theirs)
                    await self._transport.run(transfer, piece_plan(*source, *destination, size))
                return ctypes.string_at(buffer.address, size) if reading else b""


class _Access(Transfer):
    """One Read or Write, as the code that moves its bytes sees it."""

    def __init__(self, client: Client, region: Region) -> None:
        super().__init__(client.flows)
        self._region = region.number

    def regions(self) -> Iterable[int]:
        return (self._region,)


@contextmanager
def _using(client: Client, region: Region) -> Iterator[Transfer]:
    """A transfer that keeps the region from being unmapped."""
    region.own.transfers.add(transfer := _Access(client, region))
    try:
        yield transfer
    finally:
        region.own.transfers.discard(transfer)
        transfer.announce(Outcome(None, 0, 0.0, Route("local", "copy")))
