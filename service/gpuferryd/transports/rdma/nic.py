"""The ports of this machine's RDMA devices, and their addresses."""

import asyncio
import ipaddress
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpuferry.v1.ferry_pb2 import NicStatus
from gpuferryd.config.settings import GIB, Settings
from gpuferryd.runtime.workers import Workers
from gpuferryd.transports.rdma import verbs
from gpuferryd.transports.rdma.chain import Chain
from gpuferryd.transports.rdma.libibverbs import Domain
from gpuferryd.transports.rdma.topology import Place

log = logging.getLogger(__name__)
T = TypeVar("T")

SYSFS = Path("/sys/class/infiniband")
# DSCP 26 with ECN: the class that NVIDIA's guides make lossless, and that UCX falls back to.
_ROCE_V2_CLASS = 106
_FULL_MEMBER = 0x8000


class Address(NamedTuple):
    """Where a port is on its network."""

    gid_index: int
    gid: bytes
    lid: int
    mtu: int
    #: Every packet needs a global header.
    routed: bool
    traffic_class: int = 0
    pkey_index: int = 0

    def __str__(self) -> str:
        gid = ipaddress.IPv6Address(self.gid)
        return f"index {self.gid_index}, {gid.ipv4_mapped or gid}, MTU {128 << self.mtu}"


class Nic:
    """One port. It owns a verbs context and a protection domain, until `close`.

    A NIC that has been reset is replaced by a new object, so no old key can be taken for a new one.

    All calls raise OSError.
    """

    def __init__(self, device: str, port: int, settings: Settings) -> None:
        self.device, self.port, self.settings = device, port, settings
        self.name = f"{device}:{port}"
        self.place = Place.of(SYSFS / device / "device")
        self.status = NicStatus(name=self.name)
        #: Why it can no longer be used, or "".
        self.lost = ""
        #: The latest that it has had. None if the port has never been up.
        self.last_address: Address | None = None
        self._on_threads: set[asyncio.Future[Any]] = set()
        with verbs.doing(f"open {self.name}"), ExitStack() as undo:
            self.context = undo.enter_context(verbs.load().device.Context(name=device))
            self.domain = verbs.load().pd.PD(self.context)
            limits, state = self.context.query_device(), self.context.query_port(port)
            self.c_domain = Domain(self.context, self.domain)
            self.chain = Chain()
            undo.pop_all()
        self.ethernet = state.link_layer == verbs.LINK_LAYER_ETHERNET
        self.depth: int = min(settings.rdma_queue_depth, limits.max_qp_wr, limits.max_cqe - 2)
        self.largest_region = _whole_pages(limits.max_mr_size)
        #: The most that is registered by pointer at a time.
        self.chunk = _whole_pages(min(settings.rdma_chunk_bytes, limits.max_mr_size))
        self.largest_message = _whole_pages(min(state.max_msg_sz, GIB))
        self._gids, self._vectors = state.gid_tbl_len * limits.phys_port_cnt, 0

    def address(self) -> Address:
        """Asked each time, since a GID's index changes when its interface comes back."""
        if self.lost:
            raise OSError(0, self.lost)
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
        index, gid, kind = entries[0]
        qos = self._traffic_class(kind == verbs.GID_ROCE_V2), self._pkey_index()
        self.last_address = Address(index, gid.packed, state.lid, state.active_mtu, routed, *qos)
        return self.last_address

    def _traffic_class(self, roce_v2: bool) -> int:
        if self.settings.rdma_traffic_class is not None:
            return self.settings.rdma_traffic_class
        if not roce_v2:
            return 0
        with suppress(OSError):  # Only NVIDIA's own driver has this file.
            text = (SYSFS / self.device / "tc" / str(self.port) / "traffic_class").read_text()
            if found := re.match(r"Global tclass=(\d+)", text):
                return int(found[1])
        return _ROCE_V2_CLASS

    def _pkey_index(self) -> int:
        key = self.settings.rdma_partition_key
        if key is None or self.ethernet:  # RoCE has only the default partition.
            return 0
        # Two limited members cannot reach each other, so a full membership comes first.
        for member in key | _FULL_MEMBER, key & ~_FULL_MEMBER:
            if (index := self.c_domain.pkey_index(self.port, member)) is not None:
                return index
        raise OSError(0, f"{self.name} is no member of rdma_partition_key {key:#06x}")

    async def off_loop(self, workers: Workers, work: Callable[[], T]) -> T:
        """Make a call that blocks. The context stays open until it has returned."""
        self._on_threads.add(running := workers.run(work))
        running.add_done_callback(self._on_threads.discard)
        return await asyncio.shield(running)

    async def close(self) -> None:
        """Call once it is `lost`, its queue pairs are fenced and its memory is deregistered."""
        if self._on_threads:
            await asyncio.wait(self._on_threads)
        with suppress(OSError), verbs.doing(f"close {self.name}"):
            self.context.close()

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


def _whole_pages(size: int) -> int:
    return size - size % 4096 or size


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
