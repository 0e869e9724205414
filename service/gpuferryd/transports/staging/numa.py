"""Which NUMA node a NIC is on, and host memory that lies there."""

import ctypes
import os
import platform
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from gpuferry._shared.pages import map_pages, unmap_pages
from gpuferry.errors import LimitExceeded
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import Buffer, Host, Mapping
from gpuferryd.runtime.poller import Poller

NICS, NODES = Path("/sys/class/infiniband"), Path("/sys/devices/system/node")
# The C library has no function for it. From each architecture's unistd.h, and linux/mempolicy.h.
_SYS_MBIND, _PREFERRED = {"x86_64": 237, "aarch64": 235}.get(platform.machine()), 1


@cache
def node_of(nic: str) -> int | None:
    """None for a software device, and on a machine that does not say."""
    try:
        node = int((NICS / nic / "device/numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def nodes_with_nics(settings: Settings) -> list[int]:
    if "rdma" not in settings.transports:
        return []
    named = [name.partition(":")[0] for name in settings.rdma_devices]
    nodes = map(node_of, named or [path.name for path in NICS.glob("*")])
    return sorted({node for node in nodes if node is not None})


class NodeBuffer(Buffer):
    """A staging buffer that lies on one node, unless that has no room. With no node, anywhere."""

    def __init__(self, poller: Poller, host: Host, size: int, node: int | None) -> None:
        super().__init__(host, size)
        self._poller, self.node = poller, node

    async def mapping(self) -> Mapping:
        if self.made is None and self.node is not None:
            try:
                address = await self._poller.in_thread(partial(_allocate, self._size, self.node))
            except OSError as error:
                raise LimitExceeded(f"cannot allocate staging: {error.strerror}") from None
            self.made = Mapping(self._device, address, self._size)
            self.made.undo.callback(unmap_pages, address, self._size)
        return await super().mapping()


def _allocate(size: int, node: int) -> int:
    address = map_pages(size, populate=False)
    if _SYS_MBIND:
        mask = (ctypes.c_uint64 * (node // 64 + 1))(*[0] * (node // 64), 1 << node % 64)
        where = map(ctypes.c_ulong, (_SYS_MBIND, address, size, _PREFERRED))
        ctypes.CDLL(None).syscall(*where, mask, ctypes.c_ulong(node + 2), ctypes.c_ulong(0))
    # A container may be refused that call. Pages then go to the node that touches them first.
    cores = os.sched_getaffinity(0)
    near = {core for core in cores if (NODES / f"node{node}/cpu{core}").exists()}
    with suppress(OSError):
        os.sched_setaffinity(0, near or cores)
    ctypes.memset(address, 0, size)
    with suppress(OSError):
        os.sched_setaffinity(0, cores)
    return address
