"""Move the windows of one transfer between nodes, over whichever fabric works.

Whether it is a put or a get, the receiver grants each window on a channel, and the sender pushes
the bytes into it. So the receiver never gets more than it has room for.
"""

import asyncio
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial, reduce

from gpuferry.errors import Unavailable, Unsupported, again
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import Buffer, Gpu, Mapping
from gpuferryd.core.planning.plan import ScatterList, TransferSide
from gpuferryd.core.transfers.pools import Attempt, Pool, StallTracker
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.transports.channel import Channel, TransferChannels
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.ranges import Ranges
from gpuferryd.transports.link.receipts import route_of
from gpuferryd.transports.link.standing_grant import StandingGrant
from gpuferryd.transports.link.window_buffers import Lent, WindowBuffers, addressing, borrow
from gpuferryd.transports.staging.windows import Staging, even_size, run_windows

# More than any receiver has channels, with room for windows that it has granted again.
_MOST_PUSHES = 2048


class Pipeline:
    """One end of one transfer. It owns the tasks that push its windows, until `quiet`."""

    def __init__(
        self,
        link: Link,
        staging: Staging,
        number: int,
        transfer: Transfer,
        side: TransferSide,
        receiving: bool,
        stalls: StallTracker,
    ) -> None:
        """`number` is the transfer's on this link. Raises if no fabric may carry it."""
        if link.lost:
            raise again(link.lost)
        self._link, self._staging, self._number, self._stalls = link, staging, number, stalls
        self._transfer, self._side, self._receiving = transfer, side, receiving
        #: The fabrics that both the link and the transfer allow, the fastest first.
        self._fabrics = [
            endpoint.for_transfer(transfer, side, receiving)
            for name, endpoint in link.endpoints.items()
            if transfer.transport in ("", name)
        ]
        if not self._fabrics:
            reason = link.unavailable.get(transfer.transport, "this daemon does not know it")
            raise Unsupported(f"transport: {transfer.transport} cannot be used: {reason}")
        if receiving:
            side.check_writable()
        #: Grants are honoured only while this is set.
        self.sending = False
        #: Bytes handed to channels.
        self.pushed = 0
        self._pushes: set[asyncio.Task[None]] = set()
        #: Each way that a window has gone.
        self.routes: dict[Route, None] = {}
        self._buffers = WindowBuffers(staging, side, outward=not receiving)
        self._skipped = {} if transfer.transport else link.skipped
        for name, reason in self._skipped.items():
            # Both ends know the reason, so the target's verdict need not repeat it.
            self._fell_back(self._fabrics[0], reason if link.dialled else "", f"no_{name}")

    async def find_routes(self) -> None:
        """Let the fabrics get ready, and refuse a direct transfer that all of them would stage."""
        direct = self._transfer.direct
        if not self._side.nbytes or (self._receiving and not direct):
            return
        routes = [route for fabric in self._fabrics for route in await fabric.find_routes()]
        if direct and all(route.staged for route in routes):
            skipped = Route("", "", True, "; ".join(self._skipped.values()))
            reason = reduce(Route.joined, routes, skipped).reason
            raise Unsupported(f"direct: the bytes would bounce through host memory: {reason}")

    def with_our_side(self, message: pb.PeerMessage) -> pb.PeerMessage:
        """An offer or its acceptance, with what a receiver must know of our side."""
        message.id, message.served = self._number, self._side.unaddressable is not None
        for fabric in self._fabrics:
            fabric.introduce(message)
        return message

    def hear(self, message: pb.PeerMessage) -> None:
        """A grant, or the news that some channels cannot reach the sender's memory."""
        if message.HasField("grant"):
            self._granted(message.grant)
        else:
            for fabric in self._fabrics:
                fabric.peer_ruled_out(message)

    async def quiet(self) -> None:
        """Call at the end, whatever has happened."""
        self.sending = False
        for push in list(self._pushes):
            await push
        for fabric in self._fabrics:
            fabric.close()

    def route(self, verdict: pb.Verdict | None = None) -> Route:
        """How our side went, and with the target's verdict how both did."""
        return route_of(tuple(self.routes), self._fabrics[0].name, verdict)

    def _fell_back(self, to: TransferChannels, reason: str, cause: str) -> None:
        self.routes[Route(to.name, "", False, reason, frozenset({cause}))] = None

    def _rule_out(self, fabric: TransferChannels, channel: Channel, reason: str) -> None:
        fabric.rule_out(channel, reason)
        if not self._receiving:  # The receiver chooses the channels, so it has to be told.
            news = pb.PeerMessage(cue=pb.CUE_OUT_OF_REACH, failure=reason)
            self._link.send(self.with_our_side(news))
            channel.close()

    def _where(self, begin: int, end: int) -> Iterable[ScatterList]:
        return (pieces for _, pieces in self._side.scatter_lists(begin, end))

    async def _buffer(
        self,
        attempt: Attempt,
        fabric: TransferChannels,
        channel: Channel,
        window: tuple[int, int],
        route: Route,
        own: tuple[Mapping, Pool[Buffer]] | None,
        held: ExitStack,
    ) -> Lent | None:
        """The device's `own`, or else a shared one. A channel that cannot reach it is useless."""
        if own:
            lent = Lent(own[0], [own[1]], await addressing(fabric, channel, own[0], held), route)
        else:
            lent = await self._buffers.shared(attempt, fabric, channel, window, route, held)
        if lent.addressing.route.staged:
            self._rule_out(fabric, channel, lent.addressing.route.reason)
            return None
        return lent

    # The receiver.

    def learn(self, introduction: pb.PeerMessage) -> None:
        for fabric in self._fabrics:
            fabric.learn(introduction)

    async def receive(
        self, introduction: pb.PeerMessage, standing: StandingGrant | None = None
    ) -> None:
        """Returns once every byte is visible. The first window may come by a `standing` grant."""
        self.learn(introduction)
        choices = [fabric.windows() for fabric in self._fabrics]
        size = next((size for size, width in choices if width), choices[-1][0])
        # One more than the channels, so that a window is being unpacked while all of them carry.
        width = max(width for _, width in choices) + 1
        edges = [edge for fabric in self._fabrics for edge in fabric.edges()]
        nbytes = self._side.nbytes
        begin = min(standing.end, nbytes) if standing else 0
        first = standing and asyncio.create_task(self._receive_first(standing, begin))
        try:
            rest = Ranges(nbytes, edges, begin)
            await run_windows(self._transfer, rest, self._receive, size, width)
        finally:
            has_first = await first if first else True
            for fabric in self._fabrics:  # After a failure too, or a late write could surface.
                fabric.make_visible()
        if not has_first:
            self._transfer.raise_if_stopped()

    async def _receive_first(self, standing: StandingGrant, end: int) -> bool:
        """False if it has failed, and the transfer has been stopped."""
        transfer = self._transfer
        try:
            if await standing.receive(transfer, self._side, end):
                self.routes[standing.route] = None
            else:
                await self._receive(0, end)
        except Exception as error:
            transfer.stop(as_error(error))
            return False
        transfer.moved += end
        return True

    async def _receive(self, begin: int, end: int) -> None:
        failures = 0
        while begin < end:
            once = partial(self._receive_once, begin, end, failures)
            arrived = await self._stalls.attempt(self._transfer, once)
            if arrived == begin:
                failures += 1
            begin = arrived

    async def _take(
        self, attempt: Attempt, begin: int, end: int, failures: int
    ) -> tuple[TransferChannels, Channel]:
        """A channel of the fastest fabric that still works for this window."""
        usable = [fabric.for_window(begin, end) for fabric in self._fabrics if fabric.usable]
        size, reason = end - begin, "; ".join(self._skipped.values())
        for position, fabric in enumerate(usable, start=1):
            last = position == len(usable)
            if failures < fabric.retries and (channel := await fabric.take(attempt, size, last)):
                return fabric, channel
            # The first `retries` failures were on this fabric, so the next has had only the rest.
            failures, reason = max(0, failures - fabric.retries), fabric.why_none()
            if not last:
                self._fell_back(usable[position], reason, fabric.fallback)
        slowest = self._link.fabric_names[-1]
        if not usable or usable[-1].name != slowest:
            reason += f", and {slowest.upper()} may not be used"
        raise Unavailable(f"peer {self._link.name}: {reason}")

    async def _receive_once(self, begin: int, end: int, failures: int, attempt: Attempt) -> int:
        """Receive as much of a window as one channel can take. Returns how far that went."""
        end, pool = self._side.next_buffer(begin, end, outward=False)
        # A device's own buffer is taken before the channel, since its wait may stall, and nothing
        # shared may be held meanwhile. A shared buffer is taken after the channel, so that one peer
        # never holds more of those than it has channels.
        with ExitStack() as held:
            own = await borrow(pool, attempt, end - begin, held) if pool else None
            buffer = None
            with ExitStack() as holding_channel:
                with attempt.holding([pool] if pool else []):
                    fabric, channel = await self._take(attempt, begin, end, failures)
                    holding_channel.callback(channel.release)
                route, keys = await fabric.addressing(channel)
                if route.staged and attempt.direct:
                    self._rule_out(fabric, channel, route.reason)
                    return begin
                end = fabric.window_end(channel, begin, end, route.staged)
                where, pools = self._where(begin, end), [channel.pool]
                if route.staged:
                    window = begin, end
                    lent = await self._buffer(attempt, fabric, channel, window, route, own, held)
                    if not lent:
                        return begin
                    buffer, keys, route = lent.buffer, lent.addressing.keys, lent.route
                    where, pools = [ScatterList(buffer.address, end - begin)], pools + lent.pools
                    if isinstance(buffer.device, Gpu):  # After a failure too, for its next user.
                        holding_channel.callback(buffer.device.flush_remote_writes)
                message = pb.PeerMessage(id=self._number)
                grant = message.grant
                grant.begin, grant.end, grant.berth = begin, end, channel.number
                grant.serial = next(self._link.numbers)
                with attempt.holding(pools, channel.silence):
                    if not await channel.receive(attempt, message, keys, where):
                        return begin
                self._stalls.answered()
            if buffer:
                await self._staging.pack(attempt, self._side, begin, end, buffer, outward=False)
        self.routes[route] = None
        return end

    # The sender.

    def _granted(self, grant: pb.Grant) -> None:
        fabric = next((it for it in self._fabrics if it.usable and it.owns(grant.berth)), None)
        largest = fabric.largest_grant() if fabric else 0
        inside = grant.begin < grant.end <= min(self._side.nbytes, grant.begin + largest)
        if not (fabric and self.sending and inside) or len(self._pushes) > _MOST_PUSHES:
            self._transfer.stop(Unavailable(f"peer {self._link.name}: it granted a wrong window"))
            return
        # If the channel has been closed, the peer is about to hear that, and will grant again.
        if (channel := fabric.sending_channel(grant.berth)) and not self._transfer.failure:
            fabric = fabric.for_window(grant.begin, grant.end)
            self._pushes.add(push := asyncio.create_task(self._push(fabric, channel, grant)))
            push.add_done_callback(self._pushes.discard)

    async def _push(self, fabric: TransferChannels, channel: Channel, grant: pb.Grant) -> None:
        transfer, begin, end = self._transfer, grant.begin, grant.end
        try:
            route, keys = await fabric.addressing(channel)
            if route.staged and transfer.direct:
                return self._rule_out(fabric, channel, route.reason)
            if not route.staged:
                self.routes[route] = None
                self.pushed += end - begin
                await channel.send(transfer, grant, begin, keys, self._where(begin, end))
                transfer.moved = self.pushed
                return
            step = even_size(end - begin, 1, fabric.largest_staged)
            while begin < end:
                stop = min(end, begin + step)
                once = partial(self._push_staged, fabric, channel, grant, route, begin, stop)
                sent = await self._stalls.attempt(transfer, once)
                begin, transfer.moved = end if sent is None else sent, self.pushed
        except Exception as error:
            transfer.stop(as_error(error))

    async def _push_staged(
        self,
        fabric: TransferChannels,
        channel: Channel,
        grant: pb.Grant,
        route: Route,
        begin: int,
        end: int,
        attempt: Attempt,
    ) -> int | None:
        """Push as much as one buffer takes. Returns how far that went, unless the channel broke."""
        end, pool = self._side.next_buffer(begin, end, outward=True)
        size = end - begin
        with ExitStack() as held:
            own = await borrow(pool, attempt, size, held) if pool else None
            lent = await self._buffer(attempt, fabric, channel, (begin, end), route, own, held)
            self.routes[lent.route if lent else route] = None
            if not lent:
                return None
            buffer, keys = lent.buffer, lent.addressing.keys
            await self._staging.pack(attempt, self._side, begin, end, buffer, outward=True)
            with attempt.holding(lent.pools, channel.silence):
                self.pushed += size
                where = [ScatterList(buffer.address, size)]
                if not await channel.send(attempt, grant, begin, keys, where):
                    return None
        self._stalls.answered()
        return end
