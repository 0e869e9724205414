"""This node's RDMA as a whole: its NICs, and the rails that it has with each peer."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from weakref import WeakSet

from gpuferry.errors import Unsupported
from gpuferry.v1 import peer_pb2 as pb
from gpuferry.v1.ferry_pb2 import NicStatus
from gpuferryd.config.settings import Settings
from gpuferryd.runtime.budgets import Budget
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.channel import SETUP_SECONDS, Fabric, LinkControl
from gpuferryd.transports.rdma.affinity import Affinity
from gpuferryd.transports.rdma.events import Events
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
        #: One that has been reset stays here, lost, until it has been opened again.
        self.nics = nics[:MOST_PORTS]
        self._registrations, self._affinity = Registrations(), Affinity(settings, self.nics)
        self._memories = [self._watched(*numbered) for numbered in enumerate(self.nics)]
        self._links: WeakSet[Rails] = WeakSet()
        self._standing_bytes = Budget("rdma_standing_bytes", settings.rdma_standing_bytes)
        for nic in self.nics:
            try:
                nic.address()
            except OSError as error:
                log.info("%s, so it is no rail for now", error.strerror)
        #: Whether clients should prepare GPU memory for NICs.
        self.gpudirect = bool(nics) and (settings.gpudirect_send or settings.gpudirect_receive)

    def _watched(self, position: int, nic: Nic) -> NicMemory:
        memory = NicMemory(nic, self._registrations, self._affinity)
        changed, reset = partial(self._changed, position), partial(self._reset, position)
        Events(nic, changed, partial(self._fail_all_of, memory), reset)
        return memory

    def _open_links(self) -> list[Rails]:
        return [link for link in self._links if not link.closed]

    def _changed(self, position: int) -> None:
        self._announce(position)
        # Again for the links that were being opened, and since a GID may come after the event.
        self._poller.loop.call_later(SETUP_SECONDS, self._announce, position)

    def _announce(self, position: int) -> None:
        with suppress(OSError):
            gid = self.nics[position].address().gid
            for link in self._open_links():
                link.port_is_up(position, gid)

    def _fail_all_of(self, memory: NicMemory, failure: str) -> None:
        for link in self._open_links():
            link.fail_all_of(memory, failure)

    def _reset(self, position: int) -> None:
        nic = self.nics[position]
        nic.lost = f"{nic.name} has been reset or removed"
        log.warning("%s", nic.lost)
        self._fail_all_of(self._memories[position], nic.lost)
        for link in self._open_links():
            link.follow_memories()
        self._poller.spawn(self._reopen(position, nic))

    async def _reopen(self, position: int, old: Nic) -> None:
        await self._registrations.drop_all_of(old)
        await old.close()
        nic = None
        while nic is None:
            await asyncio.sleep(self._settings.rdma_retry_seconds)
            with suppress(OSError):
                nic = Nic(old.device, old.port, self._settings)
        nic.status, nic.last_address = old.status, old.last_address
        self.nics[position], self._memories[position] = nic, self._watched(position, nic)
        for link in self._open_links():
            link.follow_memories()
        log.info("%s is open again", nic.name)
        self._changed(position)

    def _ports(self) -> list[pb.Port]:
        """One that is down keeps its last address, and so its rails, which will be tested."""
        ports = [pb.Port(name=nic.name, ethernet=nic.ethernet) for nic in self.nics]
        for nic, port in zip(self.nics, ports, strict=True):
            with suppress(OSError):
                nic.address()
            port.gid = nic.last_address.gid if nic.last_address else b""
        return ports

    def offer(self, ours: pb.Terms, asked: pb.Terms | None) -> None:
        ours.ports.extend(self._ports())
        ours.no_rdma = self.absent

    def connect(self, link: LinkControl, theirs: pb.Terms) -> Rails:
        if self.absent:
            raise Unsupported(f"no RDMA: {self.absent}")
        if theirs.encrypt_payloads or not theirs.ports:  # RDMA would carry them in the clear.
            raise Unsupported(f"no RDMA at the peer: {theirs.no_rdma[:300] or 'it is too old'!r}")
        ports = self._ports(), theirs.ports[:MOST_PORTS]
        if not {port.ethernet for port in ports[0]} & {port.ethernet for port in ports[1]}:
            raise Unsupported("no RDMA: one node has InfiniBand and the other RoCE")
        rails = Rails(
            link.name, self._memories, ports, link.dialled, self._settings, self._poller, link.send
        )
        rails.one_window.standing_bytes = self._standing_bytes
        self._links.add(rails)
        return rails

    def status(self) -> list[NicStatus]:
        rails = [rail for link in self._open_links() for rail in link.rails.values()]
        for memory in self._memories:
            status, own = memory.nic.status, [rail for rail in rails if rail.memory is memory]
            status.rails_up = sum(rail.up for rail in own)
            status.rails_down = sum(bool(rail.failure) and not rail.up for rail in own)
            if address := memory.nic.last_address:
                status.gid_index, status.pkey_index = address.gid_index, address.pkey_index
                status.traffic_class = address.traffic_class
                status.service_level = self._settings.rdma_service_level
        return [memory.nic.status for memory in self._memories]
