"""Which NICs can serve one end of a transfer, and how each of them gets at its memory."""

import asyncio
from contextlib import ExitStack
from typing import TYPE_CHECKING

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.planning.plan import Piece, TransferSide
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.transports.channel import Addressing, TransferChannels
from gpuferryd.transports.rdma import topology, work
from gpuferryd.transports.rdma.channel import FIRST_NUMBER, LAST_NUMBER, QueuePairChannel
from gpuferryd.transports.rdma.registrations import NicMemory
from gpuferryd.transports.rdma.turns import SHORT_PER_LONG
from gpuferryd.transports.staging.windows import BUFFER_BYTES, even_size

if TYPE_CHECKING:
    from gpuferryd.transports.rdma.rails import Rails

_MOST_REASONS = 64


class RdmaChannels(TransferChannels):
    """Keeps the registrations that the transfer uses from being evicted, until `close`."""

    name, fallback = "rdma", "no_rail"

    def __init__(
        self, rails: "Rails", transfer: Transfer, side: TransferSide, receiving: bool
    ) -> None:
        self._rails, self._transfer, self._side, self._receiving = rails, transfer, side, receiving
        self.retries = 2 * len(rails.memories) + 2  # A rail is given up at its second failure.
        #: For each port of either node, how far it is from the transfer's memory on that node.
        self._ours, self._theirs = rails.one_window.distances(side), b""
        #: Why some NICs are of no use to this transfer, though they may be to others.
        self._ruled_out: dict[str, None] = {}
        self._known: dict[NicMemory, Addressing] = {}
        self._asking, self._held = asyncio.Lock(), ExitStack()
        self._written_directly = self._sender_stages = False

    def introduce(self, message: pb.PeerMessage) -> None:
        message.distances = self._ours
        if any(route.staged for route, _ in self._known.values()):
            message.staged = True

    def learn(self, message: pb.PeerMessage) -> None:
        self._theirs, self._sender_stages = message.distances, message.staged

    async def find_routes(self) -> list[Route]:
        """Register with the nearest NICs. A direct transfer goes on to farther ones if it must."""
        direct, routes = self._transfer.direct, list[Route]()
        side, ready = self._side, self._rails.one_window.ready[self._receiving]
        if not (direct or self._may_stage()) and all(it in ready for it in side.mappings):
            return routes
        nics = list(zip(self._ours, self._rails.memories, strict=True))
        for distance in sorted(set(self._ours)):
            tier = {nic: (await self._on(nic)).route for far, nic in nics if far == distance}
            for nic, route in tier.items():
                if direct and route.staged:
                    self._rule_out_nic(nic, route.reason)
            routes += tier.values()
            if not (direct and all(route.staged for route in tier.values())):
                break
        if not direct and not any(route.staged for route in routes):
            ready.update(side.mappings)
        return routes

    def _may_stage(self) -> bool:
        """As far as is known without a NIC."""
        side, settings = self._side, self._rails.memories[0].nic.settings
        gpudirect = settings.gpudirect_receive if self._receiving else settings.gpudirect_send
        is_fine = side.finer_than(settings.rdma_min_piece)
        return bool(side.unaddressable or is_fine or (side.gpus and not gpudirect))

    async def _on(self, nic: NicMemory) -> Addressing:
        if nic not in self._known:
            async with self._asking:
                self._known[nic] = self._known.get(nic) or await nic.addressing(
                    self._transfer, self._side, self._receiving, self._held
                )
        return self._known[nic]

    async def addressing(self, channel: QueuePairChannel) -> Addressing:
        return await self._on(channel.memory)

    async def buffer_addressing(
        self, channel: QueuePairChannel, buffer: Piece, held: ExitStack
    ) -> Addressing:
        return await channel.memory.addressing(self._transfer, buffer, self._receiving, held)

    def rule_out(self, channel: QueuePairChannel, reason: str) -> None:
        self._rule_out_nic(channel.memory, reason)

    def _rule_out_nic(self, useless: NicMemory, reason: str) -> None:
        self._ours = bytes(
            topology.OUT_OF_REACH if nic is useless else distance
            for nic, distance in zip(self._rails.memories, self._ours, strict=True)
        )
        self._ruled_out[reason] = None

    def peer_ruled_out(self, message: pb.PeerMessage) -> None:
        if len(self._ruled_out) < _MOST_REASONS:
            self._theirs = message.distances
            self._ruled_out[f"at the peer, {message.failure[:400]!r}"] = None

    def close(self) -> None:
        self._held.close()

    def windows(self) -> tuple[int, int]:
        rails, side = self._rails, self._side
        width, short = rails.width(self._ours, self._theirs), rails.window // SHORT_PER_LONG
        nearest = rails.nearest(self._ours, self._theirs)
        # Copies through buffers overlap only in different windows, so those are many and short.
        if (
            self._may_stage()
            or self._sender_stages
            or any(rail.turns.is_shared for rail in nearest)
        ):
            return max(short // 4, even_size(side.nbytes, width or 1, short)), width
        # It is cut more than it must be only for rails that would otherwise have nothing to do.
        at_once = max(2, sum(not rail.load for rail in nearest) if nearest else width)
        return max(short, even_size(side.nbytes, at_once, rails.window)), width

    async def take(
        self, transfer: Transfer, size: int, last_resort: bool
    ) -> QueuePairChannel | None:
        distances = self._ours, self._theirs
        return await self._rails.take(transfer, size, distances, self._on, last_resort)

    def why_none(self) -> str:
        return self._rails.why_none(self._ruled_out)

    def window_end(self, channel: QueuePairChannel, begin: int, end: int, staged: bool) -> int:
        end = min(end, begin + channel.room)
        if staged:
            return min(end, begin + even_size(end - begin, 1, BUFFER_BYTES))
        self._written_directly = True
        return min(end, self._side.window_end(begin, work.GRANT_PIECES))

    def make_visible(self) -> None:
        for gpu in self._side.gpus if self._written_directly else ():
            gpu.flush_remote_writes()

    def owns(self, number: int) -> bool:
        return FIRST_NUMBER <= number <= LAST_NUMBER

    def largest_grant(self) -> int:
        return self._side.nbytes

    def sending_channel(self, number: int) -> QueuePairChannel | None:
        return self._rails.outward(number)
