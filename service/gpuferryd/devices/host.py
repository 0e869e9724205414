"""Host memory: sealed memfds, copied by a pool of threads."""

import ctypes
import fcntl
import mmap
import os
from collections.abc import Hashable
from functools import partial

import numpy as np

from gpuferry._shared import linux
from gpuferry._shared.host_grids import copy_grids
from gpuferry._shared.pages import map_pages, unmap_pages
from gpuferry._shared.pieces import MEMORY, copy_pieces
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferryd.core.memory.device import (
    INLINE_BYTES,
    INLINE_PIECES,
    Handle,
    Host,
    IndexedCopy,
    Mapping,
    Recheck,
)
from gpuferryd.core.planning.indexed import IndexedSide
from gpuferryd.core.planning.plan import ScatterList, recut
from gpuferryd.core.planning.strided import grids_of
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import MEMCPY, Transfer
from gpuferryd.runtime.failures import EXHAUSTED
from gpuferryd.runtime.poller import Poller
from gpuferryd.runtime.workers import Workers


class HostDevice(Host):
    """Owns the copying threads, until the daemon exits."""

    name = "cpu"

    def __init__(self, poller: Poller, threads: int) -> None:
        self._poller, self.threads = poller, threads
        self._workers = Workers("host-copy", threads)
        # Twice the threads, so that each finds its next window waiting.
        self._turns = Pool(range(2 * threads))

    def cache_key(self, handle: Handle) -> Hashable:
        # Checked for every registration: a cached mapping must not lend its rights to another.
        descriptor = handle.descriptors[0]
        try:
            seals = linux.seals_of(descriptor)
        except OSError:
            raise InvalidRequest("memory: the descriptor is not a memfd") from None
        if not seals & linux.SEAL_SHRINK:
            raise InvalidRequest("memory: the memfd must be sealed with F_SEAL_SHRINK")
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDWR:
            raise InvalidRequest("memory: the memfd must be open for reading and writing")
        if os.fstatvfs(descriptor).f_bsize != mmap.PAGESIZE:
            # Its owner could punch a hole that cannot be refilled, and we would die of SIGBUS.
            raise InvalidRequest("memory: a memfd of huge pages is not accepted")
        status = os.fstat(descriptor)
        return status.st_dev, status.st_ino

    async def map(self, handle: Handle) -> Mapping:
        status = os.fstat(handle.descriptors[0])
        # Filling a sparse file would charge its pages to the daemon.
        absent = max(0, status.st_size - status.st_blocks * 512)
        try:
            mapping = await self._map(status.st_size, handle.descriptors[0], populate=not absent)
        except OSError as error:
            kind = LimitExceeded if error.errno in EXHAUSTED else InvalidRequest
            raise kind(
                f"memory: cannot map a memfd of {status.st_size} bytes: {error.strerror}"
            ) from None
        mapping.absent = absent
        return mapping

    async def map_exactly(self, descriptor: int, size: int) -> Mapping:
        self.cache_key(Handle("memfd", "cpu", [descriptor]))  # For its checks.
        if (found := os.fstat(descriptor).st_size) != size:
            raise InvalidRequest(f"memory: the memfd must have {size} bytes, not {found}")
        try:
            return await self._map(size, descriptor, populate=False)
        except OSError as error:
            raise LimitExceeded(f"memory: cannot map a memfd: {error.strerror}") from None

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

    def start_piece(self, transfer: Transfer, write: int, read: int, size: int) -> bool:
        if size > INLINE_BYTES:
            return False
        MEMORY[write : write + size] = MEMORY[read : read + size]
        transfer.route = MEMCPY
        transfer.end(None)
        return True

    def indexed_copy(
        self, source: IndexedSide, destination: IndexedSide, recheck: Recheck
    ) -> IndexedCopy | None:
        inline = source.nbytes <= INLINE_BYTES and 2 * source.pieces <= INLINE_PIECES
        return _IndexedOnHost(source, destination) if inline else None

    async def pack(
        self, transfer: Transfer, pieces: ScatterList, buffer: Mapping, at: int, outward: bool
    ) -> None:
        packed = ScatterList(at, pieces.size)
        await self.copy(transfer, *((pieces, packed) if outward else (packed, pieces)))

    async def copy(self, transfer: Transfer, source: ScatterList, destination: ScatterList) -> None:
        if source.size <= INLINE_BYTES and source.pieces + destination.pieces <= INLINE_PIECES:
            copy_scatter_lists(source, destination)
            return
        async with self._turns.lend(transfer, source.size):
            await self._poller.in_thread(
                partial(copy_scatter_lists, source, destination), self._workers
            )


class _IndexedOnHost(IndexedCopy):
    def __init__(self, source: IndexedSide, destination: IndexedSide) -> None:
        super().__init__(source, destination)
        reads, writes = source.form, destination.form
        self._rows = list(zip(reads.addresses.tolist(), writes.addresses.tolist(), strict=True))
        self._sizes = reads.length, reads.scale, writes.scale

    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        if not (indices := self._checked(source, destination)):
            return False
        length, read_scale, write_scale = self._sizes
        for read_row, write_row in self._rows:
            for read_index, write_index in zip(*indices, strict=True):
                read = read_row + read_scale * read_index
                write = write_row + write_scale * write_index
                MEMORY[write : write + length] = MEMORY[read : read + length]
        transfer.route = MEMCPY
        transfer.end(None)
        return True


def copy_scatter_lists(source: ScatterList, destination: ScatterList) -> None:
    """The two sides may be cut into different pieces."""
    if source.pieces == 1 == destination.pieces:
        ctypes.memmove(destination.address, source.address, source.size)
        return
    if grids := grids_of(source, destination):
        copy_grids(*grids)
        return
    (reads, read_edges), (writes, write_edges) = source.expand(), destination.expand()
    if len(reads) == 1:
        edges, reads = write_edges, write_edges[:-1] + reads
    elif len(writes) == 1:
        edges, writes = read_edges, read_edges[:-1] + writes
    elif np.array_equal(read_edges, write_edges):
        edges = read_edges
    else:
        edges = np.union1d(read_edges, write_edges)
        reads, writes = recut(reads, read_edges, edges)[0], recut(writes, write_edges, edges)[0]
    copy_pieces(reads, writes, edges[1:] - edges[:-1], source.pieces == 1, destination.pieces == 1)
