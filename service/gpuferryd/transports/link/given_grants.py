"""The standing grants that a target has given: room into which a peer may put without asking.

A grant for small puts is a buffer, so each put is still checked before it touches its destination.
A grant for a prepared put is the destination itself. All that could refuse that put is checked in
advance, and the grant uses its tokens as a running transfer does, so revoking one fences it.
"""

from contextlib import suppress

from gpuferry._shared.pieces import MEMORY
from gpuferry.errors import Error
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import INLINE_BYTES, Mapping
from gpuferryd.core.planning.plan import Piece, TransferSide
from gpuferryd.core.transfers.transfer import UNREPORTED, Transfer
from gpuferryd.transports.channel import MOST_STANDING, OneWindowChannels, StandingChannel
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.staging.eager import Payload
from gpuferryd.transports.staging.numa import NodeBuffer
from gpuferryd.transports.staging.windows import Staging

_MOST_BUFFERS = 16


class StandingGrant:
    """Owns a channel, and a buffer or its use of some tokens, until it is closed and not in use."""

    channel: StandingChannel

    def __init__(self, given: "GivenGrants", like: Transfer, side: TransferSide | None) -> None:
        """With no `side`, it is of a buffer."""
        self._given, self.side, self.berth = given, side, 0
        #: What revoking and closing stop, and wait for.
        self.holder = holder = Transfer({like.priority: like.flow()})
        holder.priority, holder.direct = like.priority, like.direct
        self.buffer: Mapping | None = None
        #: By a transfer, or by whoever is making it.
        self.in_use, self.closed = True, False
        #: Stands in the owner's mailbox for the next put's notification.
        self._reserved: bytes | None = None
        if side:
            holder.use(like.accesses)
            holder.notification = like.notification
        # Deferred, since whoever stops it may be going through the set that its end changes.
        holder.on_stop = lambda _: given.link.poller.defer(self.close)

    def payload(self, size: int) -> Payload:
        assert self.buffer is not None
        payload = Payload(MEMORY[self.buffer.address : self.buffer.address + size])
        payload.lie_in(self.buffer, lambda: None)
        return payload

    def claim(self) -> None:
        self.in_use = True
        self._unreserve()

    def _unreserve(self) -> None:
        if self._reserved is not None:
            access = self.holder.accesses[0]
            access.mailbox.release(access, self._reserved)
            self._reserved = None

    def _reserve(self) -> None:
        if (notification := self.holder.notification) is not None:
            access = self.holder.accesses[0]
            access.mailbox.reserve(access, notification)
            self._reserved = notification
            # It must not take the last room from notifications that are really sent.
            access.mailbox.reserve(access, notification)
            access.mailbox.release(access, notification)

    def stand_again(self) -> bool:
        """Its user has succeeded. Call this before the peer hears so. False if it has closed."""
        self.in_use = False
        if not (self.closed or self.holder.failure or (self.side and self.channel.is_contended())):
            with suppress(Error):
                self._reserve()
                self.channel.renew()
                return True
        self.close()
        return False

    def give_up(self) -> None:
        """Its user no longer touches it, and has not succeeded by it."""
        self.in_use = False
        self.close()

    def close(self) -> None:
        self.closed, given = True, self._given
        given.by_berth.pop(self.berth, None)
        if hasattr(self, "channel"):
            self.channel.close()
        if not self.in_use and self in given.all:
            given.all.remove(self)
            self._unreserve()
            self.holder.on_stop = None
            for gpu in self.side.gpus if self.side else ():
                with suppress(Error):  # Or a write whose offer never came could surface later.
                    gpu.flush_remote_writes()
            self.holder.release(UNREPORTED)
            if self.buffer:
                given.link.poller.spawn(self._free(self.buffer))

    async def _free(self, buffer: Mapping) -> None:
        while buffer.releases:
            await buffer.releases.popitem()[1]()
        await self._given.link.poller.in_thread(buffer.undo.close)


class GivenGrants:
    """Those of one link. Each ends with its channel, at the latest when the link does."""

    def __init__(self, link: Link, staging: Staging) -> None:
        self.link, self._staging = link, staging
        self.all: set[StandingGrant] = set()
        self.by_berth: dict[int, StandingGrant] = {}

    def claim(self, berth: int) -> StandingGrant | None:
        """For the offer that names it. None if it has been closed meanwhile."""
        if (found := self.by_berth.get(berth)) and not found.in_use:
            found.claim()
            return found
        return None

    def consider(self, transfer: Transfer, side: TransferSide, message: pb.PeerMessage) -> None:
        """A put whose offer has asked for one has passed its checks."""
        if not (channels := self.link.one_window) or len(self.all) >= MOST_STANDING:
            return
        # A lease must count each transfer before a byte of it moves. And a NIC would go on taking
        # writes after a token's expiry for as long as this daemon is late with its timer.
        expires = any(access.expires for access in transfer.accesses)
        repeats = message.offer.prepared and not (transfer.observers or expires)
        if not (ours := (repeats and channels.introduce(transfer, side, True)) or b""):
            buffers = sum(not grant.side for grant in self.all)
            if side.nbytes > INLINE_BYTES or transfer.direct or buffers >= _MOST_BUFFERS:
                return
        self.all.add(grant := StandingGrant(self, transfer, side if ours else None))
        distances, purpose = (ours, message.distances), message.offer.wants_standing
        self.link.poller.spawn(self._make(grant, channels, distances, side, purpose))

    async def _make(
        self,
        grant: StandingGrant,
        channels: OneWindowChannels,
        distances: tuple[bytes, bytes],
        like: TransferSide,
        purpose: int,
    ) -> None:
        message, holder, link = pb.PeerMessage(), grant.holder, self.link
        standing, made = message.standing, False
        try:
            if channel := await channels.stand(holder, *distances):
                grant.channel, channel.on_closed = channel, grant.close
                side = grant.side or await self._new_buffer(grant, like)
                made = await channel.grant(holder, side, standing.grant)
        except Error:
            pass  # Its puts go on as they have done.
        finally:
            if not made:
                grant.give_up()
        if made and grant.stand_again():
            standing.purpose, standing.buffered = purpose, not grant.side
            if holder.notification is not None:
                standing.notify_bytes = len(holder.notification)
            grant.berth = standing.grant.berth
            self.by_berth[grant.berth] = grant
            link.send(message)

    async def _new_buffer(self, grant: StandingGrant, like: TransferSide) -> Piece:
        where = self.link.poller, self._staging.host, INLINE_BYTES, grant.channel.numa_node
        grant.buffer = buffer = await NodeBuffer(*where).mapping()
        for gpu in like.gpus:
            await gpu.admit(buffer)
        return Piece(buffer, buffer.address, buffer.size)
