"""Pinned host buffers, in pools of a fixed size, and the packing of windows into them."""

from typing import cast

from gpuferry.v1.ferry_pb2 import StagingStatus
from gpuferryd.config.settings import MIB, Settings
from gpuferryd.core.memory.device import Buffer, Gpu, Host, Mapping, Place, admit
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.planning.layout import ScatterList
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.devices.owner import Served
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.staging.small import SMALL_BYTES, SmallCopies

#: At most `STAGING_WINDOW`, which a GPU gathers at once.
LARGE = 14 * MIB


class Staging:
    def __init__(self, settings: Settings, poller: Poller, host: Host) -> None:
        self.host = host
        self.width = (settings.staging_bytes - SMALL_BYTES) // (2 * LARGE)
        # Apart, or two nodes that put to each other could each wait for the other's buffers.
        self.sending = Pool(Buffer(host, LARGE) for _ in range(self.width))
        self.receiving = Pool(Buffer(host, LARGE) for _ in range(self.width))
        self.small = SmallCopies(poller, host, self.pack)

    def status(self) -> list[StagingStatus]:
        pools = (
            ("sending", self.sending.lent * LARGE, self.width * LARGE),
            ("receiving", self.receiving.lent * LARGE, self.width * LARGE),
            ("small", self.small.used_bytes, SMALL_BYTES),
        )
        return [
            StagingStatus(pool=name, used_bytes=used, limit_bytes=limit)
            for name, used, limit in pools
        ]

    async def pack(
        self,
        transfer: Transfer,
        side: TransferSide,
        begin: int,
        end: int,
        buffer: Mapping,
        outward: bool,
    ) -> None:
        """Copy a window into a buffer, or unless `outward` out of it."""
        at = buffer.address
        for place, scatter_list in side.scatter_lists(begin, end):
            await self.pack_cut(transfer, place, scatter_list, buffer, at, outward)
            at += scatter_list.size

    async def pack_cut(
        self,
        transfer: Transfer,
        place: Place,
        scatter_list: ScatterList,
        buffer: Mapping,
        at: int,
        outward: bool,
    ) -> None:
        packed = ScatterList(at, scatter_list.size)
        if isinstance(place, Served):
            assert at == buffer.address
            await place.pack(transfer, scatter_list, buffer, outward)
        elif place is self.host:
            await self.host.copy(
                transfer, *((scatter_list, packed) if outward else (packed, scatter_list))
            )
        else:
            await admit(gpu := cast(Gpu, place), buffer)
            if outward:
                await gpu.send(transfer, scatter_list, packed.runs())
            else:
                await gpu.fetch(transfer, packed.runs(), scatter_list)
