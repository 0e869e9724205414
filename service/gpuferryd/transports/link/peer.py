"""Open a link to another daemon, and make gRPC calls to it."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from gpuferry import errors
from gpuferry._shared.grpc_failures import NO_ANSWER, plain_cause
from gpuferry.errors import AccessDenied, InvalidRequest, Unavailable
from gpuferry.v1 import ferry_pb2
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import join_address, split_address
from gpuferryd.transports.channel import SETUP_SECONDS
from gpuferryd.transports.link import handshake
from gpuferryd.transports.link.handshake import Role
from gpuferryd.transports.link.link import VERSIONS, Link, LinkContext
from gpuferryd.transports.link.send_buffer import SendBuffer
from gpuferryd.transports.records import Ciphers

log = logging.getLogger(__name__)

_SERVICE = "/gpuferry.v1.PeerService/"


class NotReady(Unavailable):
    """The peer itself has answered that it cannot do this now."""


class Peer:
    """Another daemon that we dial.

    It owns a link, a gRPC channel and a send buffer, until that link ends.
    """

    def __init__(
        self,
        context: LinkContext,
        address: str,
        send_buffer: SendBuffer,
        on_gone: Callable[["Peer", bool], None],
    ) -> None:
        """`on_gone` is told, once it takes no new work, whether that is a failure."""
        self._context, self._settings, self._on_gone = context, context.settings, on_gone
        self._seconds = min(SETUP_SECONDS, self._settings.peer_timeout)
        self._channel: grpc.aio.Channel | None = None
        self._identity: object = None
        self.address, self.send_buffer = address, send_buffer
        #: Set once `opening` has succeeded.
        self.link: Link | None = None
        self.opening = context.poller.spawn(self._open())

    async def _open(self) -> Link:
        try:
            async with asyncio.timeout(self._seconds):
                self.link = await self._connect()
        except Exception as error:
            self._forget(error)
            if isinstance(error, OSError):
                cause = str(error) or f"no answer in {self._seconds:g} s"
                raise Unavailable(f"peer {self.address}: {cause}") from None
            raise
        log.info("link to %s opened", self.address)
        return self.link

    def _forget(self, _: Exception) -> None:
        self._on_gone(self, not (self.link and self.link.retired))
        self.send_buffer.close()
        if self._channel:
            self._context.poller.spawn(self._channel.close(self._seconds))

    async def _connect(self) -> Link:
        context, tls = self._context, self._context.tls
        try:
            self._name, self._port = split_address(self.address)
        except ValueError as error:
            raise InvalidRequest(f"peer: {error}") from None
        self._host = await self._resolve()
        ours = context.terms()
        answer = await self._ask("Connect", pb.ConnectRequest(versions=VERSIONS, terms=ours))
        agreed = self._agreed = pb.ConnectResponse.FromString(answer)
        terms = agreed.terms
        if agreed.version not in VERSIONS:
            raise ConnectionError("it answered with terms that we did not offer")
        terms.encrypt_payloads |= ours.encrypt_payloads
        link = Link(context, self.address, terms, dialled=True)
        link.on_lost, link.on_leaving = self._forget, partial(self._on_gone, self, False)
        try:
            if terms.eager_socket:  # First, so that the peer has it before any offer needs it.
                link.add_eager_socket(*await self._dial(Role.EAGER, 0))
            sock, _ = await self._dial(Role.MESSAGES, 0)
            ssl, name = (tls.current().client, self._name) if tls else (None, None)
            await context.poller.loop.create_connection(
                lambda: link, sock=sock, ssl=ssl, server_hostname=name
            )
        except BaseException:
            link.close("its message socket could not be opened")
            raise
        for endpoint in link.endpoints.values():
            endpoint.open(self._dial_for_payload, self._name)
        return link

    def _current_channel(self) -> Any:
        """A channel keeps the certificate that it was made with, so rotation needs a new one."""
        tls = self._context.tls
        identity = tls.current() if tls else None
        if self._channel and identity is self._identity:
            return self._channel
        if self._channel:
            self._context.poller.spawn(self._channel.close(self._seconds))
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
        """The first of the peer's addresses that `--peers` allows."""
        loop, allowed = self._context.poller.loop, self._settings.dialable
        try:
            found = await loop.getaddrinfo(self._name, self._port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise InvalidRequest("token: its address is no host name") from None
        for *_, (host, *_) in found:
            address = ipaddress.ip_address(host)
            address = getattr(address, "ipv4_mapped", None) or address
            if not address.is_unspecified and any(address in network for network in allowed):
                return str(address)
        if not allowed:
            lacks = "--peers" if self._settings.listen else "--listen, and no --peers"
            raise AccessDenied(f"this daemon has no {lacks}, so it may not dial {self.address!r}")
        raise AccessDenied(f"the daemon at {self.address!r} is outside this daemon's --peers")

    def _dial(self, role: Role, number: int) -> Awaitable[tuple[socket.socket, Ciphers]]:
        agreed = self._agreed
        return handshake.dial(self._host, self._port, agreed.link, agreed.secret, role, number)

    async def _dial_for_payload(self, inward: bool, number: int) -> tuple[socket.socket, Ciphers]:
        async with asyncio.timeout(self._seconds):
            return await self._dial(Role.TO_DIALER if inward else Role.TO_OWNER, number)

    def call(self, method: str, request: Any) -> "asyncio.Task[bytes]":
        """Begin a call, once `opening` has succeeded. A leaving peer stays until it has ended."""
        link = self.opening.result()
        link.used = link.poller.loop.time()
        link.users += 1

        async def ask() -> bytes:
            try:
                return await self._ask(method, request)
            finally:
                link.users -= 1

        return link.poller.spawn(ask())

    async def _ask(self, method: str, request: Any) -> bytes:
        channel = self._current_channel()
        try:
            call = channel.unary_unary(_SERVICE + method)
            answer: bytes = await call(request.SerializeToString(), timeout=self._seconds)
        except grpc.aio.AioRpcError as failure:
            if failure.code().name in NO_ANSWER:
                if "gpuferry-refusal" in dict(tuple(failure.trailing_metadata() or ())):
                    raise NotReady(f"peer {self.address}: {failure.details()}") from None
                message = f"peer {self.address}: {plain_cause(failure.details())}"
                raise Unavailable(message, outcome_unknown=method == "Deliver") from None
            refusal = ferry_pb2.Error(code=failure.code().value[0], message=failure.details() or "")
            raise errors.decode(refusal) from None
        except grpc.aio.UsageError:
            raise Unavailable(f"peer {self.address}: the link has just ended") from None
        return answer
