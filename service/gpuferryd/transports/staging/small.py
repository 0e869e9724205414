"""Pass a few bytes through host memory, with no task where one piece allows."""

import asyncio
import ctypes
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, TypeAlias

from gpuferry.errors import Error
from gpuferryd.core.memory.device import Buffer, Done, Gpu, Host, Mapping
from gpuferryd.core.planning.plan import Piece, ScatterList, TransferSide
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller

SMALL_COPY_BYTES = 32 << 10
_SLOTS, _BUFFERS = 64, 32
_RETRY_SECONDS = 60
#: All the memory that small copies use.
SMALL_POOL_BYTES = (_SLOTS + _BUFFERS) * SMALL_COPY_BYTES

#: Takes the bytes that were read, if any, and the failure.
Copied: TypeAlias = Callable[[bytes, Error | None], None]
Pack: TypeAlias = Callable[[Transfer, TransferSide, int, int, Mapping, bool], Awaitable[None]]


class SmallCopies:
    """Turns a small side into `bytes` and back. It owns `SMALL_POOL_BYTES` until the daemon exits.

    One piece of GPU memory goes through a pinned slot, on callbacks. Many pieces, or a device that
    is not addressable, take a task and a buffer.
    """

    def __init__(self, poller: Poller, host: Host, pack: Pack) -> None:
        self._poller, self._host, self._pack = poller, host, pack
        self._buffers = Pool(Buffer(host, SMALL_COPY_BYTES) for _ in range(_BUFFERS))
        #: Slots for single pieces of GPU memory, and the offsets of those that are free.
        self._slots, self._making = Buffer(host, _SLOTS * SMALL_COPY_BYTES), asyncio.Lock()
        self._free = list(range(0, _SLOTS * SMALL_COPY_BYTES, SMALL_COPY_BYTES))
        self._pin_at = 0.0
        #: Copies that wait for a slot. It is first come, first served, so it only takes those of
        #: one flow and one GPU. Others get their fair turn from the pool of buffers.
        self._queue: OrderedDict[Transfer, tuple[Piece, bytes | None, Copied]] = OrderedDict()
        self._queue_is_for: object = None

    @property
    def used_bytes(self) -> int:
        return (_SLOTS - len(self._free) + self._buffers.lent) * SMALL_COPY_BYTES

    def copy(
        self, transfer: Transfer, side: TransferSide, data: bytes | None, done: Copied
    ) -> None:
        """Write `data` over a side of at most `SMALL_COPY_BYTES`, or with None read the side."""
        if not (isinstance(side, Piece) and side.mapping.device.addressable):
            self._poller.spawn(self._in_task(transfer, side, data, done))
            return
        gpu: Any = side.mapping.device
        if gpu is self._host:
            address = side.address
            if data is not None:
                ctypes.memmove(address, data, side.nbytes)
            done(ctypes.string_at(address, side.nbytes) if data is None else b"", None)
        elif not (self._slots.made and gpu.admitted(self._slots.made)):
            self._poller.spawn(self._after_pinning(gpu, transfer, side, data, done))
        elif self._free and not self._queue:
            self._in_slot(transfer, side, data, done)
        elif self._queue and self._queue_is_for != (transfer.flow(), gpu):
            self._poller.spawn(self._in_task(transfer, side, data, done))
        else:
            self._queue_is_for, self._queue[transfer] = (transfer.flow(), gpu), (side, data, done)
            transfer.on_stop = lambda why: self._poller.defer(lambda: self._drop(transfer, why))

    def _drop(self, transfer: Transfer, error: Error) -> None:
        if waiting := self._queue.pop(transfer, None):
            waiting[2](b"", error)

    async def _pin(self, gpu: Gpu) -> None:
        async with self._making:
            await gpu.admit_buffer(await self._slots.mapping())

    async def _after_pinning(
        self, gpu: Gpu, transfer: Transfer, side: TransferSide, data: bytes | None, done: Copied
    ) -> None:
        try:
            await self._pin(gpu)
            transfer.raise_if_stopped()
        except Exception as error:
            done(b"", as_error(error))
        else:
            self.copy(transfer, side, data, done)

    def _in_slot(self, transfer: Transfer, piece: Piece, data: bytes | None, done: Copied) -> None:
        assert self._slots.made
        gpu: Any = piece.mapping.device
        size, offset = piece.size, self._free.pop()
        slot = ScatterList(self._slots.made.address + offset, size)

        def copied(error: Error | None) -> None:
            read = ctypes.string_at(slot.address, size) if data is None and not error else b""
            self._release(offset)
            done(read, error)

        if data is None:
            gpu.start_copy(transfer, piece, slot, copied)
        else:
            ctypes.memmove(slot.address, data, size)
            gpu.start_copy(transfer, slot, piece, copied, True)

    def bounce(
        self, transfer: Transfer, gpu: Gpu, source: Piece, destination: Piece, done: Done
    ) -> bool:
        """Start a copy within a GPU by way of a slot. False if none is at hand."""
        if not (self._slots.made and gpu.admitted(self._slots.made)):
            if perf_counter() > self._pin_at:
                self._pin_at = perf_counter() + _RETRY_SECONDS
                self._poller.spawn(self._pin(gpu))
            return False
        if not self._free:
            return False
        offset = self._free.pop()
        slot = ScatterList(self._slots.made.address + offset, source.size)

        def end(error: Error | None) -> None:
            self._release(offset)
            done(error)

        def copy_back(error: Error | None) -> None:
            if error:
                end(error)
            else:
                gpu.start_copy(transfer, slot, destination, end, True)

        return gpu.start_copy(transfer, source, slot, copy_back)

    def _release(self, offset: int) -> None:
        self._free.append(offset)
        if self._queue:  # Deferred, so that no copy starts inside another's callback.
            self._poller.defer(self._advance)

    def _advance(self) -> None:
        while self._queue and self._free:
            transfer, (side, data, done) = self._queue.popitem(last=False)
            transfer.on_stop = None
            if transfer.failure:
                done(b"", transfer.failure)
            else:
                self._in_slot(transfer, side, data, done)

    async def _in_task(
        self, transfer: Transfer, side: TransferSide, data: bytes | None, done: Copied
    ) -> None:
        read, begin, reading = b"", 0, data is None
        try:
            if not reading:
                side.check_writable()
            while begin < side.nbytes:
                end, pool = side.next_buffer(begin, side.nbytes, reading)
                async with (pool or self._buffers).lend(transfer, end - begin) as buffer:
                    made = await buffer.mapping()
                    if data is not None:
                        ctypes.memmove(made.address, data[begin:end], end - begin)
                    await self._pack(transfer, side, begin, end, made, reading)
                    read += ctypes.string_at(made.address, end - begin) if reading else b""
                begin = end
        except Exception as error:
            done(b"", as_error(error))
        else:
            done(read, None)
