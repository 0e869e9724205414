"""Windows: keep several in flight, and pack them into pinned buffers where they must be staged."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from gpuferry.v1.ferry_pb2 import StagingStatus
from gpuferryd.config.settings import MIB, Settings
from gpuferryd.core.memory.device import Gpu, Host, Mapping
from gpuferryd.core.planning.plan import ScatterList, TransferSide
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.staging import numa
from gpuferryd.transports.staging.buffers import GpuBuffers, HostBuffers
from gpuferryd.transports.staging.eager import EagerCopies
from gpuferryd.transports.staging.inline import InlineCopies
from gpuferryd.transports.staging.small import SMALL_POOL_BYTES, SmallCopies

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

#: The size of a buffer. It must be at most `STAGING_WINDOW`, which a GPU gathers at once.
BUFFER_BYTES = 14 * MIB


class Staging:
    """Owns all of the memory that `staging_bytes` allows, until the daemon exits."""

    def __init__(self, settings: Settings, poller: Poller, host: Host) -> None:
        self.host = host
        #: The number of buffers for each direction.
        self.width = (settings.staging_bytes - SMALL_POOL_BYTES) // (2 * BUFFER_BYTES)
        # With one pool for both directions, two nodes that put to each other could each fill it
        # with bytes to send, and have no buffer left to receive in.
        shape = BUFFER_BYTES, self.width, numa.nodes_with_nics(settings)
        self.sending, self.receiving = (HostBuffers(poller, host, *shape) for _ in range(2))
        #: For small pieces that a NIC takes from a GPU, and for those that it brings to one.
        self.gathering, self.scattering = GpuBuffers(BUFFER_BYTES), GpuBuffers(BUFFER_BYTES)
        self.small = SmallCopies(poller, host)
        self.inline = InlineCopies(host, self.small)
        pools = self.sending, self.receiving
        self.eager = EagerCopies(poller, host, self.small, pools, self.pack)

    def status(self) -> list[StagingStatus]:
        pools = (
            ("sending", self.sending.lent * BUFFER_BYTES, self.width * BUFFER_BYTES),
            ("receiving", self.receiving.lent * BUFFER_BYTES, self.width * BUFFER_BYTES),
            ("small", self.small.used_bytes, SMALL_POOL_BYTES),
        )
        return [
            StagingStatus(pool=name, used_bytes=used, limit_bytes=limit)
            for name, used, limit in pools
        ]

    async def pack(
        self,
        transfer: Transfer,
        side: TransferSide,
        begin: int,
        end: int,
        buffer: Mapping,
        outward: bool,
    ) -> None:
        """Copy a window into a buffer, or unless `outward` out of it."""
        at = buffer.address
        for device, pieces in side.scatter_lists(begin, end, packing=True):
            if device is buffer.device and isinstance(device, Gpu):
                packed = ScatterList(at, pieces.size)
                await device.copy(transfer, *((pieces, packed) if outward else (packed, pieces)))
            else:
                await device.pack(transfer, pieces, buffer, at, outward)
            at += pieces.size


class WindowSource(Protocol[T_co]):
    """Hands out a transfer's windows in order, each as the two arguments for `move`."""

    @property
    def left(self) -> int: ...
    def take(self, size: int, expanded: bool) -> tuple[T_co, T_co]: ...


async def run_windows(
    transfer: Transfer,
    windows: WindowSource[T],
    move: Callable[[T, T], Awaitable[None]],
    size: int,
    width: int,
    expanded: bool = True,
) -> None:
    """Move windows of at most `size` bytes, `width` at a time, until done or stopped.

    No window is ever abandoned, so the memory is quiet when this ends.
    """
    unfinished = False

    async def work() -> None:
        nonlocal unfinished
        try:
            while windows.left:
                transfer.raise_if_stopped()
                before, window = windows.left, windows.take(size, expanded)
                taken = before - windows.left
                await move(*window)
                transfer.moved += taken
        except Exception as error:
            unfinished = True
            transfer.stop(as_error(error))

    helpers = min(width, -(-windows.left // size)) - 1
    others = [asyncio.create_task(work()) for _ in range(helpers)]
    await work()
    for other in others:
        await other
    if unfinished:
        transfer.raise_if_stopped()


def even_size(nbytes: int, width: int, largest: int) -> int:
    """The size of as few windows as will do, shared evenly among `width` channels."""
    rounds = -(-nbytes // (width * largest)) or 1
    size = -(-nbytes // (width * rounds))
    return min(largest, size + -size % 4096)
