"""The windows of one transfer. Its receiver grants them and its sender pushes, put or get."""

import asyncio
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any, TypeVar

from gpuferry.errors import Unavailable, Unsupported
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import Buffer, Mapping, check_writable
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.planning.layout import ScatterList
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.stalls import Attempt, StallTracker
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.transports.channel import Channel
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.routes import Routes
from gpuferryd.transports.rdma import work
from gpuferryd.transports.rdma.transfer_channels import Reaches
from gpuferryd.transports.staging.buffers import LARGE, Staging
from gpuferryd.transports.staging.windows import run_windows
from gpuferryd.transports.tcp import fabric as sockets

T = TypeVar("T")

# More than any receiver has channels, with room for windows that it has granted again.
_MOST_PUSHES = 2048


class _Ranges:
    def __init__(self, size: int) -> None:
        self._size = self.left = size

    def take(self, size: int, expanded: bool) -> tuple[int, int]:
        begin, self.left = self._size - self.left, max(0, self.left - size)
        return begin, self._size - self.left


def _even(nbytes: int, width: int, largest: int) -> int:
    """The size of as few windows as will do, shared evenly among `width` channels."""
    rounds = -(-nbytes // (width * largest)) or 1
    size = -(-nbytes // (width * rounds))
    return min(largest, size + -size % 4096)


async def _borrow(pool: Pool[T], transfer: Transfer, size: int, held: ExitStack) -> T:
    held.callback(pool.give, lent := await pool.take(transfer, size))
    return lent


class Pipeline:
    def __init__(
        self,
        link: Link,
        staging: Staging,
        number: int,
        transfer: Transfer,
        side: TransferSide,
        receiving: bool,
        party: StallTracker,
    ) -> None:
        self._party = party
        self._link, self._staging, self._number = link, staging, number
        self._transfer, self._side, self._receiving = transfer, side, receiving
        self._tcp = link.sockets.width > 0 and transfer.transport != "rdma"
        self._rails = link.rails if transfer.transport != "tcp" else None
        self._no_rdma = link.no_rdma if transfer.transport != "tcp" else ""
        if not (self._tcp or self._rails):
            reason = self._no_rdma or "tcp is not among both daemons' --transports"
            raise Unsupported(f"transport: {transfer.transport} cannot be used: {reason}")
        check_writable(side.mappings if receiving else ())
        self._on_tcp = sockets.route_for(side)
        #: Whether this side is staged if it goes by TCP.
        self.staged = self._on_tcp.staged
        self._reaches = Reaches(self._rails, transfer, side, receiving)
        #: Grants are honoured only while this is set.
        self.sending = False
        #: Bytes handed to the wire.
        self.pushed = 0
        self._pushes: set[asyncio.Task[None]] = set()
        self.routes = Routes("rdma" if self._rails else "tcp")
        if self._no_rdma:  # Both ends know it, so the verdict need not repeat it.
            self.routes.fell_to_tcp(self._no_rdma if link.dialled else "", "no_rdma")
        self._unflushed = False

    async def survey(self) -> None:
        """Register with NICs now, so that no channel waits for it, or refuse a direct transfer."""
        direct = self._transfer.direct
        if not self._side.nbytes or (self._receiving and not direct):
            return
        routes = [self._on_tcp] * self._tcp + await self._reaches.nearest()
        if direct and all(route.staged for route in routes):
            reason = reduce(Route.joined, routes, Route("", "", True, self._no_rdma)).reason
            raise Unsupported(f"direct: the bytes would bounce through host memory: {reason}")

    def _give_up(self, berth: Channel, reason: str) -> None:
        self._reaches.rule_out(berth.domain, reason)
        if not self._receiving:
            news = pb.PeerMessage(cue=pb.CUE_OUT_OF_REACH, failure=reason)
            self._link.send(self.introduced(news))
            berth.close()

    def hear(self, message: pb.PeerMessage) -> None:
        if message.HasField("grant"):
            self._granted(message.grant)
        else:
            self._reaches.peer_ruled_out(message.distances, message.failure)

    def introduced(self, message: pb.PeerMessage) -> pb.PeerMessage:
        """An offer or its acceptance, with what a receiver must know of our side."""
        message.id, message.distances = self._number, self._reaches.ours
        message.served = self._side.served
        return message

    def _cuts(self, begin: int, end: int) -> Iterable[ScatterList]:
        return (scatter_list for _, scatter_list in self._side.scatter_lists(begin, end))

    async def _keys(
        self, berth: Channel, lent: Buffer, held: ExitStack
    ) -> tuple[Mapping, Any] | None:
        """A buffer and its keys. A channel that cannot even reach that is of no use."""
        buffer = await lent.mapping()
        whole = TransferSide.of_piece(buffer, buffer.address, buffer.size)
        route, keys = await berth.domain.reach(self._transfer, whole, self._receiving, held)
        if route.staged:
            self._give_up(berth, route.reason)
            return None
        return buffer, keys

    async def receive(self, sender_staged: bool, sender: pb.PeerMessage) -> None:
        """Returns once every byte is visible."""
        nbytes, rails, width = self._side.nbytes, self._rails, self._link.sockets.width
        self._reaches.theirs = sender.distances
        staged = self.staged or sender_staged
        self._tcp &= not (staged and self._transfer.direct)
        self._largest_on_tcp = LARGE if staged else sockets.LARGEST
        if rails and (berths := rails.berths(self._reaches.ours, sender.distances)):
            size = max(rails.window // 4, _even(nbytes, berths, rails.window))
            width = max(width, berths)
        else:
            size = max(sockets.SMALLEST, _even(nbytes, width or 1, self._largest_on_tcp))
        try:
            await run_windows(self._transfer, _Ranges(nbytes), self._receive, size, width + 1)
        finally:  # After a failure too, or a late write could surface later.
            for gpu in self._side.gpus if self._unflushed else ():
                gpu.flush_remote_writes()

    async def _receive(self, begin: int, end: int) -> None:
        link, rails, failures = self._link, self._rails, 0
        # A rail is given up at its second failure. Every idle socket may have been reset.
        patience = 2 * len(rails.memories) + 2 if rails else 0
        while begin < end:
            if failures > patience + link.sockets.width + 3:
                raise Unavailable(f"peer {link.name}: its data sockets keep breaking")
            landing = partial(self._land, begin, end, failures < patience)
            reached = await self._party.attempt(self._transfer, landing)
            begin, failures = reached, failures + (reached == begin)

    async def _berth(self, transfer: Transfer, size: int, by_rdma: bool) -> Channel:
        """The one place that chooses between RDMA and TCP."""
        rails, reaches, reason = self._rails, self._reaches, self._no_rdma
        if rails:
            ends, patient = (reaches.ours, reaches.theirs), not self._tcp
            if by_rdma and (berth := await rails.take(transfer, size, ends, reaches.by, patient)):
                return berth
            self.routes.fell_to_tcp(reason := rails.why_none(reaches.ruled_out), "no_rail")
        if not self._tcp:
            raise Unavailable(f"peer {self._link.name}: {reason}, and TCP may not be used")
        return await self._link.sockets.take(transfer, size)

    async def _land(self, begin: int, end: int, by_rdma: bool, transfer: Attempt) -> int:
        """Receive as much of a window as one channel can take. Returns how far that went."""
        side = self._side
        end, owner = side.stretch(begin, end)
        pool = owner.slots(False) if owner else self._staging.receiving
        # Our owner's slot comes first, so that nothing shared is held while that owner is awaited.
        # The channel comes before a shared buffer, so a peer holds no more buffers than channels.
        with ExitStack() as held:
            slot = await _borrow(pool, transfer, end - begin, held) if owner else None
            with ExitStack() as landing:
                with transfer.holding([pool] if slot else []):
                    berth = await self._berth(transfer, end - begin, by_rdma)
                    landing.callback(berth.release)
                route, keys = await self._reaches.by(berth.domain)
                if route.staged and transfer.direct:
                    self._give_up(berth, route.reason)
                    return begin
                if (on_tcp := berth.domain is self._link.sockets) or route.staged:
                    largest = self._largest_on_tcp if on_tcp else LARGE
                    end = min(end, begin + _even(end - begin, 1, largest))
                else:
                    end = min(end, side.reach(begin, work.GRANT_PIECES))
                    self._unflushed = True
                scatter_lists = self._cuts(begin, end)
                if route.staged:
                    lent = slot or await _borrow(pool, transfer, end - begin, held)
                    if not (reached := await self._keys(berth, lent, held)):
                        return begin
                    (buffer, keys), scatter_lists = (
                        reached,
                        [ScatterList(reached[0].address, end - begin)],
                    )
                message = pb.PeerMessage(id=self._number)
                grant = message.grant
                grant.begin, grant.end, grant.berth = begin, end, berth.number
                grant.serial = next(self._link.numbers)
                pools = [berth.pool, pool] if route.staged else [berth.pool]
                with transfer.holding(pools, berth.silence):
                    if not await berth.land(transfer, message, keys, scatter_lists):
                        return begin
                self._party.answered()
            if route.staged:
                await self._staging.pack(transfer, side, begin, end, buffer, outward=False)
        self.routes.took(route)
        return end

    def _granted(self, grant: pb.Grant) -> None:
        link, largest = self._link, self._side.nbytes
        berth: Channel | None = link.sockets.outward(grant.berth)
        if berth:
            usable = self._tcp and not (self.staged and self._transfer.direct)
            largest = usable * (LARGE if self.staged else sockets.LARGEST)
        elif self._rails:
            berth = self._rails.outward(grant.berth)
        elif grant.keys:  # For RDMA, which this transfer may not use.
            largest = 0
        inside = grant.begin < grant.end <= min(self._side.nbytes, grant.begin + largest)
        if not (self.sending and inside) or len(self._pushes) > _MOST_PUSHES:
            self._transfer.stop(Unavailable(f"peer {link.name}: it granted a wrong window"))
        elif berth and not self._transfer.failure:  # Of a closed channel, the peer will hear.
            self._pushes.add(push := asyncio.create_task(self._push(berth, grant)))
            push.add_done_callback(self._pushes.discard)

    async def _push(self, berth: Channel, grant: pb.Grant) -> None:
        transfer, begin, end = self._transfer, grant.begin, grant.end
        try:
            route, keys = await self._reaches.by(berth.domain)
            if route.staged and transfer.direct:
                return self._give_up(berth, route.reason)
            self.routes.took(route)
            if not route.staged:
                self.pushed += end - begin
                await berth.push(transfer, grant, begin, keys, self._cuts(begin, end))
                return
            step = _even(end - begin, 1, LARGE)
            while begin < end:
                pushing = partial(self._push_staged, berth, grant, begin, min(end, begin + step))
                reached = await self._party.attempt(transfer, pushing)
                begin = reached or end
        except Exception as error:
            transfer.stop(as_error(error))

    async def _push_staged(
        self, berth: Channel, grant: pb.Grant, begin: int, end: int, transfer: Attempt
    ) -> int | None:
        """Push as much as one buffer takes. Returns how far that went, unless the channel broke."""
        end, owner = self._side.stretch(begin, end)
        pool, size = owner.slots(True) if owner else self._staging.sending, end - begin
        with ExitStack() as held:
            if not (
                reached := await self._keys(berth, await _borrow(pool, transfer, size, held), held)
            ):
                return None
            buffer, keys = reached
            await self._staging.pack(transfer, self._side, begin, end, buffer, outward=True)
            with transfer.holding([pool], berth.silence):
                self.pushed += size
                if not await berth.push(
                    transfer, grant, begin, keys, [ScatterList(buffer.address, size)]
                ):
                    return None
        self._party.answered()
        return end

    async def quiet(self) -> None:
        """Call at the end, whatever has happened."""
        self.sending = False
        for push in list(self._pushes):
            await push
        self._reaches.close()
