"""Windows: keep several in flight, and pack them into pinned buffers where they must be staged."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import Protocol, TypeVar

from gpuferry.v1.ferry_pb2 import StagingStatus
from gpuferryd.config.settings import MIB, Settings
from gpuferryd.core.memory.device import STAGING_WINDOW, Device, Gpu, Host, Mapping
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

#: What every buffer holds, a peer's too. A GPU can gather this much at once.
BUFFER_BYTES = 14 * MIB


def host_buffer_bytes(settings: Settings) -> int:
    """Twice the least, if there are TCP sockets and each can then still have a buffer.

    A window costs the loop the same at any size, and threads that encrypt wait while the loop runs.
    """
    large = 2 * BUFFER_BYTES
    return large if 0 < settings.payload_sockets <= _count(settings, large) else BUFFER_BYTES


def _count(settings: Settings, size: int) -> int:
    return (settings.staging_bytes - SMALL_POOL_BYTES) // (2 * size)


class Staging:
    """Owns all of the memory that `staging_bytes` allows, until the daemon exits."""

    def __init__(self, settings: Settings, poller: Poller, host: Host) -> None:
        self.host = host
        self._size = host_buffer_bytes(settings)
        #: The number of buffers for each direction.
        self.width = _count(settings, self._size)
        # With one pool for both directions, two nodes that put to each other could each fill it
        # with bytes to send, and have no buffer left to receive in.
        shape = self._size, self.width, numa.nodes_with_nics(settings)
        self.sending, self.receiving = (HostBuffers(poller, host, *shape) for _ in range(2))
        #: For small pieces that a NIC takes from a GPU, and for those that it brings to one.
        self.gathering, self.scattering = GpuBuffers(BUFFER_BYTES), GpuBuffers(BUFFER_BYTES)
        self.small = SmallCopies(poller, host)
        self.inline = InlineCopies(host, self.small)
        pools = self.sending, self.receiving
        self.eager = EagerCopies(poller, host, self.small, pools, self.pack)

    def status(self) -> list[StagingStatus]:
        pools = (
            ("sending", self.sending.lent * self._size, self.width * self._size),
            ("receiving", self.receiving.lent * self._size, self.width * self._size),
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
        for device, pieces in _for_packing(side, begin, end):
            if device is buffer.device and isinstance(device, Gpu):
                packed = ScatterList(at, pieces.size)
                await device.copy(transfer, *((pieces, packed) if outward else (packed, pieces)))
            else:
                await device.pack(transfer, pieces, buffer, at, outward)
            at += pieces.size


def _for_packing(side: TransferSide, begin: int, end: int) -> Iterator[tuple[Device, ScatterList]]:
    """A window's scatter lists, none of them longer than a GPU can gather at once."""
    while begin < end:
        device, stop = side.device_at(begin, end)
        if side.pieces > 1 and isinstance(device, Gpu):
            stop = min(stop, begin + even_size(stop - begin, 1, STAGING_WINDOW))
        yield from side.scatter_lists(begin, stop, packing=True)
        begin = stop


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
