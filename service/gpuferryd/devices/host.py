"""Host memory: sealed memfds, copied by a pool of threads."""

import fcntl
import mmap
import os
from collections.abc import Hashable, Sequence
from functools import partial

from gpuferry._shared.pages import map_pages, unmap_pages
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferry.v1 import memory_pb2 as pb
from gpuferryd.core.memory.device import Mapping
from gpuferryd.core.planning.layout import ScatterList
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.devices.host_copy import copy_scatter_lists
from gpuferryd.runtime.failures import EXHAUSTED
from gpuferryd.runtime.poller import Poller
from gpuferryd.runtime.workers import Workers

# Below this, handing a copy to a thread takes longer than the copy.
_INLINE_BYTES, _INLINE_PIECES = 256 << 10, 256


class HostDevice:
    name = "cpu"

    def __init__(self, poller: Poller, threads: int) -> None:
        self._poller, self.threads = poller, threads
        self._workers = Workers("host-copy", threads)
        # Twice the threads, so that each finds its next window waiting.
        self._turns = Pool(range(2 * threads))

    def cache_key(self, memory: pb.Memory, descriptors: Sequence[int]) -> Hashable:
        # Checked for every registration: a cached mapping must not lend its rights to another.
        descriptor = descriptors[0]
        try:
            seals = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)
        except OSError:
            raise InvalidRequest("memory: the descriptor is not a memfd") from None
        if not seals & fcntl.F_SEAL_SHRINK:
            raise InvalidRequest("memory: the memfd must be sealed with F_SEAL_SHRINK")
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDWR:
            raise InvalidRequest("memory: the memfd must be open for reading and writing")
        if os.fstatvfs(descriptor).f_bsize != mmap.PAGESIZE:
            # Its owner could punch a hole that cannot be refilled, and we would die of SIGBUS.
            raise InvalidRequest("memory: a memfd of huge pages is not accepted")
        status = os.fstat(descriptor)
        return status.st_dev, status.st_ino

    async def map(self, memory: pb.Memory, descriptors: Sequence[int]) -> Mapping:
        status = os.fstat(descriptors[0])
        # Filling a sparse file would charge its pages to the daemon.
        absent = max(0, status.st_size - status.st_blocks * 512)
        try:
            mapping = await self._map(status.st_size, descriptors[0], populate=not absent)
        except OSError as error:
            kind = LimitExceeded if error.errno in EXHAUSTED else InvalidRequest
            raise kind(
                f"memory: cannot map a memfd of {status.st_size} bytes: {error.strerror}"
            ) from None
        mapping.absent = absent
        return mapping

    async def allocate(self, size: int) -> Mapping:
        try:
            return await self._map(size, -1, populate=True)
        except OSError as error:
            raise LimitExceeded(f"cannot allocate {size} bytes: {error.strerror}") from None

    async def _map(self, size: int, descriptor: int, populate: bool) -> Mapping:
        address = await self._poller.in_thread(partial(map_pages, size, descriptor, populate))
        mapping = Mapping(self, address, size)
        mapping.undo.callback(unmap_pages, address, size)
        return mapping

    async def copy(self, transfer: Transfer, source: ScatterList, destination: ScatterList) -> None:
        if source.size <= _INLINE_BYTES and source.pieces + destination.pieces <= _INLINE_PIECES:
            copy_scatter_lists(source, destination)
            return
        async with self._turns.lend(transfer, source.size):
            await self._poller.in_thread(
                partial(copy_scatter_lists, source, destination), self._workers
            )
