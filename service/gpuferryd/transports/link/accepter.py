"""Links that other daemons open to this one."""

import asyncio
import secrets
import socket

from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unsupported
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import Settings
from gpuferryd.config.tls import Credentials
from gpuferryd.core.transfers.peer_submission import Guests, Inbound
from gpuferryd.runtime.large_messages import LargeMessages
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.link import handshake
from gpuferryd.transports.link.handshake import Role
from gpuferryd.transports.link.link import SETUP_SECONDS, VERSIONS, Link
from gpuferryd.transports.link.target import Answering
from gpuferryd.transports.rdma.fabric import MOST_PORTS, Fabric
from gpuferryd.transports.staging.buffers import Staging


class Accepter:
    def __init__(
        self,
        settings: Settings,
        poller: Poller,
        staging: Staging,
        fabric: Fabric,
        large_messages: LargeMessages,
        tls: Credentials | None,
        inbound: Inbound,
        boot: str,
    ) -> None:
        self._settings, self._poller, self._staging = settings, poller, staging
        self._fabric, self._tls, self._inbound, self._boot = fabric, tls, inbound, boot
        self._large_messages = large_messages
        self.links: dict[bytes, Link] = {}
        self.failures = 0
        self._secrets: dict[bytes, bytes] = {}

    def connect(self, request: pb.ConnectRequest) -> pb.ConnectResponse:
        settings, asked = self._settings, request.terms
        if not (versions := set(request.versions) & set(VERSIONS)):
            raise Unsupported(
                f"the peer speaks versions {list(VERSIONS)} of the daemons' protocol, "
                f"and this daemon {request.versions[:10]}"
            )
        if not asked.timeout > 0 or (asked.encrypt_payloads and not self._tls):
            raise InvalidRequest("terms: need a timeout, and TLS for encryption")
        if len(self.links) >= settings.max_links:
            raise LimitExceeded(f"the peer has accepted max_links ({settings.max_links}) links")
        terms = pb.Terms(
            boot=asked.boot[:32],
            sockets=min(asked.sockets, settings.payload_sockets),
            encrypt_payloads=asked.encrypt_payloads or settings.encrypt_payloads,
            timeout=asked.timeout,
            max_message_bytes=settings.max_message_bytes,
            ports=() if asked.encrypt_payloads else asked.ports[:MOST_PORTS],
            no_rdma=asked.no_rdma[:300],
        )
        name, secret = secrets.token_bytes(16), secrets.token_bytes(32)
        self.links[name] = self._link(name, terms)
        self._secrets[name] = secret
        answer = pb.ConnectResponse(version=max(versions), terms=terms, link=name, secret=secret)
        answer.terms.boot, answer.terms.timeout = self._boot, settings.peer_timeout
        self._fabric.offer(answer.terms)
        return answer

    def _link(self, name: bytes, terms: pb.Terms) -> Link:
        label = f"with boot id {terms.boot[:32]!r}"
        link = Link(label, terms, False, self._large_messages, self._poller, self._fabric)
        guests = Guests(self._settings)

        def on_offer(message: pb.PeerMessage, payload: bytes) -> None:
            answering = Answering(link, self._staging, message, payload)
            self._inbound.admit(guests, answering.number, answering.offer, answering)

        def on_lost(_: Error) -> None:
            del self.links[name], self._secrets[name]
            self.failures += not link.retired
            self._inbound.dismiss(guests.clients.values())

        link.on_offer, link.on_lost = on_offer, on_lost
        return link

    async def adopt(self, sock: socket.socket, first: bytes) -> None:
        async with asyncio.timeout(SETUP_SECONDS):
            name, role, number = await handshake.answer(sock, first, self._secrets.get)
        if name not in self.links:
            raise ConnectionError("its link has ended")
        link, tls = self.links[name], self._tls.current().server if self._tls else None
        if role == Role.MESSAGES:
            await self._poller.loop.connect_accepted_socket(
                lambda: link, sock, ssl=tls, ssl_handshake_timeout=SETUP_SECONDS if tls else None
            )
        else:
            tls = tls if link.terms.encrypt_payloads else None
            try:
                await link.sockets.adopt(sock, number, role == Role.TO_OWNER, tls, None)
            except OSError:
                link.send(pb.PeerMessage(broken=number))  # The dialer may think it good.
