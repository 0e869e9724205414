"""TCP as a fabric: each link has a few payload sockets in each direction."""

import asyncio
import itertools
import math
import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from gpuferry.errors import Error, Unavailable, Unsupported
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import MIB, Settings
from gpuferryd.config.tls import Credentials
from gpuferryd.core.planning.plan import Piece, ScatterList, TransferSide
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.failures import drop_frames
from gpuferryd.runtime.poller import Poller
from gpuferryd.runtime.workers import Workers
from gpuferryd.transports.channel import (
    SETUP_SECONDS,
    Addressing,
    Dial,
    Endpoint,
    Fabric,
    LinkControl,
    TransferChannels,
)
from gpuferryd.transports.records import Ciphers, Forged
from gpuferryd.transports.staging.windows import BUFFER_BYTES, even_size, host_buffer_bytes
from gpuferryd.transports.tcp.sealed import SealedStream
from gpuferryd.transports.tcp.stream import Stream

# Each window costs the loop about half a millisecond, so they are large.
_SMALLEST, _LARGEST = MIB // 2, 32 * MIB
# From this size on, a piece is worth its own entry in a system call.
_LARGE_PIECE = 16 << 10
_DIRECT = Route("tcp", "sockets")
# A socket needs no keys, so they only say whether the memory is a staging buffer.
_STAGING = "staging"


class TcpFabric(Fabric):
    """It owns nothing: each link's sockets belong to that link's endpoint."""

    name = "tcp"

    def __init__(self, settings: Settings, poller: Poller, tls: Credentials | None) -> None:
        self._settings, self._poller, self._tls = settings, poller, tls
        self.absent = "" if settings.payload_sockets else "tcp is not in --transports"

    def offer(self, ours: pb.Terms, asked: pb.Terms | None) -> None:
        most = self._settings.payload_sockets
        ours.sockets = min(most, asked.sockets) if asked else most
        ours.sealed_records, ours.buffer_bytes = True, host_buffer_bytes(self._settings)

    def connect(self, link: LinkControl, theirs: pb.Terms) -> Endpoint:
        if link.dialled and theirs.sockets > self._settings.payload_sockets:
            raise ConnectionError("it answered with terms that we did not offer")
        if not (width := min(theirs.sockets, self._settings.payload_sockets)):
            raise Unsupported("tcp is not among both daemons' --transports")
        sealed = theirs.encrypt_payloads and theirs.sealed_records
        tls = self._tls if theirs.encrypt_payloads and not sealed else None
        staged = min(host_buffer_bytes(self._settings), max(BUFFER_BYTES, theirs.buffer_bytes))
        timeout = self._settings.peer_timeout
        return TcpEndpoint(link, self._poller, width, timeout, tls, sealed, staged)


class TcpEndpoint(Endpoint):
    """Owns a link's payload sockets until `close`. The dialer replaces any that break."""

    def __init__(
        self,
        link: LinkControl,
        poller: Poller,
        width: int,
        timeout: float,
        tls: Credentials | None,
        sealed: bool,
        largest_staged: int = BUFFER_BYTES,
    ) -> None:
        """`width` sockets go in each direction, and both ends' buffers hold `largest_staged`.

        Payloads are encrypted as `sealed` records, or with `tls` for a peer that lacks those.
        """
        self.link, self.poller, self.width = link, poller, width
        self.largest_staged = largest_staged
        self._timeout, self._tls, self._sealed = timeout, tls, sealed
        self.sockets: dict[int, _Socket] = {}
        #: The numbers of inward sockets that carry no window. Some may have been closed since.
        self.idle: Pool[int] = Pool(())
        self._dial: Dial | None = None
        self._numbers, self._closed = itertools.count(1), False

    def for_transfer(
        self, transfer: Transfer, side: TransferSide, receiving: bool
    ) -> TransferChannels:
        return _TcpChannels(self, transfer, side)

    def open(self, dial: Dial, host: str) -> None:
        self._dial, self._host = dial, host
        for inward in (False, True) * self.width:
            self.poller.spawn(self._open_socket(inward))

    async def _open_socket(self, inward: bool) -> None:
        attempts = 3.0
        while self._dial:
            number, tls = next(self._numbers), self._tls.current().client if self._tls else None
            try:
                await self._add(*await self._dial(inward, number), inward, number, tls, self._host)
            except OSError as error:
                # A peer that is only frozen keeps its link for all of peer_timeout, so a dial that
                # times out uses up only a fraction of an attempt.
                silent = isinstance(error, TimeoutError)
                attempts -= min(1, 3 * SETUP_SECONDS / self._timeout) if silent else 1
                if attempts <= 0:
                    self.link.close(f"a data socket could not be opened: {error!r}")
            else:
                return

    async def adopt(self, sock: socket.socket, ciphers: Ciphers, inward: bool, number: int) -> bool:
        tls = self._tls.current().server if self._tls else None
        try:
            await self._add(sock, ciphers, inward, number, tls, None)
        except OSError:
            self.link.send(pb.PeerMessage(broken=number))  # The dialer may think that it works.
        return True

    async def _add(
        self,
        sock: socket.socket,
        ciphers: Ciphers,
        inward: bool,
        number: int,
        tls: ssl.SSLContext | None,
        host: str | None,
    ) -> None:
        """Raises OSError."""
        try:
            timeout = self._timeout
            stream = SealedStream(sock, timeout, ciphers) if self._sealed else Stream(sock, timeout)
            added = _Socket(self, number, stream, inward)
        except OSError:
            sock.close()
            raise
        failure = await added.do(partial(added.stream.encrypt, tls, host)) if tls else None
        if inward and not failure:  # A grant must not name a socket that its sender lacks yet.
            failure = await added.do(added.stream.await_ready)
        if self._closed or number in self.sockets or len(self.sockets) >= 4 * self.width:
            failure = ConnectionError("the link has no use for this socket")
        if failure:
            added.end()
            try:
                raise failure
            finally:
                del failure  # Its traceback holds this frame, which must not hold it in turn.
        self.sockets[number] = added
        if inward:
            self.idle.give(number)
        elif await added.do(added.stream.say_ready):
            self.drop(number)

    def hear(self, kind: str, message: pb.PeerMessage) -> None:
        if kind == "broken":
            self.drop(message.broken)

    def drop(self, number: int) -> None:
        if dropped := self.sockets.pop(number, None):
            dropped.end()
            if not self._closed:
                self.link.send(pb.PeerMessage(broken=number))
            if self._dial:
                self.poller.spawn(self._open_socket(dropped.inward))

    def close(self) -> None:
        self._closed, self._dial = True, None
        for number in list(self.sockets):
            self.drop(number)


class _TcpChannels(TransferChannels):
    """All sockets are alike, so all that matters is whether either end must stage."""

    name = "tcp"

    def __init__(self, endpoint: TcpEndpoint, transfer: Transfer, side: TransferSide) -> None:
        self._endpoint, self._direct, self._nbytes = endpoint, transfer.direct, side.nbytes
        self._route, self.largest_staged = _route_for(side), endpoint.largest_staged
        self.retries = endpoint.width + 4  # Every idle socket may have been reset unnoticed.
        self._settle(self._route.staged)

    def _settle(self, staged: bool) -> None:
        """If either end stages, a window must fit one buffer."""
        self.usable, self._staged = not (staged and self._direct), staged
        self._largest = self.largest_staged if staged else _LARGEST

    def introduce(self, message: pb.PeerMessage) -> None:
        if self._route.staged and message.HasField("offer"):
            message.offer.staged = True
        elif self._route.staged and message.cue == pb.CUE_ACCEPT:
            message.cue = pb.CUE_ACCEPT_STAGED

    def learn(self, message: pb.PeerMessage) -> None:
        if message.offer.staged or message.cue == pb.CUE_ACCEPT_STAGED:
            self._settle(staged=True)

    async def find_routes(self) -> list[Route]:
        return [self._route]

    async def addressing(self, channel: "_Socket") -> Addressing:
        return Addressing(self._route)

    async def buffer_addressing(
        self, channel: "_Socket", buffer: Piece, held: ExitStack
    ) -> Addressing:
        return Addressing(_DIRECT, _STAGING)

    def windows(self) -> tuple[int, int]:
        width = self._endpoint.width
        largest = self._largest
        if self._staged:
            # A staged window is copied, sent and copied again, and only different windows overlap
            # in that. So they grow with the transfer, but more slowly than it does.
            largest = min(largest, math.isqrt(self._nbytes * MIB) or 1)
        return max(_SMALLEST, even_size(self._nbytes, width, largest)), width

    async def take(self, transfer: Transfer, size: int, last_resort: bool) -> "_Socket":
        endpoint = self._endpoint
        while (number := await endpoint.idle.take(transfer, size)) not in endpoint.sockets:
            pass
        return endpoint.sockets[number]

    def why_none(self) -> str:
        return "its data sockets keep breaking"

    def window_end(self, channel: "_Socket", begin: int, end: int, staged: bool) -> int:
        return min(end, begin + even_size(end - begin, 1, self._largest))

    def make_visible(self) -> None:
        """A socket writes only host memory, which needs no flush."""

    def close(self) -> None:
        """It holds nothing."""

    def owns(self, number: int) -> bool:
        return number < 1 << 32

    def largest_grant(self) -> int:
        return self._largest

    def sending_channel(self, number: int) -> "_Socket | None":
        found = self._endpoint.sockets.get(number)
        return found if found and not found.inward else None


def _route_for(side: TransferSide) -> Route:
    if device := side.unaddressable:
        return device.staged_route("tcp")
    if side.gpus:
        return Route("tcp", "staging", True, "TCP cannot reach GPU memory")
    if side.finer_than(_LARGE_PIECE):
        reason = "host memory is in pieces too small for a socket"
        return Route("tcp", "staging", True, reason, frozenset({"small_pieces"}))
    return _DIRECT


class _Socket:
    """A payload socket as a channel. It owns the socket and a thread, until `end`.

    A thread of its own stays on one core, and is quicker to wake than a pool's.
    """

    numa_node = None

    def __init__(self, endpoint: "TcpEndpoint", number: int, stream: Stream, inward: bool) -> None:
        self._endpoint, self.number, self.stream, self.inward = endpoint, number, stream, inward
        self._poller = endpoint.poller
        self._thread, self.pool = Workers("tcp", 1), endpoint.idle

    def silence(self) -> float:
        return self.stream.silence(self.inward)

    async def receive(
        self,
        transfer: Transfer,
        message: pb.PeerMessage,
        keys: str | None,
        where: Iterable[ScatterList],
    ) -> bool:
        self._endpoint.link.send(message)
        work = partial(self.stream.receive, message.grant.serial, where, keys == _STAGING)
        return await self._move(transfer, work)

    async def send(
        self,
        transfer: Transfer,
        grant: pb.Grant,
        begin: int,
        keys: str | None,
        where: Iterable[ScatterList],
    ) -> bool:
        work = partial(self.stream.send, grant.serial, where, begin == grant.begin)
        return await self._move(transfer, work)

    async def _move(self, transfer: Transfer, work: Callable[[], None]) -> bool:
        if self._endpoint.sockets.get(self.number) is not self:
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
        if isinstance(failure, Forged):
            raise Unavailable(f"peer {self._endpoint.link.name}: {failure}")
        if isinstance(failure, TimeoutError | BlockingIOError):
            raise Unavailable("a data socket has been silent for peer_timeout")
        return not failure

    def release(self) -> None:
        if self.number in self._endpoint.sockets:
            self._endpoint.idle.give(self.number)

    def close(self) -> None:
        self._endpoint.drop(self.number)

    def do(self, work: Callable[[], None]) -> "asyncio.Future[OSError | None]":
        """Queue work for the thread. The future's result is its failure, if any."""
        return self._poller.in_thread(partial(self._attempt, work), self._thread)

    def _attempt(self, work: Callable[[], None]) -> OSError | None:
        try:
            work()
        except Exception as error:
            self.stream.interrupt()  # We no longer know where its next window would begin.
            drop_frames(error)
            return error if isinstance(error, OSError) else OSError(repr(error))
        return None

    def end(self) -> None:
        """What is queued fails at once. The thread frees the descriptor, being its last user."""
        self.stream.interrupt()
        self._thread.start(self.stream.close)
        self._thread.stop()
