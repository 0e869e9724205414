"""The peer port. gRPC and the links' own sockets share it, so a firewall needs one rule."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.api.grpc.reads import GuardedReads, server_options
from gpuferryd.api.grpc.server import TCP_OPTIONS, Context, reporting
from gpuferryd.api.regions import encode_access
from gpuferryd.config.settings import MIB, split_address
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.runtime.large_messages import LargeMessages
from gpuferryd.runtime.poller import Poller
from gpuferryd.runtime.sockets import exactly
from gpuferryd.transports.link.accepter import Accepter

log = logging.getLogger(__name__)

_SERVICE = pb.DESCRIPTOR.services_by_name["PeerService"].full_name
_FIRST_BYTES, _FIRST_SECONDS = 8, 2
# How HTTP/2 and TLS begin.
_GRPC = b"PRI * HT", b"\x16\x03"


def bind(address: str) -> socket.socket:
    """Separate from the server, since tokens need the port before anything can be served."""
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise OSError(f"listen: cannot listen on {address}: {error}") from None


class PeerServer:
    """Serves other daemons' calls, and hands links their sockets, until `close`."""

    def __init__(
        self,
        listener: socket.socket,
        poller: Poller,
        large_messages: LargeMessages,
        tokens: Tokens,
        accepter: Accepter,
        credentials: grpc.ServerCredentials | None,
    ) -> None:
        self._listener, self._poller, self._accepter = listener, poller, accepter
        self._server = grpc.aio.server(
            interceptors=[GuardedReads(large_messages.settings)],
            options=[
                *TCP_OPTIONS,
                *server_options(large_messages.settings),
                ("grpc.max_receive_message_length", 2 * MIB),
            ],
        )

        def describe(request: pb.DescribeRequest) -> Message:
            access, firsts = tokens.find(request.token), dict[int, int]()
            # Tied parts are shown by the position of the first, so that no address leaves the node.
            aliases = [firsts.setdefault(part.alias, part.position) for part in access.shown.parts]
            return pb.DescribeResponse(region=encode_access(access), aliases=aliases)

        def deliver(request: pb.DeliverRequest) -> Message:
            tokens.find(request.notification.token).notify(request.notification.payload)
            return pb.DeliverResponse()

        methods: dict[str, tuple[type[Message], Callable[[Any], Message]]] = {
            "Connect": (pb.ConnectRequest, accepter.connect),
            "Describe": (pb.DescribeRequest, describe),
            "Deliver": (pb.DeliverRequest, deliver),
        }
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            name: grpc.unary_unary_rpc_method_handler(partial(_serve, large_messages, *method))
            for name, method in methods.items()
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE, handlers)]
        )
        # gRPC cannot be handed a connection, so its bytes are relayed, TLS and all.
        self._inner = f"gpuferryd-{secrets.token_hex(8)}"
        if credentials:
            self._server.add_secure_port(f"unix-abstract:{self._inner}", credentials)
        else:
            self._server.add_insecure_port(f"unix-abstract:{self._inner}")

    async def start(self) -> None:
        await self._server.start()
        self._listener.setblocking(False)
        self._accepting = self._poller.spawn(self._accept())

    async def close(self) -> None:
        self._accepting.cancel()
        await self._server.stop(grace=None)

    async def _accept(self) -> None:
        while True:
            try:
                sock, address = await self._poller.loop.sock_accept(self._listener)
            except OSError as error:
                log.warning("cannot accept a peer: %s", error)
                await asyncio.sleep(0.5)
            else:
                self._poller.spawn(self._greet(sock, address))

    async def _greet(self, sock: socket.socket, address: object) -> None:
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(_FIRST_SECONDS):
                first = await exactly(sock, _FIRST_BYTES)
            if first.startswith(_GRPC):
                await self._relay(sock, first)
            else:
                await self._accepter.adopt(sock, first)
        except OSError as error:
            log.debug("refused %s on the peer port: %r", address, error)
            sock.close()

    async def _relay(self, sock: socket.socket, first: bytes) -> None:
        loop = self._poller.loop
        with sock, socket.socket(socket.AF_UNIX) as inner:
            inner.setblocking(False)
            await loop.sock_connect(inner, f"\0{self._inner}")

            async def pump(source: socket.socket, sink: socket.socket, data: bytes = b"") -> None:
                with suppress(OSError):
                    while data := data or await loop.sock_recv(source, 1 << 16):
                        await loop.sock_sendall(sink, data)
                        data = b""
                for end in source, sink:  # This ends the other direction too.
                    with suppress(OSError):
                        end.shutdown(socket.SHUT_RDWR)

            await asyncio.gather(pump(sock, inner, first), pump(inner, sock))


async def _serve(
    large_messages: LargeMessages,
    kind: type[Message],
    method: Callable[[Any], Message],
    data: bytes,
    context: Context,
) -> bytes | None:
    with reporting(context), ExitStack() as held:
        return method(await large_messages.decode(kind, data, None, held)).SerializeToString()
    return None
