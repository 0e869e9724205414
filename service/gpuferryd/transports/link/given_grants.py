"""Decide which standing grants a target gives on one link, and make them."""

from contextlib import suppress

from gpuferry.errors import Error, LimitExceeded
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import MIB
from gpuferryd.core.memory.device import INLINE_BYTES, Gpu, Mapping
from gpuferryd.core.planning.indexed import IndexedSide
from gpuferryd.core.planning.plan import Piece, TransferSide
from gpuferryd.core.transfers.transfer import UNREPORTED, Route, Transfer
from gpuferryd.transports.channel import MOST_STANDING, OneWindowChannels, on_device
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.standing_grant import EAGER_PATH, StandingGrant
from gpuferryd.transports.link.window_buffers import gathered
from gpuferryd.transports.staging.numa import NodeBuffer
from gpuferryd.transports.staging.windows import Staging

_MOST_SMALL_BUFFERS = 16
# A first window that passes through a buffer at either end, as the later ones will. A 400 Gb/s NIC
# takes 84 us for it, which is about as long as their grants take.
_BUFFERED_BYTES = 4 * MIB
# One that is copied once more than it would otherwise be. That must take less than the round trip
# that it saves. So it has no more pieces than a GPU copies with no kernel, which may have to wait.
_COPIED_BYTES, _COPIED_PIECES = MIB, 4
# A GPU's smaller allocations share a page with others, and a NIC is given whole pages.
_GPU_PAGE = 2 * MIB
_SMALL = "a small put goes through a buffer that was granted in advance"
_CHECKED_FIRST = "the put waits in a buffer until it has been counted and checked"


class GivenGrants:
    """Those of one link. Each ends with its channel, at the latest when the link does."""

    def __init__(self, link: Link, staging: Staging) -> None:
        self._link, self._staging = link, staging
        self._all: set[StandingGrant] = set()
        self._by_berth: dict[int, StandingGrant] = {}
        #: This link's part of `standing_bytes`.
        self._buffered = 0

    def claim(self, berth: int) -> StandingGrant | None:
        """For the offer that names it. None if it has been closed meanwhile."""
        if (found := self._by_berth.get(berth)) and not found.in_use:
            found.claim()
            return found
        return None

    def _forget(self, grant: StandingGrant) -> None:
        self._all.remove(grant)
        self._by_berth.pop(grant.berth, None)

    def consider(self, transfer: Transfer, side: TransferSide, message: pb.PeerMessage) -> None:
        """A put whose offer has asked for one has passed its checks, and has not been stopped."""
        link, offer = self._link, message.offer
        if not (channels := link.one_window) or len(self._all) >= MOST_STANDING or not side.nbytes:
            return
        # Whether its bytes may land in the destination before its offer has come.
        may_land = offer.prepared and _can_be_checked_in_advance(transfer, side, offer)
        if may_land and channels.introduce(transfer, side, True):
            is_small = False  # All of the destination will do, which older peers take too.
        else:
            has_room = sum(not it.side for it in self._all) < _MOST_SMALL_BUFFERS
            is_small = side.nbytes <= INLINE_BYTES and has_room and not transfer.direct
            if not (is_small or (offer.prepared and offer.HasField("clock"))):
                return
            # Its other devices may yet have it refused, after the first had been written.
            if transfer.direct and not (may_land and side.device):
                return
        own, purpose = None if is_small else side, offer.wants_standing
        grant = StandingGrant(link.poller, self._staging, transfer, own, self._forget)
        self._all.add(grant)
        link.poller.spawn(self._make(grant, channels, side, message, purpose, may_land))

    async def _make(
        self,
        grant: StandingGrant,
        channels: OneWindowChannels,
        side: TransferSide,
        asked: pb.PeerMessage,
        purpose: int,
        may_land: bool,
    ) -> None:
        message, holder = pb.PeerMessage(), grant.holder
        standing, made = message.standing, False
        room: TransferSide | None
        first = side if side.device else on_device(side, side.devices[0][1])
        theirs = asked.segments[0].distances if asked.segments else asked.distances
        try:
            ours = channels.distances(first) if grant.side else b""
            if channel := await channels.stand(holder, ours, theirs):
                grant.channel, channel.on_closed = channel, grant.close
                if not grant.side:
                    room = await self._small_buffer(grant, channels, side)
                else:
                    grant.end = side.device_at(0, _longest(channels, asked))[1]
                    room = await self._first_window(grant, channels, first, asked, may_land)
                standing.grant.end = grant.end
                made = room is not None and await channel.grant(holder, room, standing.grant)
        except Error:
            pass  # Its puts go on as they have done.
        finally:
            if not made:
                grant.give_up()
        if made and grant.stand_again():
            grant.end, grant.berth = standing.grant.end, standing.grant.berth
            self._by_berth[grant.berth], standing.purpose = grant, purpose
            _state_terms(standing, grant, asked.offer, self._link.poller.loop.time())
            self._link.send(message)

    async def _small_buffer(
        self, grant: StandingGrant, channels: OneWindowChannels, like: TransferSide
    ) -> Piece:
        grant.end, grant.route = INLINE_BYTES, Route(channels.name, EAGER_PATH, True, _SMALL)
        return await self._host_buffer(grant, like)

    async def _first_window(
        self,
        grant: StandingGrant,
        channels: OneWindowChannels,
        side: TransferSide,
        asked: pb.PeerMessage,
        may_land: bool,
    ) -> TransferSide | None:
        """Find its memory, and settle the grant's route and end. The `side` is on one device."""
        holder, device = grant.holder, side.device
        grant.route = route = await grant.channel.route_to(holder, side)
        if may_land and not route.staged:
            return side
        if holder.direct or not asked.offer.HasField("clock") or grant.channel.is_contended():
            return None
        grant.end = min(grant.end, _COPIED_BYTES if side.unaddressable else _BUFFERED_BYTES)
        if not route.staged:
            grant.route = Route(channels.name, EAGER_PATH, True, _CHECKED_FIRST)
            end = side.window_end(0, _COPIED_PIECES) if side.gpus else grant.end
            grant.end = min(grant.end, end, _COPIED_BYTES)
            if grant.end < side.nbytes:  # So small a head start is not worth a copy.
                return None
        gpu = device if isinstance(device, Gpu) and "small_pieces" in route.causes else None
        self._charge(grant, channels, size := grant.end + -grant.end % (_GPU_PAGE if gpu else 1))
        buffer = await self._gpu_buffer(grant, gpu, size) if gpu else None
        buffer = buffer or await self._host_buffer(grant, side)
        if not may_land:  # A lease would take the holder for one of its running transfers.
            holder.release(UNREPORTED)
        return buffer

    def _charge(self, grant: StandingGrant, channels: OneWindowChannels, size: int) -> None:
        """A link may have as much as it leaves free, so whoever comes later finds room too."""
        budget = channels.standing_bytes
        if self._buffered + size > budget.left - size:
            raise LimitExceeded("this link has its share of the buffers for standing grants")
        grant.charges.enter_context(budget.held(size))
        grant.charges.callback(self._count_buffered, -size)
        self._count_buffered(size)

    def _count_buffered(self, size: int) -> None:
        self._buffered += size

    @staticmethod
    async def _gpu_buffer(grant: StandingGrant, gpu: Gpu, size: int) -> Piece | None:
        """None if there is no room for one, or the channel cannot reach it."""
        with suppress(LimitExceeded):
            piece = _own(grant, await gpu.allocate(size))
            if not (route := await grant.channel.route_to(grant.holder, piece)).staged:
                grant.route = gathered(grant.route, route)
                return piece
            grant.route = grant.route.joined(route)
            await grant.free_buffer()
        return None

    async def _host_buffer(self, grant: StandingGrant, like: TransferSide) -> Piece:
        where = self._link.poller, self._staging.host, grant.end, grant.channel.numa_node
        piece = _own(grant, await NodeBuffer(*where).mapping())
        for gpu in like.gpus:
            await gpu.admit(piece.mapping)
        return piece


def _own(grant: StandingGrant, buffer: Mapping) -> Piece:
    grant.buffer = buffer
    return Piece(buffer, buffer.address, grant.end)


def _can_be_checked_in_advance(transfer: Transfer, side: TransferSide, offer: pb.Offer) -> bool:
    """Whether nothing would be left that could refuse the next put like this one."""
    if transfer.observers:  # Another holder's transfer may take a lease's last count at any time.
        return False
    if offer.HasField("indexed") and not isinstance(side, IndexedSide):
        return False  # It is planned anew each time, for which there may be no room.
    return offer.HasField("clock") or not any(access.expires for access in transfer.accesses)


def _longest(channels: OneWindowChannels, asked: pb.PeerMessage) -> int:
    """How far a first window may go, for all that the sender has said."""
    end = min(asked.offer.nbytes, channels.largest)
    if len(asked.segments) > 1:
        end = min(end, asked.segments[1].begin or end)
    return min(end, _BUFFERED_BYTES) if asked.staged or asked.served else end


def _state_terms(standing: pb.Standing, grant: StandingGrant, offer: pb.Offer, now: float) -> None:
    standing.buffered, holder = not grant.is_destination, grant.holder
    if standing.buffered:
        return
    if holder.notification is not None:
        standing.notify_bytes = len(holder.notification)
    # Our timer fences it at expiry, but may be late. So the sender stops by itself: early by the
    # time since its offer, and by more than two clocks drift apart.
    if expires := [access.expires for access in holder.accesses if access.expires]:
        standing.good_until = offer.clock + 0.999 * (min(expires) - now)
