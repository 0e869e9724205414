"""The ports of this machine's RDMA devices, and their addresses."""

import ipaddress
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpuferry.v1 import peer_pb2 as pb
from gpuferry.v1.ferry_pb2 import NicStatus
from gpuferryd.config.settings import Settings
from gpuferryd.transports.rdma import verbs
from gpuferryd.transports.rdma.chain import Chain
from gpuferryd.transports.rdma.topology import Place

log = logging.getLogger(__name__)


class Address(NamedTuple):
    """Where a port is on its network."""

    gid_index: int
    gid: bytes
    lid: int
    mtu: int
    #: Every packet needs a global header.
    routed: bool

    def __str__(self) -> str:
        gid = ipaddress.IPv6Address(self.gid)
        return f"index {self.gid_index}, {gid.ipv4_mapped or gid}, MTU {128 << self.mtu}"


class Nic:
    """One port. It owns a verbs context and a protection domain, until the daemon exits.

    All calls raise OSError.
    """

    def __init__(self, device: str, port: int, settings: Settings) -> None:
        self.device, self.port, self.settings = device, port, settings
        self.name = f"{device}:{port}"
        self.place = Place.of(Path("/sys/class/infiniband", device, "device"))
        self.chain = Chain()
        self.status = NicStatus(name=self.name)
        with verbs.doing(f"open {self.name}"):
            self.context = verbs.load().device.Context(name=device)
            self.domain = verbs.load().pd.PD(self.context)
            limits, state = self.context.query_device(), self.context.query_port(port)
        self.ethernet = state.link_layer == verbs.LINK_LAYER_ETHERNET
        self.depth: int = min(settings.rdma_queue_depth, limits.max_qp_wr, limits.max_cqe - 2)
        # No work request crosses registrations, so this also bounds a message.
        chunk = min(settings.rdma_chunk_bytes, limits.max_mr_size, state.max_msg_sz)
        self.chunk: int = chunk - chunk % 4096 or chunk
        self._gids, self._vectors = state.gid_tbl_len * limits.phys_port_cnt, 0

    def address(self) -> Address:
        """Asked each time, since a GID's index changes when its interface comes back."""
        with verbs.doing(f"query {self.name}"):
            state = self.context.query_port(self.port)
            if state.state != verbs.PORT_ACTIVE:
                raise OSError(0, f"{self.name} is down")
            table = self.context.query_gid_table(self._gids)
        wanted = self.settings.rdma_gid_index
        entries = [
            (entry.gid_index, ipaddress.IPv6Address(entry.gid_str()), entry.gid_type)
            for entry in table
            if entry.port_num == self.port and wanted in (None, entry.gid_index)
        ]
        if self.ethernet and wanted is None:
            entries = [entry for entry in entries if entry[2] == verbs.GID_ROCE_V2]
            entries.sort(key=lambda entry: (not entry[1].ipv4_mapped, entry[1].is_link_local))
        if not entries:
            lacking = "RoCE v2 GID" if wanted is None else f"GID at rdma_gid_index {wanted}"
            raise OSError(0, f"{self.name} has no {lacking}")
        routed = self.ethernet or bool(state.flags & verbs.GRH_REQUIRED)
        return Address(entries[0][0], entries[0][1].packed, state.lid, state.active_mtu, routed)

    def describe(self) -> pb.Port:
        port = pb.Port(name=self.name, ethernet=self.ethernet)
        with suppress(OSError):  # It may come up while the link lives.
            port.gid = self.address().gid
        return port

    def new_channel(self) -> tuple[Any, int, int]:
        """A completion channel, its descriptor, and an interrupt vector for it."""
        self._vectors += 1
        while True:
            # pyverbs 44 hides the descriptor. It is the lowest free one, unless a thread took that.
            descriptor = os.dup(self.context.cmd_fd)
            os.close(descriptor)
            with verbs.doing("make a completion channel"):
                channel = verbs.load().cq.CompChannel(self.context)
            with suppress(FileNotFoundError):
                if "infinibandevent" in os.readlink(f"/proc/self/fd/{descriptor}"):
                    os.set_blocking(descriptor, False)
                    return channel, descriptor, self._vectors % self.context.num_comp_vectors
            channel.close()


def discover(settings: Settings) -> tuple[list[Nic], str]:
    """The ports to use, or why there are none."""
    try:
        with verbs.doing("list RDMA devices"):
            devices = verbs.load().device.get_device_list()
    except ImportError as error:
        return [], f"pyverbs cannot be loaded: {error}"
    except OSError:  # The kernel's verbs module is not loaded.
        return [], "this machine has no RDMA device"
    nics, failures = list[Nic](), []
    # iWARP needs a connection manager, and EFA has no RC.
    for name in sorted(
        os.fsdecode(d.name) for d in devices if d.transport_type == verbs.TRANSPORT_IB
    ):
        try:
            nics += _ports(name, settings)
        except OSError as error:
            failures.append(str(error.strerror))
    found = {name for nic in nics for name in (nic.name, nic.device)}
    failures += [
        f"rdma_devices: {n!r} is not here" for n in settings.rdma_devices if n not in found
    ]
    for failure in failures if nics else ():
        log.warning("%s", failure)
    return nics, "" if nics else ", ".join(failures) or "this machine has no RDMA device with RC"


def _ports(device: str, settings: Settings) -> Iterator[Nic]:
    wanted = settings.rdma_devices
    if wanted and device not in (name.partition(":")[0] for name in wanted):
        return
    with verbs.doing(f"open {device}"), verbs.load().device.Context(name=device) as context:
        count = context.query_device().phys_port_cnt
    for port in range(1, count + 1):
        if not wanted or device in wanted or f"{device}:{port}" in wanted:
            yield Nic(device, port, settings)
