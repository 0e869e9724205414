"""This node's RDMA as a whole: its NICs, and the rails that it has with each peer."""

import logging
from weakref import WeakSet

from gpuferry.errors import Unsupported
from gpuferry.v1 import peer_pb2 as pb
from gpuferry.v1.ferry_pb2 import NicStatus
from gpuferryd.config.settings import Settings
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.channel import Fabric, LinkControl
from gpuferryd.transports.rdma import topology
from gpuferryd.transports.rdma.nic import Nic, discover
from gpuferryd.transports.rdma.rails import Rails
from gpuferryd.transports.rdma.registrations import NicMemory, Registrations

log = logging.getLogger(__name__)

MOST_PORTS = 64


class RdmaFabric(Fabric):
    """Owns the NICs and their registrations, until the daemon exits."""

    name = "rdma"

    def __init__(self, settings: Settings, poller: Poller) -> None:
        self._settings, self._poller = settings, poller
        nics: list[Nic] = []
        if "rdma" not in settings.transports:
            self.absent = "rdma is not in --transports"
        elif settings.encrypt_payloads:
            self.absent = "encrypt_payloads is on"
        else:
            nics, self.absent = discover(settings)
        if nics:
            log.info("found RDMA ports %s", ", ".join(nic.name for nic in nics))
        else:
            log.info("no RDMA: %s", self.absent)
        registrations = Registrations()
        self.nics = nics[:MOST_PORTS]
        self._memories = [NicMemory(nic, registrations) for nic in self.nics]
        self._links: WeakSet[Rails] = WeakSet()
        #: Whether clients should prepare GPU memory for NICs.
        self.gpudirect = bool(nics) and (settings.gpudirect_send or settings.gpudirect_receive)

    def offer(self, ours: pb.Terms, asked: pb.Terms | None) -> None:
        ours.ports.extend(memory.nic.describe() for memory in self._memories)
        ours.no_rdma = self.absent

    def connect(self, link: LinkControl, theirs: pb.Terms) -> Rails:
        if self.absent:
            raise Unsupported(f"no RDMA: {self.absent}")
        if theirs.encrypt_payloads or not theirs.ports:  # RDMA would carry them in the clear.
            raise Unsupported(f"no RDMA at the peer: {theirs.no_rdma[:300] or 'it is too old'!r}")
        ports = [memory.nic.describe() for memory in self._memories], theirs.ports[:MOST_PORTS]
        if not topology.possible(*ports):
            raise Unsupported("no RDMA: one node has InfiniBand and the other RoCE")
        rails = Rails(
            link.name, self._memories, ports, link.dialled, self._settings, self._poller, link.send
        )
        self._links.add(rails)
        return rails

    def status(self) -> list[NicStatus]:
        rails = [rail for link in self._links if not link.closed for rail in link.rails.values()]
        for memory in self._memories:
            status, own = memory.nic.status, [rail for rail in rails if rail.memory is memory]
            status.rails_up = sum(rail.up for rail in own)
            status.rails_down = sum(bool(rail.failure) and not rail.up for rail in own)
        return [memory.nic.status for memory in self._memories]
