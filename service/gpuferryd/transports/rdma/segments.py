"""Choose rails for each window's own GPU, when a side of a transfer lies on several.

A *segment* is a range of a side that lies on one device. The sender tells the receiver its own, and
the receiver cuts windows at those of both ends. Each window is then served by the channels for its
two devices alone, so a GPU's memory is registered only with the NICs that carry it.
"""

from bisect import bisect_right
from operator import itemgetter
from typing import TYPE_CHECKING

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import Device
from gpuferryd.core.planning.plan import TransferSide
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.transports.channel import on_device
from gpuferryd.transports.rdma.topology import OUT_OF_REACH
from gpuferryd.transports.rdma.transfer_channels import RdmaChannels

if TYPE_CHECKING:
    from gpuferryd.transports.rdma.rails import Rails

# A side whose segments are more or on average shorter is taken as a whole. Its windows would be too
# short to be worth a grant each.
_MOST_SEGMENTS, _LEAST_BYTES = 4096, 1 << 20


class SegmentedChannels(RdmaChannels):
    """The channels for a whole side. It owns those that it makes for segments, until `close`."""

    def __init__(
        self, rails: "Rails", transfer: Transfer, side: TransferSide, receiving: bool
    ) -> None:
        super().__init__(rails, transfer, side, receiving)
        #: Our side as each of its devices holds it. Empty if it is taken as a whole.
        self._views = _views(rails, side) if len(side.devices) > 1 else {}
        #: The sender's latest introduction, and where its segments begin, with their distances.
        self._introduction: pb.PeerMessage | None = None
        self._their_segments: list[tuple[int, bytes]] = []
        self._narrowed: dict[tuple[Device | None, bytes], RdmaChannels] = {}

    def introduce(self, message: pb.PeerMessage) -> None:
        super().introduce(message)
        if not self._views:
            return
        whole, distances = message.distances, dict[Device, bytes]()
        for device in self._views:
            self._channels(device, b"").introduce(message)
            distances[device] = _unless_ruled_out(message.distances, whole)
        for begin, device in self._side.devices:
            message.segments.add(begin=begin, distances=distances[device])
        # An older receiver knows only these.
        for own in distances.values():
            whole = _unless_ruled_out(whole, own)
        message.distances = whole

    def learn(self, message: pb.PeerMessage) -> None:
        super().learn(message)
        self._note(message)

    def peer_ruled_out(self, message: pb.PeerMessage) -> None:
        super().peer_ruled_out(message)
        self._note(message)

    def _note(self, message: pb.PeerMessage) -> None:
        self._introduction = message
        if segments := message.segments:
            found = ((it.begin, it.distances[:64]) for it in segments[:_MOST_SEGMENTS])
            self._their_segments = sorted(it for it in found if it[0] < self._side.nbytes)

    async def find_routes(self) -> list[Route]:
        if not self._views:
            return await super().find_routes()
        each = [await self._channels(device, b"").find_routes() for device in self._views]
        # A direct transfer needs a way for every device.
        staged = (routes for routes in each if all(route.staged for route in routes))
        return next(staged, each[0])

    def edges(self) -> list[int]:
        ours = self._side.devices if self._views else ()
        return [begin for begin, _ in (*ours, *self._their_segments)]

    def for_window(self, begin: int, end: int) -> RdmaChannels:
        device, theirs = None, b""
        if self._views:
            device, until = self._side.device_at(begin, end)
            if until < end:  # An older receiver cuts its windows anywhere.
                return self
        elif not self._their_segments:
            return self
        if after := bisect_right(self._their_segments, begin, key=itemgetter(0)):
            theirs = self._their_segments[after - 1][1]
        elif self._introduction:
            theirs = self._introduction.distances
        return self._channels(device, theirs)

    def _channels(self, device: Device | None, theirs: bytes) -> RdmaChannels:
        """For one of our devices or all, and the sender's memory at these distances."""
        if (device, theirs) not in self._narrowed:
            side = self._views[device] if device else self._side
            made = RdmaChannels(self._rails, self._transfer, side, self._receiving)
            if self._introduction:
                told = pb.PeerMessage()
                told.CopyFrom(self._introduction)
                told.distances = theirs
                made.learn(told)
                if told.failure:
                    made.peer_ruled_out(told)
            self._narrowed[device, theirs] = made
        return self._narrowed[device, theirs]

    def make_visible(self) -> None:
        super().make_visible()
        for channels in self._narrowed.values():
            channels.make_visible()

    def close(self) -> None:
        super().close()
        for channels in self._narrowed.values():
            channels.close()


def _views(rails: "Rails", side: TransferSide) -> dict[Device, TransferSide]:
    """For each device, the side with that one's mappings only. Empty if that gains nothing."""
    if side.unaddressable or len(side.devices) > min(_MOST_SEGMENTS, side.nbytes // _LEAST_BYTES):
        return {}
    views = {it: on_device(side, it) for it in dict.fromkeys(it for _, it in side.devices)}
    return views if len(set(map(rails.distances, views.values()))) > 1 else {}


def _unless_ruled_out(distances: bytes, others: bytes) -> bytes:
    return bytes(b if b == OUT_OF_REACH else a for a, b in zip(distances, others, strict=True))
