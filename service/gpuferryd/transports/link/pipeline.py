"""The windows of one transfer. Its receiver grants them and its sender pushes, put or get."""

import asyncio
from collections.abc import Iterable
from contextlib import ExitStack
from functools import reduce
from typing import Any

from gpuferry.errors import Unavailable, Unsupported
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.device import Buffer, Mapping
from gpuferryd.core.half import Half
from gpuferryd.core.job import as_error
from gpuferryd.core.layout import Cut
from gpuferryd.core.scheduling import Pool
from gpuferryd.core.transfer import Route, Transfer
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.rdma import topology, work
from gpuferryd.transports.staging import LARGE, Staging
from gpuferryd.transports.tcp import sockets
from gpuferryd.transports.windows import run_windows
from gpuferryd.transports.wire import Berth, Domain, Reach

# More than any receiver has berths, with room for windows that it has granted again.
_MOST_PUSHES = 2048
# A path that is not worth a mention beside another.
_PLAIN = "sockets", "verbs"


class _Ranges:
    def __init__(self, size: int) -> None:
        self._size = self.left = size

    def take(self, size: int, expanded: bool) -> tuple[int, int]:
        begin, self.left = self._size - self.left, max(0, self.left - size)
        return begin, self._size - self.left


def _by_tcp(reason: str, cause: str) -> Route:
    return Route("tcp", "", False, reason, frozenset({cause}))


def _even(nbytes: int, width: int, largest: int) -> int:
    """The size of as few windows as will do, shared evenly among `width` berths."""
    rounds = -(-nbytes // (width * largest)) or 1
    size = -(-nbytes // (width * rounds))
    return min(largest, size + -size % 4096)


class Pipeline:
    def __init__(
        self,
        link: Link,
        staging: Staging,
        number: int,
        transfer: Transfer,
        half: Half,
        receiving: bool,
    ) -> None:
        self._link, self._staging, self._number = link, staging, number
        self._transfer, self._half, self._receiving = transfer, half, receiving
        self._tcp = link.sockets.width > 0 and transfer.transport != "rdma"
        self._rails = link.rails if transfer.transport != "tcp" else None
        self._no_rdma = link.no_rdma if transfer.transport != "tcp" else ""
        if not (self._tcp or self._rails):
            reason = self._no_rdma or "tcp is not among both daemons' --transports"
            raise Unsupported(f"transport: {transfer.transport} cannot be used: {reason}")
        self._on_tcp = sockets.route_for(half)
        #: Whether this side is staged if it goes by TCP.
        self.staged = self._on_tcp.staged
        #: For each of our ports, how far it is from this side.
        self.distances = self._rails.distances(half) if self._rails else b""
        #: Grants are honoured only while this is set.
        self.sending = False
        #: Bytes handed to the wire.
        self.pushed = 0
        self._pushes: set[asyncio.Task[None]] = set()
        self._routes = {Route("", "none"): None}
        if self._no_rdma:  # Both ends know it, so the verdict need not repeat it.
            self._routes[_by_tcp(self._no_rdma if link.dialled else "", "no_rdma")] = None
        self._reaches: dict[Domain, Reach] = {}
        self._reaching, self._held = asyncio.Lock(), ExitStack()
        self._unflushed = False

    async def survey(self) -> None:
        """Refuse a direct transfer that would be staged, and rule out ports where it would be."""
        if not (self._transfer.direct and self._half.nbytes):
            return
        nics = self._rails.memories if self._rails else []
        routes = [(await self._reach(nic)).route for nic in nics]
        self.distances = bytes(
            topology.OUT_OF_REACH if route.staged else distance
            for route, distance in zip(routes, self.distances, strict=True)
        )
        routes += [self._on_tcp] * self._tcp
        if all(route.staged for route in routes):
            reason = reduce(Route.joined, routes, Route("", "", True, self._no_rdma)).reason
            raise Unsupported(f"direct: the bytes would bounce through host memory: {reason}")

    def route(self, verdict: pb.Verdict | None = None) -> Route:
        """How our side went, and with the owner's verdict how both did."""
        route = reduce(Route.joined, self._routes)
        if verdict:
            reasons = (verdict.staged or verdict.reason)[:2000].split("; ")
            new = (f"at the peer, {r}" for r in reasons if r and r not in route.reason)
            route = route.joined(Route("", verdict.path[:99], bool(verdict.staged), "; ".join(new)))
        paths = [path for path in route.path.split("+") if path != "none"] or ["none"]
        return route._replace(
            transport=route.transport or ("rdma" if self._rails else "tcp"),
            path="+".join([path for path in paths if path not in _PLAIN] or paths),
        )

    async def _reach(self, domain: Domain) -> Reach:
        if domain not in self._reaches:
            async with self._reaching:
                self._reaches[domain] = self._reaches.get(domain) or await domain.reach(
                    self._transfer, self._half, self._receiving, self._held
                )
        return self._reaches[domain]

    def _cuts(self, begin: int, end: int) -> Iterable[Cut]:
        return (cut for _, cut in self._half.cuts(begin, end))

    async def _borrow(
        self, pool: Pool[Buffer], berth: Berth, size: int, held: ExitStack
    ) -> tuple[Mapping, Any] | None:
        """A staging buffer and its keys. A berth that cannot even reach that is of no use."""
        held.callback(pool.give, lent := await pool.take(self._transfer, size))
        buffer = await lent.mapping()
        whole = Half.of_piece(buffer, buffer.address, buffer.size)
        route, keys = await berth.domain.reach(self._transfer, whole, self._receiving, held)
        if route.staged:
            berth.close(route.reason)
            return None
        return buffer, keys

    async def receive(self, sender_staged: bool, sender_distances: bytes) -> None:
        """Returns once every byte is visible."""
        nbytes, rails, width = self._half.nbytes, self._rails, self._link.sockets.width
        self._ends = self.distances, sender_distances
        staged = self.staged or sender_staged
        self._tcp &= not (staged and self._transfer.direct)
        self._largest_on_tcp = LARGE if staged else sockets.LARGEST
        if rails and (berths := rails.berths(*self._ends)):
            size = max(rails.window // 4, _even(nbytes, berths, rails.window))
            width = max(width, berths)
        else:
            size = max(sockets.SMALLEST, _even(nbytes, width or 1, self._largest_on_tcp))
        try:
            await run_windows(self._transfer, _Ranges(nbytes), self._receive, size, width + 1)
        finally:  # After a failure too, or a late write could surface later.
            for gpu in self._half.gpus if self._unflushed else ():
                gpu.flush_remote_writes()

    async def _receive(self, begin: int, end: int) -> None:
        link, rails, failures = self._link, self._rails, 0
        # A rail is given up at its second failure. Every idle socket may have been reset.
        patience = 2 * len(rails.memories) + 2 if rails else 0
        while begin < end:
            if failures > patience + link.sockets.width + 3:
                raise Unavailable(f"peer {link.name}: its data sockets keep breaking")
            reached = await self._land(
                await self._berth(end - begin, failures < patience), begin, end
            )
            begin, failures = reached, failures + (reached == begin)

    async def _berth(self, size: int, by_rdma: bool) -> Berth:
        """The one place that chooses between RDMA and TCP."""
        transfer, rails = self._transfer, self._rails
        if rails:
            if by_rdma and (berth := await rails.take(transfer, size, self._ends, not self._tcp)):
                return berth
            self._routes[_by_tcp(rails.why_none(), "no_rail")] = None
        if not self._tcp:
            reason = rails.why_none() if rails else self._no_rdma
            raise Unavailable(f"peer {self._link.name}: {reason}, and TCP may not be used")
        return await self._link.sockets.take(transfer, size)

    async def _land(self, berth: Berth, begin: int, end: int) -> int:
        """Receive as much of a window as this berth can take. Returns how far that went."""
        transfer, half, on_tcp = self._transfer, self._half, berth.domain is self._link.sockets
        # The berth came first, so that one stuck peer holds no more buffers than it has berths.
        with ExitStack() as held:
            try:
                route, keys = await self._reach(berth.domain)
                if on_tcp or route.staged:
                    largest = self._largest_on_tcp if on_tcp else LARGE
                    end = min(end, begin + _even(end - begin, 1, largest))
                else:
                    end = min(end, half.reach(begin, work.GRANT_PIECES))
                    self._unflushed = True
                cuts = self._cuts(begin, end)
                if route.staged:
                    lent = await self._borrow(self._staging.receiving, berth, end - begin, held)
                    if not lent:
                        return begin
                    (buffer, keys), cuts = lent, [Cut(lent[0].address, end - begin)]
                message = pb.PeerMessage(id=self._number)
                grant = message.grant
                grant.begin, grant.end, grant.berth = begin, end, berth.number
                grant.serial = next(self._link.numbers)
                if not await berth.land(transfer, message, keys, cuts):
                    return begin
            finally:
                berth.release()
            if route.staged:
                await self._staging.pack(transfer, half, begin, end, buffer, outward=False)
        self._routes[route] = None
        return end

    def granted(self, grant: pb.Grant) -> None:
        link, largest = self._link, self._half.nbytes
        berth: Berth | None = link.sockets.outward(grant.berth)
        if berth:
            largest = (LARGE if self.staged else sockets.LARGEST) if self._tcp else 0
        elif self._rails:
            berth = self._rails.outward(grant.berth)
        inside = grant.begin < grant.end <= min(self._half.nbytes, grant.begin + largest)
        if not (self.sending and inside) or len(self._pushes) > _MOST_PUSHES:
            self._transfer.stop(Unavailable(f"peer {link.name}: it granted a wrong window"))
        elif berth and not self._transfer.failure:  # Of a closed berth, the peer will hear.
            self._pushes.add(push := asyncio.create_task(self._push(berth, grant)))
            push.add_done_callback(self._pushes.discard)

    async def _push(self, berth: Berth, grant: pb.Grant) -> None:
        transfer, begin, end = self._transfer, grant.begin, grant.end
        try:
            route, keys = await self._reach(berth.domain)
            self._routes[route] = None
            if not route.staged:
                self.pushed += end - begin
                await berth.push(transfer, grant, begin, keys, self._cuts(begin, end))
                return
            if transfer.direct:
                raise Unavailable(f"peer {self._link.name}: it granted a window out of our reach")
            step = _even(end - begin, 1, LARGE)
            for at in range(begin, end, step):
                if not await self._push_staged(berth, grant, at, min(step, end - at)):
                    return
        except Exception as error:
            transfer.stop(as_error(error))

    async def _push_staged(self, berth: Berth, grant: pb.Grant, at: int, size: int) -> bool:
        with ExitStack() as held:
            if not (lent := await self._borrow(self._staging.sending, berth, size, held)):
                return False
            buffer, keys = lent
            await self._staging.pack(
                self._transfer, self._half, at, at + size, buffer, outward=True
            )
            self.pushed += size
            return await berth.push(self._transfer, grant, at, keys, [Cut(buffer.address, size)])

    async def quiet(self) -> None:
        """Call at the end, whatever has happened."""
        self.sending = False
        for push in list(self._pushes):
            await push
        self._held.close()
