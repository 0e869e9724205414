"""Links that other daemons open to this one."""

import asyncio
import re
import secrets
import socket
from collections.abc import Awaitable, Callable

from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unavailable, Unsupported
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.transports.channel import SETUP_SECONDS
from gpuferryd.transports.link import handshake
from gpuferryd.transports.link.handshake import Role
from gpuferryd.transports.link.link import VERSIONS, Link, LinkContext, OfferHandler


class Accepter:
    """Owns the links that other daemons have opened. Each lasts until it fails or is closed."""

    def __init__(self, context: LinkContext, serve: Callable[[Link], OfferHandler]) -> None:
        """`serve` makes what takes a new link's offers."""
        self._context, self._serve, self._tls = context, serve, context.tls
        self.links: dict[bytes, Link] = {}
        self.failures = 0
        self._secrets: dict[bytes, bytes] = {}
        self._leaving, self._link_ended = False, asyncio.Event()

    def leave(self) -> Awaitable[None]:
        """Take no more links, and ask the peers to close theirs. The result ends when they have."""
        self._leaving = True
        for link in self.links.values():
            if link.hears_leaving:
                link.announce_leaving()
        return self._closed_by_peers()

    async def _closed_by_peers(self) -> None:
        while any(link.hears_leaving for link in self.links.values()):
            self._link_ended.clear()
            await self._link_ended.wait()

    def connect(self, request: pb.ConnectRequest) -> pb.ConnectResponse:
        """Agree on terms. The dialer then opens sockets, which prove that they know the secret."""
        settings, asked = self._context.settings, request.terms
        if self._leaving:
            raise Unavailable("the daemon is shutting down")
        if not (versions := set(request.versions) & set(VERSIONS)):
            raise Unsupported(
                f"the peer speaks versions {list(VERSIONS)} of the daemons' protocol, "
                f"and this daemon {request.versions[:10]}"
            )
        if not asked.timeout > 0 or (asked.encrypt_payloads and not self._tls):
            raise InvalidRequest("terms: need a timeout, and TLS for encryption")
        if len(self.links) >= settings.max_links:
            raise LimitExceeded(f"the peer has accepted max_links ({settings.max_links}) links")
        ours = self._context.terms(asked)
        asked.encrypt_payloads = ours.encrypt_payloads
        name, secret = secrets.token_bytes(16), secrets.token_bytes(32)
        link = Link(self._context, _name_in(asked), asked, dialled=False)

        def on_lost(_: Error) -> None:
            del self.links[name], self._secrets[name]
            self.failures += not link.retired
            self._link_ended.set()

        link.offers, link.on_lost = self._serve(link), on_lost
        self.links[name], self._secrets[name] = link, secret
        return pb.ConnectResponse(version=max(versions), terms=ours, link=name, secret=secret)

    async def adopt(self, sock: socket.socket, first: bytes) -> None:
        """Take over a socket whose `first` bytes were read. Raises OSError if it has no link."""
        async with asyncio.timeout(SETUP_SECONDS):
            name, role, number, ciphers = await handshake.answer(sock, first, self._secrets.get)
        if name not in self.links:
            raise ConnectionError("its link has ended")
        link, tls = self.links[name], self._tls.current().server if self._tls else None
        if role == Role.MESSAGES:
            await link.poller.loop.connect_accepted_socket(
                lambda: link, sock, ssl=tls, ssl_handshake_timeout=SETUP_SECONDS if tls else None
            )
            return
        if role == Role.EAGER:
            link.add_eager_socket(sock, ciphers)
            return
        for endpoint in link.endpoints.values():
            if await endpoint.adopt(sock, ciphers, role == Role.TO_OWNER, number):
                return
        raise ConnectionError("its link has no use for it")


def _name_in(terms: pb.Terms) -> str:
    """The peer's own word goes into logs and metrics, so it must look like an address."""
    return terms.address if re.fullmatch(r"[\w.:%\[\]-]{1,260}", terms.address, re.ASCII) else ""
