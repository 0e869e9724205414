"""Links that this daemon opens, on demand, to the owners of its clients' tokens."""

import asyncio
import ipaddress
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any

import grpc

from gpuferry import errors
from gpuferry.errors import (
    AccessDenied,
    Error,
    InvalidRequest,
    LimitExceeded,
    Unavailable,
    Unsupported,
)
from gpuferry.v1 import ferry_pb2
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import Settings, join_address, split_address
from gpuferryd.config.tls import Credentials
from gpuferryd.core.memory.device import Done
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.large_messages import LargeMessages
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.link import handshake
from gpuferryd.transports.link.eager import Eager
from gpuferryd.transports.link.handshake import Role
from gpuferryd.transports.link.initiator import Offering
from gpuferryd.transports.link.link import SETUP_SECONDS, VERSIONS, Link
from gpuferryd.transports.rdma.fabric import Fabric
from gpuferryd.transports.staging.buffers import Staging
from gpuferryd.transports.staging.small import SMALL

log = logging.getLogger(__name__)

_SERVICE = "/gpuferry.v1.PeerService/"
# What gRPC itself reports, as opposed to the peer's own refusals.
_NO_ANSWER = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "UNKNOWN", "INTERNAL"}


class Dialer:
    def __init__(
        self,
        settings: Settings,
        poller: Poller,
        staging: Staging,
        fabric: Fabric,
        large_messages: LargeMessages,
        tls: Credentials | None,
        boot: str,
    ) -> None:
        self.settings, self.poller, self.tls, self.boot = settings, poller, tls, boot
        self._staging, self.fabric, self.large_messages = staging, fabric, large_messages
        #: Those that are open, and those being opened.
        self.peers: dict[str, _Peer] = {}
        self.failures = 0

    def _peer(self, address: str) -> "_Peer":
        if address not in self.peers:
            if self.fabric.absent and not self.settings.payload_sockets:
                raise Unsupported(
                    "the token is from another node, but tcp is not in --transports, "
                    f"and {self.fabric.absent}"
                )
            if len(self.peers) >= self.settings.max_links:
                links = (peer.link for peer in self.peers.values() if peer.link)
                idle = [link for link in links if not link.exchanges]
                if not idle:
                    raise LimitExceeded(
                        f"this daemon is busy with max_links ({len(self.peers)}) peers"
                    )
                min(idle, key=lambda link: link.used).retire("it made room for another")
            self.peers[address] = _Peer(self, address)
        return self.peers[address]

    async def describe(self, address: str, token: str) -> pb.DescribeResponse:
        answer = await self._peer(address).call("Describe", pb.DescribeRequest(token=token))
        with ExitStack() as held:
            return await self.large_messages.decode(pb.DescribeResponse, answer, None, held)

    async def probe(self, address: str) -> tuple[Link, float]:
        """A link, and the seconds that a call to its peer takes."""
        link, began = await asyncio.shield(self._peer(address).opening), perf_counter()
        with suppress(InvalidRequest):  # Its refusal is an answer too.
            await self.describe(address, "")
        return link, perf_counter() - began

    async def notify(self, address: str, notification: ferry_pb2.NotifyRequest) -> None:
        await self._peer(address).call("Deliver", pb.DeliverRequest(notification=notification))

    def start(
        self,
        transfer: Transfer,
        address: str,
        offer: pb.PeerMessage,
        side: TransferSide,
        done: Done,
    ) -> bool:
        peer = self.peers.get(address)
        if peer is None or peer.link is None or not Eager.fits(peer.link, offer.offer, transfer):
            return False
        Eager(peer.link, self._staging, transfer, offer, side, done)
        return True

    async def run(
        self,
        transfer: Transfer,
        address: str,
        offer: pb.PeerMessage,
        side: TransferSide,
        gate: Callable[[], Awaitable[None]] | None,
    ) -> None:
        if gate and 0 < side.nbytes <= SMALL:
            await gate()  # Offered ahead of its bytes, it could not go eagerly.
            gate = None
        link = await transfer.follow(self._peer(address).opening)
        transfer.check()
        if (size := offer.ByteSize()) > link.terms.max_message_bytes:
            raise LimitExceeded(f"a request of {size} bytes exceeds the peer's max_message_bytes")
        ended: asyncio.Future[Error | None] = self.poller.loop.create_future()
        if gate or not self.start(transfer, address, offer, side, ended.set_result):
            await Offering(link, self._staging, transfer, side, offer.offer).run(offer, gate)
        elif error := await ended:
            raise error


class _Peer:
    """A link with its gRPC channel. It is forgotten when the link ends, so new work dials anew."""

    def __init__(self, dialer: Dialer, address: str) -> None:
        self._dialer, self._address, self._settings = dialer, address, dialer.settings
        self._seconds = min(SETUP_SECONDS, self._settings.peer_timeout)
        self._numbers = itertools.count(1)
        self._channel: grpc.aio.Channel | None = None
        self._identity: object = None
        self.link: Link | None = None
        self.opening = dialer.poller.spawn(self._open())

    async def _open(self) -> Link:
        try:
            async with asyncio.timeout(self._seconds):
                self.link = await self._connect()
        except Exception as error:
            self._forget(error)
            if isinstance(error, OSError):
                cause = str(error) or f"no answer in {self._seconds:g} s"
                raise Unavailable(f"peer {self._address}: {cause}") from None
            raise
        log.info("link to %s opened", self._address)
        return self.link

    def _forget(self, _: Exception) -> None:
        if self._dialer.peers.get(self._address) is self:
            del self._dialer.peers[self._address]
            self._dialer.failures += not (self.link and self.link.retired)
            if self._channel:
                self._dialer.poller.spawn(self._channel.close(self._seconds))

    async def _connect(self) -> Link:
        dialer, settings, tls = self._dialer, self._settings, self._dialer.tls
        try:
            self._name, self._port = split_address(self._address)
        except ValueError as error:
            raise InvalidRequest(f"peer: {error}") from None
        self._host = await self._resolve()
        ours = pb.Terms(
            boot=dialer.boot,
            sockets=settings.payload_sockets,
            encrypt_payloads=settings.encrypt_payloads,
            timeout=settings.peer_timeout,
            max_message_bytes=settings.max_message_bytes,
        )
        dialer.fabric.offer(ours)
        answer = await self._ask("Connect", pb.ConnectRequest(versions=VERSIONS, terms=ours))
        agreed = self._agreed = pb.ConnectResponse.FromString(answer)
        terms = agreed.terms
        if agreed.version not in VERSIONS or terms.sockets > ours.sockets:
            raise ConnectionError("it answered with terms that we did not offer")
        terms.encrypt_payloads |= ours.encrypt_payloads
        link = Link(self._address, terms, True, dialer.large_messages, dialer.poller, dialer.fabric)
        link.on_lost = self._forget
        link.sockets.on_broken = lambda inward: self._add_socket(link, inward)
        try:
            sock = await self._dial(Role.MESSAGES, 0)
            context, name = (tls.current().client, self._name) if tls else (None, None)
            await dialer.poller.loop.create_connection(
                lambda: link, sock=sock, ssl=context, server_hostname=name
            )
        except BaseException:
            link.close("its message socket could not be opened")
            raise
        for inward in (False, True) * terms.sockets:
            self._add_socket(link, inward)
        return link

    def _current_channel(self) -> Any:
        """A channel keeps the certificate that it was made with, so rotation needs a new one."""
        tls = self._dialer.tls
        identity = tls.current() if tls else None
        if self._channel and identity is self._identity:
            return self._channel
        if self._channel:
            self._dialer.poller.spawn(self._channel.close(self._seconds))
        self._identity = identity
        # By number from here on, so that a second look-up cannot give another answer.
        target = f"ipv{6 if ':' in self._host else 4}:{join_address(self._host, self._port)}"
        options: list[tuple[str, Any]] = [
            ("grpc.ssl_target_name_override", self._name),
            ("grpc.max_receive_message_length", self._settings.max_message_bytes),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
        ]
        self._channel = (
            grpc.aio.secure_channel(target, tls.for_grpc_client(), options)
            if tls
            else grpc.aio.insecure_channel(target, options)
        )
        return self._channel

    async def _resolve(self) -> str:
        loop, allowed = self._dialer.poller.loop, self._settings.dialable
        try:
            found = await loop.getaddrinfo(self._name, self._port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise InvalidRequest("token: its address is no host name") from None
        for *_, (host, *_) in found:
            address = ipaddress.ip_address(host)
            address = getattr(address, "ipv4_mapped", None) or address
            if not address.is_unspecified and any(address in network for network in allowed):
                return str(address)
        raise AccessDenied(f"the daemon at {self._address!r} is outside this daemon's --peers")

    def _dial(self, role: Role, number: int) -> Awaitable[socket.socket]:
        agreed = self._agreed
        return handshake.dial(self._host, self._port, agreed.link, agreed.secret, role, number)

    def _add_socket(self, link: Link, inward: bool, attempts: float = 3) -> None:
        async def add() -> None:
            number, tls = next(self._numbers), self._dialer.tls
            context = tls.current().client if tls and link.terms.encrypt_payloads else None
            try:
                async with asyncio.timeout(self._seconds):
                    sock = await self._dial(Role.TO_DIALER if inward else Role.TO_OWNER, number)
                await link.sockets.adopt(sock, number, inward, context, self._name)
            except OSError as error:
                # A peer that is only frozen keeps its link for all of peer_timeout.
                silent = isinstance(error, TimeoutError)
                spent = min(1, 3 * self._seconds / self._settings.peer_timeout) if silent else 1
                if attempts > spent and not link.lost:
                    self._add_socket(link, inward, attempts - spent)
                else:
                    link.close(f"a data socket could not be opened: {error!r}")

        self._dialer.poller.spawn(add())

    async def call(self, method: str, request: Any) -> bytes:
        link = await asyncio.shield(self.opening)
        link.used = link.poller.loop.time()
        return await self._ask(method, request)

    async def _ask(self, method: str, request: Any) -> bytes:
        channel = self._current_channel()
        try:
            call = channel.unary_unary(_SERVICE + method)
            answer: bytes = await call(request.SerializeToString(), timeout=self._seconds)
        except grpc.aio.AioRpcError as failure:
            if failure.code().name in _NO_ANSWER:
                details = (failure.details() or "").partition("\0")[0].strip()
                message = f"peer {self._address}: {details}"
                raise Unavailable(message, outcome_unknown=method == "Deliver") from None
            refusal = ferry_pb2.Error(code=failure.code().value[0], message=failure.details() or "")
            raise errors.decode(refusal) from None
        except grpc.aio.UsageError:
            raise Unavailable(f"peer {self._address}: the link has just ended") from None
        return answer
