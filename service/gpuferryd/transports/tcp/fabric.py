"""A link's payload sockets, as channels."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from gpuferry.errors import Error, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import MIB
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.planning.layout import ScatterList
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.devices.owner import served_route
from gpuferryd.runtime.failures import drop_frames
from gpuferryd.runtime.poller import Poller
from gpuferryd.runtime.workers import Workers
from gpuferryd.transports.channel import Reach
from gpuferryd.transports.tcp.stream import Stream

#: Each window costs the loop about side a millisecond, so they are large.
SMALLEST, LARGEST = MIB // 2, 32 * MIB
# From this size on, a piece is worth its own entry in a system call.
_LARGE_PIECE = 16 << 10


def route_for(side: TransferSide) -> Route:
    if side.served:
        return served_route("tcp")
    if side.gpus:
        return Route("tcp", "staging", True, "TCP cannot reach GPU memory")
    if side.finer_than(_LARGE_PIECE):
        reason = "host memory is in pieces too small for a socket"
        return Route("tcp", "staging", True, reason, frozenset({"small_pieces"}))
    return Route("tcp", "sockets")


class _Socket:
    """With a thread of its own, which stays on its core and is quicker to wake than a pool's."""

    def __init__(self, sockets: "Sockets", number: int, stream: Stream, inward: bool) -> None:
        self.domain, self.number, self.stream, self.inward = sockets, number, stream, inward
        self._poller = sockets.poller
        self._thread, self.pool = Workers("tcp", 1), sockets.idle

    def silence(self) -> float:
        return self.stream.silence(self.inward)

    async def land(
        self,
        transfer: Transfer,
        message: pb.PeerMessage,
        keys: None,
        scatter_lists: Iterable[ScatterList],
    ) -> bool:
        self.domain.send(message)
        return await self._move(
            transfer, partial(self.stream.receive, message.grant.serial, scatter_lists)
        )

    async def push(
        self,
        transfer: Transfer,
        grant: pb.Grant,
        begin: int,
        keys: None,
        scatter_lists: Iterable[ScatterList],
    ) -> bool:
        serial = grant.serial if begin == grant.begin else None
        return await self._move(transfer, partial(self.stream.send, serial, scatter_lists))

    async def _move(self, transfer: Transfer, work: Callable[[], None]) -> bool:
        if self.domain.open.get(self.number) is not self:
            return False
        moving = self.do(work)
        try:
            failure = await transfer.follow(moving)
        except Error:
            self.close()
            await moving
            raise
        if failure:
            self.close()
        if isinstance(failure, TimeoutError | BlockingIOError):
            raise Unavailable("a data socket has been silent for peer_timeout")
        return not failure

    def release(self) -> None:
        if self.number in self.domain.open:
            self.domain.idle.give(self.number)

    def close(self) -> None:
        self.domain.drop(self.number)

    def do(self, work: Callable[[], None]) -> "asyncio.Future[OSError | None]":
        """Work is done in order, and gives its failure as a result."""
        return self._poller.in_thread(partial(self._attempt, work), self._thread)

    def _attempt(self, work: Callable[[], None]) -> OSError | None:
        try:
            work()
        except Exception as error:
            self.stream.interrupt()  # Its place in the stream of windows is lost.
            drop_frames(error)
            return error if isinstance(error, OSError) else OSError(repr(error))
        return None

    def end(self) -> None:
        """What is queued fails at once. The thread frees the descriptor, being its last user."""
        self.stream.interrupt()
        self._thread.start(self.stream.close)
        self._thread.stop()


class Sockets:
    def __init__(
        self, poller: Poller, width: int, timeout: float, send: Callable[[pb.PeerMessage], None]
    ) -> None:
        self.poller, self.width, self._timeout, self.send = poller, width, timeout, send
        #: Learns the direction of each socket that is lost.
        self.on_broken: Callable[[bool], None] = lambda inward: None
        self.open: dict[int, _Socket] = {}
        self.idle: Pool[int] = Pool(())
        self._closed = False

    async def adopt(
        self,
        sock: socket.socket,
        number: int,
        inward: bool,
        tls: ssl.SSLContext | None,
        hostname: str | None,
    ) -> None:
        """Raises OSError."""
        try:
            held = _Socket(self, number, Stream(sock, self._timeout), inward)
        except OSError:
            sock.close()
            raise
        failure = await held.do(partial(held.stream.encrypt, tls, hostname)) if tls else None
        if inward and not failure:  # It is not granted before its sender knows it.
            failure = await held.do(held.stream.await_ready)
        if self._closed or number in self.open or len(self.open) >= 4 * self.width:
            failure = ConnectionError("the link has no use for this socket")
        if failure:
            held.end()
            raise failure
        self.open[number] = held
        if inward:
            self.idle.give(number)
        elif await held.do(held.stream.say_ready):
            self.drop(number)

    async def reach(
        self, transfer: Transfer, side: TransferSide, receiving: bool, held: ExitStack
    ) -> Reach:
        return Reach(route_for(side))

    async def take(self, transfer: Transfer, size: int) -> _Socket:
        while (number := await self.idle.take(transfer, size)) not in self.open:
            pass
        return self.open[number]

    def outward(self, number: int) -> _Socket | None:
        held = self.open.get(number)
        return held if held and not held.inward else None

    def drop(self, number: int) -> None:
        if held := self.open.pop(number, None):
            held.end()
            if not self._closed:
                self.send(pb.PeerMessage(broken=number))
                self.on_broken(held.inward)

    def close(self) -> None:
        self._closed = True
        for number in list(self.open):
            self.drop(number)
        # They refer to the link.
        self.send, self.on_broken = lambda _: None, lambda _: None
